//! The memory of a failed flush.
//!
//! Linux reports a write-back error once, and then treats the lost pages as clean: the next
//! `fdatasync` succeeds although the data never reached the disk. So after one failure every
//! flush fails, and an extended attribute on the image carries that over to the next daemon.

use std::fs::File;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use rustix::fs::{self, XattrFlags};

use super::ImageFile;

const ATTRIBUTE: &str = "user.khv.flush-failed";

/// Whether a flush of this image has ever failed.
#[derive(Debug)]
pub(crate) struct FlushRecord {
    image: Arc<ImageFile>,
    failed: AtomicBool,
}

impl FlushRecord {
    pub fn new(image: Arc<ImageFile>) -> Self {
        Self {
            image,
            failed: AtomicBool::new(false),
        }
    }

    /// Takes over what an earlier daemon recorded, or erases it. The image must be locked.
    pub fn load(&self, forget: bool) -> io::Result<()> {
        if !self.image.is_writable()
            || fs::fgetxattr(self.image.file(), ATTRIBUTE, &mut [0u8; 1]).is_err()
        {
            return Ok(());
        }
        if forget {
            return Ok(fs::fremovexattr(self.image.file(), ATTRIBUTE)?);
        }
        self.failed.store(true, Ordering::SeqCst);
        tracing::warn!(
            "a flush of {} failed earlier, so every flush fails; check the guest's file system, \
             then start once with --forget-failed-flush",
            self.image.path().display()
        );
        Ok(())
    }

    pub fn has_failed(&self) -> bool {
        self.failed.load(Ordering::SeqCst)
    }

    /// Flushes through `file`, which no other thread may flush through: Linux tells each open
    /// file of an error once, so two concurrent flushes of one could see a failure and a success.
    pub fn flush(&self, file: &File) -> io::Result<()> {
        self.judge(file.sync_data())
    }

    /// Turns the kernel's answer to a flush into the guest's.
    pub fn judge(&self, result: io::Result<()>) -> io::Result<()> {
        match result {
            Ok(()) if self.has_failed() => Err(io::Error::other("an earlier flush failed")),
            Ok(()) => Ok(()),
            Err(error) => {
                self.record(&error);
                Err(error)
            }
        }
    }

    fn record(&self, error: &io::Error) {
        if self.failed.swap(true, Ordering::SeqCst) {
            return;
        }
        let path = self.image.path().display();
        tracing::error!(
            "cannot flush {path}: {error}; writes may be lost, so every later flush fails"
        );
        if let Err(error) = fs::fsetxattr(self.image.file(), ATTRIBUTE, b"1", XattrFlags::empty()) {
            tracing::warn!("cannot mark {path} for the next daemon: {error}");
        }
    }
}
