//! The bytes of an image: a file, read straight into guest memory, or what a packed file holds.

use std::fs::{File, Metadata};
use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::Path;

use khv_client::{Error, Result};
use serde::{Deserialize, Serialize};
use vm_memory::{ReadVolatile, VolatileSlice};

use super::frames::Frames;

/// Tells one version of a file from another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stamp(u64, u64, u64, i64, i64);

impl Stamp {
    /// The change time is used because, unlike the modification time, no copy preserves it.
    pub fn of(file: &Metadata) -> Self {
        Self(
            file.dev(),
            file.ino(),
            file.len(),
            file.ctime(),
            file.ctime_nsec(),
        )
    }
}

/// What a compressed image unpacks to.
pub struct Packed {
    /// The start of what it unpacks to. Any more is unpacked again whenever it is needed.
    pub head: Vec<u8>,
    /// How much it unpacks to.
    pub len: u64,
}

pub struct Source {
    file: File,
    metadata: Metadata,
    /// The part of the file that is the image, or its compressed form.
    range: Range<u64>,
    pub packed: Option<Packed>,
}

impl Source {
    pub fn open(path: &Path) -> Result<Self> {
        // Without O_NONBLOCK, opening a FIFO would wait for a writer.
        let file = File::options()
            .read(true)
            .custom_flags(nix::libc::O_NONBLOCK)
            .open(path);
        let file =
            file.map_err(|error| Error::from(error).remedy("check its path, and who may read it"))?;
        let metadata = file.metadata()?;
        if !metadata.is_file() {
            return Err(Error::invalid("it is not a regular file")
                .remedy("name a file, which can be read again for every start"));
        }
        if metadata.len() == 0 {
            return Err(Error::invalid("it is empty").remedy("build or copy it again"));
        }
        Ok(Self {
            file,
            range: 0..metadata.len(),
            metadata,
            packed: None,
        })
    }

    /// The `len` bytes at `offset` of a file that is not compressed.
    pub fn part(&self, offset: u64, len: u64) -> Result<Self> {
        self.require(offset.saturating_add(len))?;
        if len == 0 {
            return Err(Error::invalid("an image in it is empty").remedy("build it again"));
        }
        let start = self.range.start + offset;
        Ok(Self {
            file: self.file.try_clone()?,
            metadata: self.metadata.clone(),
            range: start..start + len,
            packed: None,
        })
    }

    pub fn stamp(&self) -> Stamp {
        Stamp::of(&self.metadata)
    }

    pub fn len(&self) -> u64 {
        self.packed
            .as_ref()
            .map_or(self.range.end - self.range.start, |it| it.len)
    }

    /// Its bytes as the file has them.
    pub fn stored(&self) -> io::Result<io::Take<&File>> {
        (&self.file).seek(SeekFrom::Start(self.range.start))?;
        Ok((&self.file).take(self.range.end - self.range.start))
    }

    /// Reads a header. That of a packed image must lie in its head.
    pub fn read_at(&self, into: &mut [u8], offset: u64) -> io::Result<()> {
        match &self.packed {
            Some(packed) => packed
                .head
                .get(offset as usize..)
                .unwrap_or_default()
                .read_exact(into),
            None if offset.saturating_add(into.len() as u64) > self.len() => {
                Err(io::ErrorKind::UnexpectedEof.into())
            }
            None => self.file.read_exact_at(into, self.range.start + offset),
        }
    }

    /// Fills `memory` with the bytes from `offset` on.
    pub fn copy_to(&self, mut memory: VolatileSlice<'_>, offset: u64) -> io::Result<()> {
        let Some(packed) = &self.packed else {
            (&self.file).seek(SeekFrom::Start(self.range.start + offset))?;
            return (&self.file)
                .read_exact_volatile(&mut memory)
                .map_err(io::Error::other);
        };
        if let Some(bytes) = packed
            .head
            .get(offset as usize..offset as usize + memory.len())
        {
            memory.copy_from(bytes);
            return Ok(());
        }
        let (mut stream, mut buffer) = (Frames::new(self.stored()?), vec![0; 1 << 16]);
        io::copy(&mut stream.by_ref().take(offset), &mut io::sink())?;
        while !memory.is_empty() {
            let bytes = &mut buffer[..memory.len().min(1 << 16)];
            stream.read_exact(bytes)?;
            memory.copy_from(bytes);
            memory = memory.offset(bytes.len()).map_err(io::Error::other)?;
        }
        Ok(())
    }

    /// Whether these bytes are at `offset`.
    pub fn has(&self, offset: u64, magic: &[u8]) -> bool {
        let mut found = vec![0; magic.len()];
        self.read_at(&mut found, offset).is_ok() && found == magic
    }

    /// The little-endian number of `width` bytes at `offset`.
    pub fn number(&self, offset: u64, width: usize) -> Result<u64> {
        self.require(offset.saturating_add(width as u64))?;
        let mut bytes = [0; 8];
        self.read_at(&mut bytes[..width], offset)?;
        Ok(u64::from_le_bytes(bytes))
    }

    /// The big-endian word at `offset`.
    pub fn word(&self, offset: u64) -> Result<u64> {
        Ok((self.number(offset, 4)? as u32).swap_bytes().into())
    }

    /// Fails unless the image has the `len` bytes that its headers speak of.
    pub fn require(&self, len: u64) -> Result<()> {
        if len <= self.len() {
            return Ok(());
        }
        Err(Error::invalid(format!(
            "it is cut short: it has {} bytes, and its headers describe at least {len}",
            self.len()
        ))
        .remedy("build or copy it again"))
    }
}
