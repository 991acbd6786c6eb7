//! Telling a raw image from a file that only its user took for one.

use khv_client::Error;

/// Set on a raw image before its guest writes a header of another format to it.
pub const RAW_ATTRIBUTE: &str = "user.khv.raw";

/// The first sector of a disk, which holds every signature.
pub type FirstSector = [u8; 512];

/// A format's name, the offset and bytes of its signature, and how to get a disk from it.
type Entry = (&'static str, usize, &'static [u8], &'static str);

const CONVERT: &str = "convert it with `qemu-img convert -O raw`";

#[rustfmt::skip]
const DISKS: &[Entry] = &[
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
const PACKED: &[Entry] = &[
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

/// The header of a format other than raw.
#[derive(Clone, Copy, Debug)]
pub struct Signature {
    /// The format with its article, such as "a qcow2".
    pub name: &'static str,
    remedy: &'static str,
}

impl Signature {
    /// Why an image that has this header cannot be served without a format.
    pub fn refusal(self) -> Error {
        Error::invalid(format!(
            "it has {} header, and no format was given",
            self.name
        ))
        .remedy(format!(
            "{}; to show the guest these very bytes, add --format raw",
            self.remedy
        ))
    }
}

/// The header that `sector` holds. Archives count in files only: nobody downloads onto a block
/// device, but guests do write archives straight to their disks.
pub fn recognize(sector: &FirstSector, is_block_device: bool) -> Option<Signature> {
    let mut known = DISKS
        .iter()
        .chain(if is_block_device { &[] } else { PACKED });
    let found = known.find(|(_, offset, magic, _)| sector[*offset..].starts_with(magic));
    found.map(|&(name, _, _, remedy)| Signature { name, remedy })
}
