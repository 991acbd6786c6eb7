//! Telling whether a running guest's image is still the same one.

use khv_units::hash;

use crate::image::ImageFile;
use crate::{Error, Format, error};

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
            // A data file that is written grows with the disk.
            let len = if file.is_writable() {
                Ok(0)
            } else {
                file.len()
            };
            let len = len.map_err(error::io("measure", file.path()))?;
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

    pub fn to_note(&self) -> String {
        format!("{:x} {:x} {:x}", self.lasting, self.boot, self.of_this_boot)
    }

    pub fn matches(&self, note: &str) -> bool {
        let mut words = note.split(' ').map(|word| u64::from_str_radix(word, 16));
        let [lasting, boot, of_this_boot] = [(); 3].map(|()| words.next().and_then(Result::ok));
        lasting == Some(self.lasting)
            && (boot != Some(self.boot) || of_this_boot == Some(self.of_this_boot))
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
