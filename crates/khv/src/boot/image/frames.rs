//! A stream of gzip or zstd frames, as pigz, pzstd or `cat` leave it.

use std::io::{self, BufReader, Read, Seek};

use flate2::bufread::GzDecoder;
use ruzstd::decoding::{FrameDecoder, StreamingDecoder};

/// What the frames hold, joined. Anything else after a frame, such as a signature, ends it.
pub enum Frames<R: Read> {
    Between(BufReader<R>),
    Gzip(Box<GzDecoder<BufReader<R>>>),
    Zstd(Box<StreamingDecoder<BufReader<R>, FrameDecoder>>),
    Ended,
}

enum Magic {
    Gzip,
    Zstd,
    /// A zstd frame that holds no data (RFC 8878, 3.1.2). pzstd puts one before each other frame.
    Skippable,
}

impl Magic {
    fn of(bytes: &[u8]) -> Option<Self> {
        match bytes {
            [0x1f, 0x8b, ..] => Some(Self::Gzip),
            [0x28, 0xb5, 0x2f, 0xfd, ..] => Some(Self::Zstd),
            [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => Some(Self::Skippable),
            _ => None,
        }
    }
}

/// The format whose frames can start with these bytes.
pub fn format(bytes: &[u8]) -> Option<&'static str> {
    Magic::of(bytes).map(|magic| match magic {
        Magic::Gzip => "gzip",
        Magic::Zstd | Magic::Skippable => "zstd",
    })
}

impl<R: Read + Seek> Frames<R> {
    pub fn new(input: R) -> Self {
        Self::Between(BufReader::new(input))
    }

    fn next(mut input: BufReader<R>) -> io::Result<Self> {
        let mut start = Vec::new();
        input.by_ref().take(4).read_to_end(&mut start)?;
        input.seek_relative(-(start.len() as i64))?;
        Ok(match Magic::of(&start) {
            Some(Magic::Gzip) => Self::Gzip(GzDecoder::new(input).into()),
            Some(Magic::Zstd) => Self::Zstd(
                StreamingDecoder::new(input)
                    .map_err(io::Error::other)?
                    .into(),
            ),
            Some(Magic::Skippable) => {
                let mut header = [0; 8];
                input.read_exact(&mut header)?;
                let len = u64::from_le_bytes(header) >> 32;
                if io::copy(&mut input.by_ref().take(len), &mut io::sink())? < len {
                    return Err(io::ErrorKind::UnexpectedEof.into());
                }
                Self::Between(input)
            }
            None => Self::Ended,
        })
    }
}

impl<R: Read + Seek> Read for Frames<R> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        loop {
            let count = match self {
                Self::Gzip(frame) => frame.read(into)?,
                Self::Zstd(frame) => frame.read(into)?,
                _ => 0,
            };
            if count != 0 || into.is_empty() {
                return Ok(count);
            }
            *self = match std::mem::replace(self, Self::Ended) {
                Self::Between(input) => Self::next(input)?,
                Self::Gzip(frame) => Self::Between(frame.into_inner()),
                Self::Zstd(frame) => Self::Between(frame.into_inner()),
                Self::Ended => return Ok(0),
            };
        }
    }
}
