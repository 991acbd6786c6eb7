//! Where an image lies.

use std::fs::File;

use nix::sys::statfs::{FsType, TMPFS_MAGIC, fstatfs};

const RAMFS_MAGIC: FsType = FsType(0x8584_58f6);

/// Whether `file` is a regular file on tmpfs or ramfs.
pub fn is_in_memory(file: &File) -> bool {
    file.metadata().is_ok_and(|it| it.is_file())
        && fstatfs(file).is_ok_and(|it| [TMPFS_MAGIC, RAMFS_MAGIC].contains(&it.filesystem_type()))
}
