//! Names for virtio's device IDs (section 5 of the specification).

use crate::{Error, Result};

/// A network card.
pub const NET: u32 = 1;
/// A disk.
pub const BLOCK: u32 = 2;
/// A shared folder.
pub const FS: u32 = 26;

const NAMES: [(u32, &str); 15] = [
    (NET, "net"),
    (BLOCK, "block"),
    (3, "console"),
    (4, "rng"),
    (5, "balloon"),
    (8, "scsi"),
    (16, "gpu"),
    (18, "input"),
    (19, "vsock"),
    (25, "sound"),
    (FS, "fs"),
    (34, "i2c"),
    (36, "can"),
    (41, "gpio"),
    (45, "spi"),
];

/// The name of a kind of device, or else its number.
pub fn name(id: u32) -> String {
    NAMES
        .iter()
        .find(|(known, _)| *known == id)
        .map_or(id.to_string(), |(_, name)| name.to_string())
}

/// Reads a name or a number.
pub fn id(text: &str) -> Result<u32> {
    let word = text.trim().to_lowercase();
    let word = if word == "blk" { "block" } else { &word };
    let named = NAMES
        .iter()
        .find(|(_, name)| *name == word)
        .map(|(id, _)| *id);
    named
        .or(word.parse().ok().filter(|&id| id != 0))
        .ok_or_else(|| {
            Error::new(format!("{text:?} is no type of device")).remedy(format!(
                "give a virtio device ID, or one of {}",
                NAMES.map(|(_, name)| name).join(", ")
            ))
        })
}
