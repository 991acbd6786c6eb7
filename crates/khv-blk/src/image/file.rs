//! Opening an image.

use std::fs::{File, OpenOptions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use khv_client::sys;
use nix::fcntl::{F_GET_SEALS, F_SETFL, OFlag, fcntl};
use nix::libc;

use super::claim::{check_loop_devices, claim_device};
use super::io_state::IoState;
use super::open::open_file;
use crate::{Config, Error, SECTOR_SIZE, error};

/// `_IO(0x12, 94)`
const BLKROGET: u32 = 0x125e;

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
    /// Whether it may be written on storage that has no locks.
    pub(super) allow_unlocked: bool,
    pub(super) io: IoState,
}

impl ImageFile {
    pub fn open(path: &Path, access: Access) -> Result<Self, Error> {
        let file = open_file(path, access.writable, 0).map_err(error::io("open the disk", path))?;
        Self::new(file, path, access)
    }

    /// Opens the image that a guest is to see. Storage that takes no writes is opened for reading,
    /// and storage that the host uses is refused for writing.
    pub fn open_disk(path: &Path, config: &Config) -> Result<Self, Error> {
        let mut access = Access {
            writable: false,
            direct: config.direct,
        };
        let reader = Self::open(path, access)?;
        if config.read_only {
            return Ok(reader);
        }
        let opened = if reader.is_write_protected() {
            Err(io::ErrorKind::ReadOnlyFilesystem.into())
        } else if reader.block_device {
            claim_device(path, &reader.file, config)
        } else {
            open_file(path, true, 0)
        };
        let file = match opened {
            Err(error) if reader.refuses_every_writer(&error) => {
                let path = path.display();
                tracing::warn!("{path} is read-only, so the guest gets a read-only disk");
                return Ok(reader);
            }
            opened => opened.map_err(error::io("open the disk", path))?,
        };
        check_loop_devices(path)?;
        access.writable = true;
        let mut image = Self::new(file, path, access)?;
        image.allow_unlocked = config.allow_unlocked;
        Ok(image)
    }

    /// Whether writes would fail although it opens for writing.
    fn is_write_protected(&self) -> bool {
        if !self.block_device {
            let against_writes = libc::F_SEAL_WRITE | libc::F_SEAL_FUTURE_WRITE;
            return fcntl(&self.file, F_GET_SEALS).is_ok_and(|set| set & against_writes != 0);
        }
        let mut read_only: libc::c_int = 0;
        // SAFETY: the request writes one `int`, or fails.
        unsafe { libc::ioctl(self.file.as_raw_fd(), BLKROGET as _, &raw mut read_only) };
        read_only != 0
    }

    /// Whether `error`, from opening it for writing, says that it is meant to be read-only. A file
    /// that others may write more likely has the wrong owner, and the user must hear of that.
    fn refuses_every_writer(&self, error: &io::Error) -> bool {
        let has = |test: fn(sys::Statx) -> bool| {
            sys::statx(
                &self.file,
                "",
                sys::AtFlags::EMPTY_PATH,
                sys::StatxFlags::MODE,
            )
            .is_ok_and(test)
        };
        match error.kind() {
            io::ErrorKind::ReadOnlyFilesystem => true,
            io::ErrorKind::PermissionDenied => has(|file| {
                let frozen = sys::StatxAttributes::IMMUTABLE | sys::StatxAttributes::APPEND;
                file.stx_mode & 0o222 == 0 || file.stx_attributes.intersects(frozen)
            }),
            _ => false,
        }
    }

    fn new(file: File, path: &Path, access: Access) -> Result<Self, Error> {
        let kind = file
            .metadata()
            .map_err(error::io("examine", path))?
            .file_type();
        if !kind.is_file() && !kind.is_block_device() {
            let reason = match kind.is_dir() {
                true => "it is a directory",
                false => "it is a special file",
            };
            let remedy = "name a regular file or a block device";
            return Err(error::image(path, reason, remedy));
        }
        let in_memory = khv_backing::is_in_memory(&file);
        // A file in memory has no cache to bypass.
        let direct = access.direct && !in_memory;
        let flags = if direct {
            OFlag::O_DIRECT
        } else {
            OFlag::empty()
        };
        fcntl(&file, F_SETFL(flags)).map_err(|error| {
            let reason = format!("its file system refuses direct I/O: {error}");
            error::image(path, reason, "leave out --direct")
        })?;
        Ok(Self {
            io: IoState::new(&file, direct).map_err(error::io("examine", path))?,
            file,
            path: path.into(),
            writable: access.writable,
            block_device: kind.is_block_device(),
            in_memory,
            allow_unlocked: false,
        })
    }

    pub fn stop_direct(&mut self) -> Result<(), Error> {
        let stopped = fcntl(&self.file, F_SETFL(OFlag::empty())).map_err(io::Error::from);
        let io = stopped.and_then(|_| IoState::new(&self.file, false));
        self.io = io.map_err(error::io("examine", &self.path))?;
        Ok(())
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
        reopen().map_err(error::io("open the disk", &self.path))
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
            .then(|| sys::ioctl_blkpbszget(&self.file).ok());
        of_device
            .flatten()
            .unwrap_or(0)
            .max(self.io.block_alignment as u32)
            .max(SECTOR_SIZE as u32)
    }
}
