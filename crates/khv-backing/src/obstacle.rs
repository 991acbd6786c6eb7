//! The kinds of qcow2 image that are not served.

use crate::header::Header;
use crate::signature::FirstSector;

/// What keeps khv-blk from serving the qcow2 image that starts so, and the remedy.
pub fn obstacle(sector: &FirstSector) -> Option<(&'static str, &'static str)> {
    const CONVERT: &str = "make a plain copy with `qemu-img convert -O qcow2`";
    let word = |at: usize| u32::from_be_bytes(sector.as_chunks().0[at / 4]);
    let (version, encryption, incompatible_features) = (word(4), word(32), word(76));
    let is_corrupt = version > 2 && incompatible_features & 2 != 0;
    Some(if !Header::starts(sector) {
        (
            "it has no qcow2 header",
            "if it is a raw image, say so with --format raw",
        )
    } else if encryption != 0 {
        ("it is encrypted", CONVERT)
    } else if is_corrupt {
        (
            "it is marked as corrupt",
            "repair it with `qemu-img check -r all`",
        )
    } else {
        return None;
    })
}
