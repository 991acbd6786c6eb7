//! A queue of bytes in a file, which outlives the process however that ends.
//!
//! The file is empty, or has a header that says where in it the bytes start and end. Bytes are
//! written before the header that admits them, so it is true at every moment.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use nix::fcntl::{FallocateFlags, fallocate};

const MAGIC: [u8; 8] = *b"KHVPORT1";
const HEADER: u64 = 24;
/// The space of bytes that have left is given back in steps of this size, after the first.
const STEP: u64 = 64 << 10;

#[derive(Debug)]
pub(crate) struct Spool {
    file: File,
    /// Offsets in the file.
    bytes: Range<u64>,
}

impl Spool {
    /// Takes up what a predecessor left in `file`, and refuses any other contents.
    pub(crate) fn open(file: File) -> io::Result<Self> {
        let (size, mut header) = (file.metadata()?.len(), [[0; 8]; 3]);
        let read = file.read_at(header.as_flattened_mut(), 0)?;
        let [_, start, end] = header.map(u64::from_le_bytes);
        let bytes = if header == [[0; 8]; 3] && (read == 0 || size > HEADER) {
            HEADER..HEADER
        } else if header[0] == MAGIC && HEADER <= start && start <= end && end <= size {
            start..end
        } else {
            let message = "it holds something other than a port's bytes";
            return Err(io::Error::new(ErrorKind::InvalidData, message));
        };
        Ok(Self { file, bytes })
    }

    pub(crate) fn len(&self) -> usize {
        (self.bytes.end - self.bytes.start) as usize
    }

    /// Adds all of `bytes`, or none.
    pub(crate) fn push(&mut self, bytes: &[u8]) -> io::Result<()> {
        let grown = self.bytes.start..self.bytes.end + bytes.len() as u64;
        self.file.write_all_at(bytes, self.bytes.end)?;
        self.record(&grown)?;
        self.bytes = grown;
        Ok(())
    }

    /// Fills `bytes` with those that follow the first `skipped`.
    pub(crate) fn read(&self, skipped: usize, bytes: &mut [u8]) -> io::Result<()> {
        self.file
            .read_exact_at(bytes, self.bytes.start + skipped as u64)
    }

    /// Removes the first `count` bytes. After an error, only a successor would still see them.
    pub(crate) fn pop(&mut self, count: usize) -> io::Result<()> {
        let freed = (self.bytes.start / STEP).max(1) * STEP;
        self.bytes.start += count as u64;
        if self.bytes.is_empty() {
            self.bytes = HEADER..HEADER;
            return self.file.set_len(0);
        }
        self.record(&self.bytes)?;
        if let length @ 1.. = (self.bytes.start / STEP * STEP).saturating_sub(freed) {
            // A file system without holes gets the space back when the queue is next empty.
            let punch = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
            let _ = fallocate(&self.file, punch, freed as i64, length as i64);
        }
        Ok(())
    }

    fn record(&self, bytes: &Range<u64>) -> io::Result<()> {
        let header = [MAGIC, bytes.start.to_le_bytes(), bytes.end.to_le_bytes()];
        self.file.write_all_at(header.as_flattened(), 0)
    }
}
