//! Opening an image.

use std::fs::{File, OpenOptions};
use std::io;
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::{self, OFlags};

use super::io::IoState;
use crate::{Error, SECTOR_SIZE};

const TMPFS_MAGIC: u32 = 0x0102_1994;
const RAMFS_MAGIC: u32 = 0x8584_58f6;

/// How an image is opened.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Access {
    pub writable: bool,
    pub direct: bool,
}

/// A regular file or a block device.
#[derive(Debug)]
pub(crate) struct ImageFile {
    file: File,
    path: PathBuf,
    writable: bool,
    block_device: bool,
    in_memory: bool,
    pub(super) io: IoState,
}

impl ImageFile {
    pub fn open(path: &Path, access: Access) -> Result<Self, Error> {
        let unsuitable = |kind: &str| {
            Error::image(
                path,
                format!("it is {kind}"),
                "name a regular file or a block device",
            )
        };
        // O_NONBLOCK keeps a FIFO from hanging the open.
        let file = OpenOptions::new()
            .read(true)
            .write(access.writable)
            .custom_flags(libc::O_NONBLOCK)
            .open(path)
            .map_err(|error| match error.kind() {
                io::ErrorKind::IsADirectory => unsuitable("a directory"),
                _ => Error::io("open the disk", path)(error),
            })?;
        let kind = file
            .metadata()
            .map_err(Error::io("examine", path))?
            .file_type();
        if !kind.is_file() && !kind.is_block_device() {
            return Err(unsuitable(if kind.is_dir() {
                "a directory"
            } else {
                "a special file"
            }));
        }
        let in_memory = kind.is_file()
            && fs::fstatfs(&file)
                .is_ok_and(|fs| matches!(fs.f_type as u32, TMPFS_MAGIC | RAMFS_MAGIC));
        // A file in memory has no cache to bypass.
        let direct = access.direct && !in_memory;
        let flags = if direct {
            OFlags::DIRECT
        } else {
            OFlags::empty()
        };
        fs::fcntl_setfl(&file, flags).map_err(|error| {
            let reason = format!("its file system refuses direct I/O: {error}");
            Error::image(path, reason, "leave out --direct")
        })?;
        Ok(Self {
            io: IoState::new(&file, direct).map_err(Error::io("examine", path))?,
            file,
            path: path.into(),
            writable: access.writable,
            block_device: kind.is_block_device(),
            in_memory,
        })
    }

    /// Opens the same file again, without direct I/O and without sharing its lock.
    pub fn reopen(&self) -> Result<File, Error> {
        let reopen = || {
            let file = OpenOptions::new()
                .read(true)
                .write(self.writable)
                .open(&self.path)?;
            let (old, new) = (self.file.metadata()?, file.metadata()?);
            if (old.dev(), old.ino()) != (new.dev(), new.ino()) {
                return Err(io::Error::other("it was replaced while being opened"));
            }
            Ok(file)
        };
        reopen().map_err(Error::io("open the disk", &self.path))
    }

    pub fn file(&self) -> &File {
        &self.file
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn is_writable(&self) -> bool {
        self.writable
    }

    pub fn is_block_device(&self) -> bool {
        self.block_device
    }

    pub fn is_in_memory(&self) -> bool {
        self.in_memory
    }

    /// The smallest write that costs the storage no read.
    pub fn physical_block_size(&self) -> u32 {
        let of_device = self
            .block_device
            .then(|| fs::ioctl_blkpbszget(&self.file).ok());
        of_device
            .flatten()
            .unwrap_or(0)
            .max(self.io.block_alignment as u32)
            .max(SECTOR_SIZE as u32)
    }
}
