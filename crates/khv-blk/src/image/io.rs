//! Plain blocking reads and writes of an image.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;

use nix::fcntl::{PosixFadviseAdvice, posix_fadvise};
use nix::libc;

use super::ImageFile;
use super::length::truncated;
use crate::buffers::Buffers;
use crate::{Error, SECTOR_SIZE};

impl ImageFile {
    pub fn is_direct(&self) -> bool {
        self.io.block_alignment > 1
    }

    /// A change of part of a block of this size rewrites all of it, so no other change of that
    /// block may run at the same time.
    pub fn block_alignment(&self) -> u64 {
        self.io.block_alignment as u64
    }

    /// Opens a file that is to be written with direct I/O once more, without it. Direct I/O
    /// cannot write a last block that is partial, except by making the file longer.
    pub fn open_cached(&self) -> Result<(), Error> {
        if self.is_direct() && self.is_writable() && !self.is_block_device() {
            let _ = self.io.cached.set(self.reopen()?);
        }
        Ok(())
    }

    /// Makes [`Self::read_cached`] and [`Self::write_cached`] work under direct I/O. They then read
    /// nothing ahead, so that the page cache holds none of the data beside the tables.
    pub fn open_for_tables(&self) -> Result<(), Error> {
        if self.is_direct() {
            let _ = self.io.cached.set(self.reopen()?);
            let _ = posix_fadvise(self.cached(), 0, 0, PosixFadviseAdvice::POSIX_FADV_RANDOM);
        }
        Ok(())
    }

    /// On shared storage, another host may have written what this one has cached.
    pub fn forget_cached(&self) {
        let _ = posix_fadvise(self.file(), 0, 0, PosixFadviseAdvice::POSIX_FADV_DONTNEED);
    }

    /// Reads through the page cache, with zeros for the bytes past the end of the file.
    pub fn read_cached(&self, bytes: &mut [u8], offset: u64) -> io::Result<()> {
        let file = self.cached().as_raw_fd();
        let read = Buffers::from(&mut *bytes).transfer(|vectors, done| {
            let at = (offset + done as u64) as i64;
            // SAFETY: `Buffers` vouches for the vectors.
            unsafe { libc::preadv(file, vectors.as_ptr(), vectors.len() as _, at) }
        })?;
        if read < bytes.len() {
            self.len()?;
            bytes[read..].fill(0);
        }
        self.check_intact(offset + bytes.len() as u64)
    }

    /// Writes through the page cache.
    pub fn write_cached(&self, bytes: &mut [u8], offset: u64) -> io::Result<()> {
        let end = offset + bytes.len() as u64;
        self.change(end, || write_all(self.cached(), bytes.into(), offset))
    }

    pub(super) fn cached(&self) -> &File {
        self.io.cached.get().unwrap_or(self.file())
    }

    /// Whether the kernel takes this transfer as it is.
    pub fn is_aligned(&self, data: Buffers, offset: u64) -> bool {
        let (block, memory) = (self.io.block_alignment - 1, self.io.memory_alignment - 1);
        block == 0
            || offset as usize & block == 0
                && data
                    .pieces()
                    .all(|p| p.iov_base.addr() & memory | p.iov_len & block == 0)
    }

    /// Reads up to the end of the file, and returns how much that was. It fails for bytes that
    /// have been cut off since the file was opened.
    pub fn read_some(&self, data: Buffers, offset: u64) -> io::Result<usize> {
        let read = match self.is_aligned(data, offset) {
            true => self.read_aligned(data, offset)?,
            false => self.read_bounced(data, offset)?,
        };
        if read < data.len() {
            self.len()?;
        }
        self.check_intact(offset.saturating_add(data.len() as u64))?;
        Ok(read)
    }

    pub(super) fn read_aligned(&self, data: Buffers, offset: u64) -> io::Result<usize> {
        let file = self.file().as_raw_fd();
        data.transfer(|vectors, done| {
            if done & (self.io.block_alignment - 1) != 0 {
                return 0; // Direct I/O stops inside a block only at the end of the file.
            }
            let at = (offset + done as u64) as i64;
            // SAFETY: `Buffers` vouches for the vectors.
            unsafe { libc::preadv(file, vectors.as_ptr(), vectors.len() as _, at) }
        })
    }

    /// Reads sectors of a raw disk. A last sector that the file only begins is padded with zeros.
    pub fn read(&self, data: Buffers, offset: u64) -> io::Result<()> {
        let missing = data.skip(self.read_some(data, offset)?);
        if missing.len() as u64 >= SECTOR_SIZE {
            return Err(truncated());
        }
        missing.fill_zeroes();
        Ok(())
    }

    /// Reads from the page cache alone, and returns whether all of the bytes were there.
    pub fn read_if_cached(&self, data: Buffers, offset: u64) -> bool {
        let file = self.file().as_raw_fd();
        let read = |vectors: &[libc::iovec], done| {
            let (count, at) = (vectors.len() as _, (offset + done as u64) as i64);
            // SAFETY: `Buffers` vouches for the vectors.
            unsafe { libc::preadv2(file, vectors.as_ptr(), count, at, libc::RWF_NOWAIT) }
        };
        !self.is_direct()
            && data.transfer(read).is_ok_and(|read| read == data.len())
            && self.check_intact(offset + data.len() as u64).is_ok()
    }

    /// See [`Self::block_alignment`] for what may run meanwhile.
    pub fn write(&self, data: Buffers, offset: u64) -> io::Result<()> {
        self.change(offset + data.len() as u64, || {
            match self.is_aligned(data, offset) {
                true => write_all(self.file(), data, offset),
                false => self.write_bounced(data, offset),
            }
        })
    }

    /// Changes bytes up to `end`, unless they have been cut off.
    pub(super) fn change(&self, end: u64, work: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
        let old_len = self.begin_change(end)?;
        self.end_change(end, old_len, work())
    }

    /// A writable image that holds `bytes`.
    #[cfg(test)]
    pub fn for_test(bytes: &[u8]) -> (tempfile::NamedTempFile, Self) {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, bytes).unwrap();
        let access = super::Access {
            writable: true,
            direct: false,
        };
        let image = Self::open(file.path(), access).unwrap();
        (file, image)
    }
}

pub(super) fn write_all(file: &File, data: Buffers, offset: u64) -> io::Result<()> {
    let written = data.transfer(|vectors, done| {
        let at = (offset + done as u64) as i64;
        // SAFETY: `Buffers` vouches for the vectors.
        unsafe { libc::pwritev(file.as_raw_fd(), vectors.as_ptr(), vectors.len() as _, at) }
    })?;
    if written < data.len() {
        return Err(io::ErrorKind::WriteZero.into());
    }
    Ok(())
}
