//! Telling a raw image from a file that only its user took for one.
//!
//! A disk that is given no format is refused if its first sector is the header of another format.
//! A guest can write any such header to its own raw disk, so before it does, the image gets an
//! attribute that says it is raw. Where that cannot be set, the write is refused.

use std::io;

use crate::disk::Shared;
use crate::image::ImageFile;
use crate::{Error, SECTOR_SIZE};

const ATTRIBUTE: &str = "user.khv.raw";

/// The first sector of a disk, which holds every signature.
pub(crate) type FirstSector = [u8; SECTOR_SIZE as usize];

/// A format's name, the offset and bytes of its signature, and how to get a disk from it.
type Signature = (&'static str, usize, &'static [u8], &'static str);

const CONVERT: &str = "convert it with `qemu-img convert -O raw`";

#[rustfmt::skip]
const DISKS: &[Signature] = &[
    ("a qcow version 1", 0, b"QFI\xfb\0\0\0\x01", CONVERT),
    ("a qcow2", 0, b"QFI\xfb", "add --format qcow2 if you made it a qcow2 image"),
    ("a qed", 0, b"QED\0", CONVERT),
    ("a vmdk", 0, b"KDMV", CONVERT),
    ("a vmdk", 0, b"COWD", CONVERT),
    ("a vmdk", 0, b"# Disk DescriptorFile", CONVERT),
    ("a vhdx", 0, b"vhdxfile", CONVERT),
    ("a vhd (vpc)", 0, b"conectix", CONVERT),
    ("a vdi", 64, b"\x7f\x10\xda\xbe", CONVERT),
    ("a parallels", 0, b"WithoutFreeSpace", CONVERT),
    ("a parallels", 0, b"WithouFreSpacExt", CONVERT),
    ("a bochs", 0, b"Bochs Virtual HD Image", CONVERT),
    ("a cloop", 0, b"#!/bin/sh\n#V2.0 Format\n", CONVERT),
    ("an Android sparse image's", 0, b"\x3a\xff\x26\xed", "convert it with `simg2img`"),
];

#[rustfmt::skip]
const PACKED: &[Signature] = &[
    ("an xz", 0, b"\xfd7zXZ\0", "unpack it with `xz -d`"),
    ("an lzma", 0, b"\x5d\0\0\x80\0", "unpack it with `xz -d`"),
    ("a gzip", 0, b"\x1f\x8b\x08", "unpack it with `gzip -d`"),
    ("a zstd", 0, b"\x28\xb5\x2f\xfd", "unpack it with `zstd -d`"),
    ("a zstd", 0, b"\x50\x2a\x4d\x18", "unpack it with `zstd -d`"),
    ("a bzip2", 4, b"1AY&SY", "unpack it with `bzip2 -d`"),
    ("an lz4", 0, b"\x04\x22\x4d\x18", "unpack it with `lz4 -d`"),
    ("an lzip", 0, b"LZIP\x01", "unpack it with `lzip -d`"),
    ("an lzop", 0, b"\x89LZO\0", "unpack it with `lzop -d`"),
    ("a zip", 0, b"PK\x03\x04", "unpack it with `unzip`"),
    ("a 7z", 0, b"7z\xbc\xaf\x27\x1c", "unpack it with `7z x`"),
    ("a rar", 0, b"Rar!\x1a\x07", "unpack it with `unrar x`"),
    ("a tar", 257, b"ustar", "unpack it with `tar -xf`"),
];

/// Nobody downloads onto a block device, but guests do write archives straight to their disks.
fn recognize(image: &ImageFile, sector: &FirstSector) -> Option<&'static Signature> {
    let packed = if image.is_block_device() { &[] } else { PACKED };
    (DISKS.iter().chain(packed)).find(|(_, offset, magic, _)| sector[*offset..].starts_with(magic))
}

/// Refuses an image that was given no format and does not look raw. `locked` says that no other
/// daemon's guest is writing to it.
pub(crate) fn check(image: &ImageFile, locked: bool) -> Result<(), Error> {
    let path = image.path();
    let mut sector: FirstSector = [0; _];
    image
        .read_some((&mut sector[..]).into(), 0)
        .map_err(Error::io("read", path))?;
    let marked = image.has_attribute(ATTRIBUTE).unwrap_or(false);
    match recognize(image, &sector) {
        Some((name, ..)) if marked => tracing::warn!(
            "{} has {name} header, and is served as raw because a guest wrote such a header to it; \
             --format says for certain",
            path.display()
        ),
        Some((name, .., remedy)) => {
            return Err(Error::image(
                path,
                format!("it has {name} header, and no format was given"),
                format!("{remedy}; to show the guest these very bytes, add --format raw"),
            ));
        }
        // The mark would vouch for whatever is copied over the image next.
        None if marked && locked && image.is_writable() => {
            let _ = image.set_attribute(ATTRIBUTE, false);
        }
        None => {}
    }
    Ok(())
}

impl Shared {
    /// Sees to it that the disk still opens with `sector` at its start, or refuses that write.
    pub fn admit_first_sector(&self, sector: &FirstSector) -> io::Result<()> {
        let found = recognize(&self.image, sector);
        let Some((name, ..)) = found.filter(|_| self.config.format.is_none()) else {
            return Ok(());
        };
        self.image.set_attribute(ATTRIBUTE, true).map_err(|error| {
            io::Error::other(format!(
                "it is {name} header, and the storage cannot record that the disk is raw all the \
                 same ({error}); add --format raw"
            ))
        })?;
        // The header must not be durable before the attribute is.
        self.flushes.judge(self.image.file().sync_all())
    }
}
