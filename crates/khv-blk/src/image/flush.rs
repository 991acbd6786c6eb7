//! The memory of a failed flush.
//!
//! Linux reports a write-back error once, and then treats the lost pages as clean: the next
//! `fdatasync` succeeds although the data never reached the disk. So after one failure every
//! flush fails. An extended attribute on the image carries that over to the next daemon, and so do
//! the guest's notes, for storage that takes no attributes.

use std::fs::File;
use std::io;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use khv_transport::Notes;

use super::ImageFile;

const ATTRIBUTE: &str = "user.khv.flush-failed";
const NOTE: &str = "flush-failed";

/// Whether a flush of this image has ever failed.
#[derive(Debug)]
pub(crate) struct FlushRecord {
    image: Arc<ImageFile>,
    failed: AtomicBool,
    notes: Mutex<Option<Notes>>,
}

impl FlushRecord {
    pub fn new(image: Arc<ImageFile>) -> Self {
        Self {
            image,
            failed: AtomicBool::new(false),
            notes: Mutex::default(),
        }
    }

    /// Takes over what an earlier daemon recorded, or erases it. The image must be locked.
    pub fn load(&self, forget: bool) -> io::Result<()> {
        if !self.image.is_writable() || !self.image.has_attribute(ATTRIBUTE).unwrap_or(false) {
            return Ok(());
        }
        if forget {
            return self.image.set_attribute(ATTRIBUTE, false);
        }
        self.inherit();
        Ok(())
    }

    /// Keeps the record in `notes`. If it `inherits`, it first takes over a failure that is there.
    pub fn recall(&self, notes: &Notes, inherits: bool) {
        if !self.image.is_writable() {
            return;
        }
        let mut kept = self.notes();
        *kept = Some(notes.clone());
        if inherits && notes.get(NOTE).is_some() {
            self.inherit();
        }
        if self.has_failed() {
            notes.set(NOTE, "1");
        } else {
            notes.remove(NOTE);
        }
    }

    pub fn forget_notes(&self) {
        *self.notes() = None;
    }

    fn notes(&self) -> MutexGuard<'_, Option<Notes>> {
        self.notes.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn inherit(&self) {
        if !self.failed.swap(true, Ordering::SeqCst) {
            tracing::warn!(
                "a flush of {} failed earlier, so every flush fails; check the guest's file \
                 system, then start once with --forget-failed-flush",
                self.image.path().display()
            );
        }
    }

    pub fn has_failed(&self) -> bool {
        self.failed.load(Ordering::SeqCst)
    }

    /// Whether a flush has failed, and the image itself could not be marked.
    pub fn is_unmarked(&self) -> bool {
        self.has_failed() && !self.image.has_attribute(ATTRIBUTE).unwrap_or(false)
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
        let noted = self
            .notes()
            .as_ref()
            .is_some_and(|notes| notes.set(NOTE, "1"));
        let marked = self.image.set_attribute(ATTRIBUTE, true);
        let path = self.image.path().display();
        tracing::error!(
            "cannot flush {path}: {error}; writes may be lost, so every later flush fails"
        );
        if let (false, Err(error)) = (noted, marked) {
            tracing::warn!("cannot mark {path} for the next daemon: {error}");
        }
    }
}

/// A guest's flush covers only its overlay, so what that rests on must be durable already. It may
/// be a fresh download, or the guest's own disk as a killed daemon left it.
pub(crate) fn flush_backing_file(backing: &ImageFile) {
    use io::ErrorKind::{InvalidInput, ReadOnlyFilesystem};
    match backing.file().sync_data() {
        // Those two come from file systems that cannot be written at all.
        Err(error) if !matches!(error.kind(), InvalidInput | ReadOnlyFilesystem) => {
            tracing::warn!("cannot flush {}: {error}", backing.path().display());
        }
        _ => {}
    }
}
