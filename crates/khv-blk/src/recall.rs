//! Taking up a guest where an earlier daemon left it: with the same image, and no smaller.
//!
//! A frontend can write the notes, so they never widen what a request may touch.

use std::io;

use khv_transport::{History, Notes};
use khv_units::Size;
use khv_units::hash;

use crate::disk::Shared;
use crate::image::ImageFile;
use crate::{Error, Format, SECTOR_SIZE, error};

const IMAGE_NOTE: &str = "image";
const SIZE_NOTE: &str = "size";

/// Tells an image with its backing files from any other.
#[derive(Debug)]
pub(crate) struct Fingerprint {
    lasting: u64,
    /// Which boot of the host this is. A guest's notes outlive a kexec, and device numbers do not.
    boot: u64,
    of_this_boot: u64,
}

impl Fingerprint {
    pub fn new<'a>(
        format: Format,
        image: &ImageFile,
        backing: impl Iterator<Item = &'a ImageFile>,
    ) -> Result<Self, Error> {
        let identify =
            |file: &ImageFile| file.identity().map_err(error::io("examine", file.path()));
        let top = identify(image)?;
        let (mut lasting, mut of_this_boot) =
            (format!("{format} {}", top.lasting), top.of_this_boot);
        for file in backing {
            let identity = identify(file)?;
            // A backing file may be shorter than its overlay, so a lost end would read as zeros.
            let len = file.len().map_err(error::io("measure", file.path()))?;
            lasting += &format!(" {} {len}", identity.lasting);
            of_this_boot += &format!(" {}", identity.of_this_boot);
        }
        let boot = std::fs::read("/proc/sys/kernel/random/boot_id").unwrap_or_default();
        Ok(Self {
            lasting: hash(lasting.as_bytes()),
            boot: hash(&boot),
            of_this_boot: hash(of_this_boot.as_bytes()),
        })
    }

    fn to_note(&self) -> String {
        format!("{:x} {:x} {:x}", self.lasting, self.boot, self.of_this_boot)
    }

    fn matches(&self, note: &str) -> bool {
        let mut words = note.split(' ').map(|word| u64::from_str_radix(word, 16));
        let [lasting, boot, of_this_boot] = [(); 3].map(|()| words.next().and_then(Result::ok));
        lasting == Some(self.lasting)
            && (boot != Some(self.boot) || of_this_boot == Some(self.of_this_boot))
    }
}

/// What the guest knows of the disk's size.
#[derive(Debug, Default)]
pub(crate) struct Promise {
    /// The size that an earlier daemon showed it, or 0.
    pub size: u64,
    /// The bytes that the image held when it was last measured.
    pub len: u64,
    notes: Option<Notes>,
}

impl Promise {
    /// How far requests may reach in the image. A last sector is padded with zeros, unless its rest
    /// was cut off.
    pub fn reach(&self) -> u64 {
        match self.len.next_multiple_of(SECTOR_SIZE) {
            padded if padded >= self.size => padded,
            _ => self.len - self.len % SECTOR_SIZE,
        }
    }

    /// Notes that the image has `size` bytes, before the guest can hear of that.
    pub fn keep(&self, size: u64) {
        if let Some(notes) = &self.notes {
            notes.set(SIZE_NOTE, &size.max(self.size).to_string());
        }
    }
}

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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn device_numbers_count_only_within_one_boot_of_the_host() {
        let of = |lasting, boot, of_this_boot| Fingerprint {
            lasting,
            boot,
            of_this_boot,
        };
        let notes = [of(1, 2, 3), of(1, 9, 9), of(1, 2, 9), of(9, 9, 3)].map(|f| f.to_note());
        assert_eq!(
            notes.map(|note| of(1, 2, 3).matches(&note)),
            [true, true, false, false]
        );
        assert!(!of(1, 2, 3).matches("nonsense"));
    }
}
