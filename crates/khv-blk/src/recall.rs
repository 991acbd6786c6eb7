//! Taking up a guest where an earlier daemon left it: with the same image, and no smaller.
//!
//! A frontend can write the notes, so they never widen what a request may touch.

use std::io;

use khv_transport::{History, Notes};
use khv_units::Size;

use crate::error;
use crate::promise::SIZE_NOTE;
use crate::shared::Shared;

const IMAGE_NOTE: &str = "image";

impl Shared {
    pub fn recall(&self, notes: &Notes, history: History) -> io::Result<()> {
        let in_use = history == History::Running;
        let replaced = (notes.get(IMAGE_NOTE)).is_some_and(|note| !self.fingerprint.matches(&note));
        if replaced && in_use && !self.config.switch_image {
            return Err(io::Error::other(error::image(
                self.image.path(),
                "the running guest was using another file or format, or other backing files",
                "put those back, or stop the guest first; if this is an exact copy of its disk, \
                 start once with --switch-image",
            )));
        }
        // First, so that the notes never name this image along with another one's failure.
        let inherits = (in_use || !replaced) && !self.config.forget_failed_flush;
        self.flushes.recall(notes, inherits);
        notes.set(IMAGE_NOTE, &self.fingerprint.to_note());
        self.cache.recall(notes, in_use);
        self.serial.recall(notes);
        self.recall_size(notes, in_use);
        Ok(())
    }

    fn recall_size(&self, notes: &Notes, in_use: bool) {
        let noted = notes.get(SIZE_NOTE).and_then(|size| size.parse().ok());
        let mut promise = self.promise();
        let size = self.rules().size;
        promise.notes = Some(notes.clone());
        if let Some(noted) = noted.filter(|&noted| in_use && noted > size.max(promise.size)) {
            promise.size = noted;
            self.limit_to(promise.reach());
            tracing::warn!(
                "{} has shrunk from {} to {} under a running guest, whose requests for the missing \
                 part fail; restore the image or stop the guest, then start the daemon again",
                self.image.path().display(),
                Size(noted),
                Size(size)
            );
        }
        promise.keep(size);
    }

    pub fn frontend_changed(&self, present: bool) {
        self.cache.frontend_changed(present);
        self.end_turn(present);
        self.serial.frontend_changed();
        // The flush at exit comes after the frontend has been let go, and may still fail.
        if present {
            self.flushes.forget_notes();
        }
        let mut promise = self.promise();
        (promise.size, promise.notes) = (0, None);
    }
}
