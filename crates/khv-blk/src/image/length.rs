//! The length of an image, and noticing that something has cut it off.
//!
//! A write past the end of a file extends it, and the gap then reads as zeros. So each change is
//! preceded by a look at the length, and what was once missing stays unusable even if the file
//! grows back.

use std::fs::File;
use std::io;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{MutexGuard, PoisonError};

use nix::unistd::{Whence, lseek};

use super::ImageFile;
use super::io_state::{UNCUT, end_of};

/// Linux has no larger block size.
const LARGEST_BLOCK: u64 = 64 << 10;

impl ImageFile {
    pub fn len(&self) -> io::Result<u64> {
        self.measure(self.file())
    }

    /// Makes the file longer, unless that would fill what was cut off with zeros.
    pub fn set_len(&self, len: u64) -> io::Result<()> {
        self.check_uncut()?;
        self.file().set_len(len)?;
        self.len().map(drop)
    }

    /// Makes the file shorter, which then does not count as a cut.
    pub(super) fn shorten(&self, len: u64) -> io::Result<()> {
        self.check_uncut()?;
        let _changing = self.changing();
        self.file().set_len(len)?;
        self.io.length.greatest.store(len, SeqCst);
        Ok(())
    }

    /// The greatest length that has been measured. It makes no system call.
    #[inline]
    pub fn known_len(&self) -> u64 {
        self.io.length.greatest.load(Relaxed)
    }

    #[inline]
    pub fn is_known_cut(&self) -> bool {
        self.io.length.cut_at.load(Relaxed) != UNCUT
    }

    /// Takes the file as it is, after another holder of its lock may have shortened it by right.
    pub fn forget_length(&self) -> io::Result<()> {
        self.io.length.greatest.store(end_of(self.file())?, SeqCst);
        self.io.length.cut_at.store(UNCUT, SeqCst);
        Ok(())
    }

    /// Fails if any of the file has been cut off.
    pub fn check_uncut(&self) -> io::Result<()> {
        self.measure(self.cached())?;
        self.check_intact(UNCUT)
    }

    /// Fails if a byte before `end` is known to have been cut off. It makes no system call.
    #[inline]
    pub fn check_intact(&self, end: u64) -> io::Result<()> {
        if end > self.io.length.cut_at.load(Relaxed) {
            return Err(truncated());
        }
        Ok(())
    }

    /// Admits a change of the bytes up to `end`. Its result is for [`Self::end_change`].
    pub fn begin_change(&self, end: u64) -> io::Result<u64> {
        let len = match self.is_block_device() {
            true => 0,
            // On NFS, measuring through a file that is open for direct I/O asks the server.
            false => self.measure(self.cached())?,
        };
        self.check_intact(end).map(|()| len)
    }

    /// Fails a change that a truncation has overtaken, whatever else came of it.
    pub fn end_change(&self, end: u64, old_len: u64, result: io::Result<()>) -> io::Result<()> {
        if !self.is_block_device() {
            let len = self.measure(self.cached())?;
            if len == end && len != old_len && self.check_intact(UNCUT).is_err() {
                // The change has extended the file again, which hides where it was cut. That was
                // no earlier than the block before its first hole.
                let hole = lseek(self.file(), 0, Whence::SeekHole)
                    .ok()
                    .map(|hole| hole as u64);
                let hole = hole.filter(|&hole| hole < len).unwrap_or(0);
                self.note_cut(hole.saturating_sub(LARGEST_BLOCK));
            }
        } else if result.is_err() {
            // Past its end a device gives ENOSPC, which must not pass for full storage.
            self.len()?;
        }
        self.check_intact(end).and(result)
    }

    fn measure(&self, file: &File) -> io::Result<u64> {
        let (greatest, len) = (&self.io.length.greatest, end_of(file)?);
        if len == greatest.load(SeqCst) {
            return Ok(len);
        }
        // Or another thread's change of the length could make our figure look like a cut.
        let _changing = self.changing();
        let len = end_of(file)?;
        if len < greatest.fetch_max(len, SeqCst) {
            self.note_cut(len);
        }
        Ok(len)
    }

    fn changing(&self) -> MutexGuard<'_, ()> {
        (self.io.length.changing.lock()).unwrap_or_else(PoisonError::into_inner)
    }

    #[cold]
    fn note_cut(&self, at: u64) {
        if self.io.length.cut_at.fetch_min(at, SeqCst) == UNCUT {
            tracing::error!(
                "{} has been truncated to {at} bytes, so requests for the rest fail; \
                 stop the guest, and restore the image",
                self.path().display()
            );
        }
    }
}

pub(super) fn truncated() -> io::Error {
    io::Error::new(io::ErrorKind::UnexpectedEof, "the image has been truncated")
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::FileExt;

    use super::*;

    #[test]
    fn a_cut_that_a_write_covers_up_is_still_found() {
        let (file, image) = ImageFile::for_test(&vec![1; 4 << 20]);
        let end = (3 << 20) + 512;
        let old_len = image.begin_change(end).unwrap();
        file.as_file().set_len(1 << 20).unwrap();
        file.as_file().write_all_at(&[2; 512], end - 512).unwrap();
        assert!(image.end_change(end, old_len, Ok(())).is_err());

        let mut sector = [0; 512];
        assert!(image.read((&mut sector[..]).into(), 1 << 20).is_err());
        image.read((&mut sector[..]).into(), 0).unwrap();
        assert_eq!(sector, [1; 512]);
    }
}
