//! Telling a raw image from a file that only its user took for one.
//!
//! A disk that is given no format is refused if its first sector is the header of another format.
//! A guest can write any such header to its own raw disk, so before it does, the image gets an
//! attribute that says it is raw. Where that cannot be set, the write is refused.

use std::io;

use khv_backing::{FirstSector, RAW_ATTRIBUTE, recognize};

use crate::image::ImageFile;
use crate::shared::Shared;
use crate::{Error, error};

/// Refuses an image that was given no format and does not look raw. `locked` says that no other
/// daemon's guest is writing to it.
pub(crate) fn check(image: &ImageFile, locked: bool) -> Result<(), Error> {
    let path = image.path();
    let mut sector: FirstSector = [0; _];
    image
        .read_some((&mut sector[..]).into(), 0)
        .map_err(error::io("read", path))?;
    let marked = image.has_attribute(RAW_ATTRIBUTE).unwrap_or(false);
    match recognize(&sector, image.is_block_device()) {
        Some(found) if marked => tracing::warn!(
            "{} has {} header, and is served as raw because a guest wrote such a header to it; \
             --format says for certain",
            path.display(),
            found.name
        ),
        Some(found) => {
            return Err(found
                .refusal()
                .context(format!("cannot serve {}", path.display())));
        }
        // The mark would vouch for whatever is copied over the image next.
        None if marked && locked && image.is_writable() => {
            let _ = image.set_attribute(RAW_ATTRIBUTE, false);
        }
        None => {}
    }
    Ok(())
}

impl Shared {
    /// Sees to it that the disk still opens with `sector` at its start, or refuses that write.
    pub fn admit_first_sector(&self, sector: &FirstSector) -> io::Result<()> {
        let found = recognize(sector, self.image.is_block_device()).map(|it| it.name);
        let Some(name) = found.filter(|_| self.config.format.is_none()) else {
            return Ok(());
        };
        self.image.set_attribute(RAW_ATTRIBUTE, true).map_err(|error| {
            io::Error::other(format!(
                "it is {name} header, and the storage cannot record that the disk is raw all the \
                 same ({error}); add --format raw"
            ))
        })?;
        // The header must not be durable before the attribute is.
        self.flushes.judge(self.image.file().sync_all())
    }
}
