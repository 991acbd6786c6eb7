//! An open image, and plain blocking I/O on it.

use std::fs::{File, OpenOptions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

use rustix::fs::{self, AtFlags, FallocateFlags, OFlags, SeekFrom, StatxFlags};
use rustix::io::Errno;

use crate::buffers::Buffers;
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
    /// What direct I/O needs offsets and lengths to be multiples of. Otherwise 1.
    pub(super) block_alignment: usize,
    /// Likewise for addresses.
    memory_alignment: usize,
    partial_write: Mutex<()>,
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
        let (block_alignment, memory_alignment) = if direct {
            direct_alignment(&file)
        } else {
            (1, 1)
        };
        Ok(Self {
            file,
            path: path.into(),
            writable: access.writable,
            block_device: kind.is_block_device(),
            in_memory,
            block_alignment,
            memory_alignment,
            partial_write: Mutex::new(()),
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

    pub fn is_direct(&self) -> bool {
        self.block_alignment > 1
    }

    /// Held to change part of a block, which another queue may be changing another part of. If it
    /// is the last block, the file is meanwhile too long, so this is also held to use the length.
    pub(super) fn exclude_partial_writes(&self) -> MutexGuard<'_, ()> {
        self.partial_write
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
    }

    pub fn set_len(&self, len: u64) -> io::Result<()> {
        let _exclusive = self.exclude_partial_writes();
        self.file.set_len(len)
    }

    pub fn len(&self) -> io::Result<u64> {
        let _exclusive = self.exclude_partial_writes();
        // Unlike `stat`, this also measures a block device. No I/O uses the file's position.
        Ok(fs::seek(&self.file, SeekFrom::End(0))?)
    }

    /// The smallest write that costs the storage no read.
    pub fn physical_block_size(&self) -> u32 {
        let of_device = self
            .block_device
            .then(|| fs::ioctl_blkpbszget(&self.file).ok());
        of_device
            .flatten()
            .unwrap_or(0)
            .max(self.block_alignment as u32)
            .max(SECTOR_SIZE as u32)
    }

    /// Whether the kernel takes this transfer as it is.
    pub fn is_aligned(&self, data: Buffers, offset: u64) -> bool {
        let (block, memory) = (self.block_alignment - 1, self.memory_alignment - 1);
        block == 0
            || offset as usize & block == 0
                && data
                    .pieces()
                    .all(|p| p.iov_base.addr() & memory | p.iov_len & block == 0)
    }

    /// Reads up to the end of the file, and returns how much that was.
    pub fn read_some(&self, data: Buffers, offset: u64) -> io::Result<usize> {
        if !self.is_aligned(data, offset) {
            return self.read_bounced(data, offset);
        }
        data.transfer(|vectors, done| {
            if done & (self.block_alignment - 1) != 0 {
                return 0; // Direct I/O stops inside a block only at the end of the file.
            }
            let at = (offset + done as u64) as i64;
            // SAFETY: `Buffers` vouches for the vectors.
            unsafe {
                libc::preadv(
                    self.file.as_raw_fd(),
                    vectors.as_ptr(),
                    vectors.len() as _,
                    at,
                )
            }
        })
    }

    /// Reads sectors of a raw disk. A last sector that the file only begins is padded with zeros.
    pub fn read(&self, data: Buffers, offset: u64) -> io::Result<()> {
        let missing = data.skip(self.read_some(data, offset)?);
        if missing.len() as u64 >= SECTOR_SIZE {
            return Err(truncated());
        }
        missing.fill_zeroes();
        Ok(())
    }

    pub fn write(&self, data: Buffers, offset: u64) -> io::Result<()> {
        if !self.is_aligned(data, offset) {
            return self.write_bounced(data, offset);
        }
        let written = data.transfer(|vectors, done| {
            let at = (offset + done as u64) as i64;
            // SAFETY: `Buffers` vouches for the vectors.
            unsafe {
                libc::pwritev(
                    self.file.as_raw_fd(),
                    vectors.as_ptr(),
                    vectors.len() as _,
                    at,
                )
            }
        })?;
        if written < data.len() {
            return Err(io::ErrorKind::WriteZero.into());
        }
        Ok(())
    }

    /// Fails if the file no longer reaches the sector that ends at `end`.
    pub fn check_reaches(&self, end: u64) -> io::Result<()> {
        if self.len()?.next_multiple_of(SECTOR_SIZE) < end {
            return Err(truncated());
        }
        Ok(())
    }

    /// Frees a range where the storage can. Afterwards it holds zeros or its old contents.
    pub fn discard(&self, offset: u64, len: u64) -> io::Result<()> {
        self.fallocate(FallocateFlags::PUNCH_HOLE, offset, len)
            .map(drop)
    }

    /// Makes a range read as zeros, in the cheapest way that the storage has.
    pub fn zero(&self, offset: u64, len: u64, may_free: bool) -> io::Result<()> {
        if may_free && self.fallocate(FallocateFlags::PUNCH_HOLE, offset, len)?
            || self.fallocate(FallocateFlags::ZERO_RANGE, offset, len)?
        {
            return Ok(());
        }
        // tmpfs has no ZERO_RANGE. Freeing and allocating again comes to the same.
        if !may_free && self.fallocate(FallocateFlags::PUNCH_HOLE, offset, len)? {
            return self
                .fallocate(FallocateFlags::empty(), offset, len)
                .map(drop);
        }
        self.write_zeroes(offset, len)
    }

    /// Returns whether the storage supports `mode` on this range.
    fn fallocate(&self, mode: FallocateFlags, offset: u64, len: u64) -> io::Result<bool> {
        let call = || fs::fallocate(&self.file, mode | FallocateFlags::KEEP_SIZE, offset, len);
        match rustix::io::retry_on_intr(call) {
            Ok(()) => Ok(true),
            // A block device gives EINVAL for a range that splits one of its sectors.
            Err(Errno::OPNOTSUPP | Errno::NOSYS | Errno::INVAL) => Ok(false),
            Err(error) => Err(error.into()),
        }
    }
}

fn truncated() -> io::Error {
    io::Error::new(io::ErrorKind::UnexpectedEof, "the image has been truncated")
}

/// The alignment of offsets and of addresses that direct I/O needs.
fn direct_alignment(file: &File) -> (usize, usize) {
    match fs::statx(file, "", AtFlags::EMPTY_PATH, StatxFlags::DIOALIGN) {
        Ok(stat) if stat.stx_dio_offset_align > 1 && stat.stx_dio_mem_align > 0 => (
            stat.stx_dio_offset_align as usize,
            stat.stx_dio_mem_align as usize,
        ),
        // Before Linux 6.1, and on some file systems. No common storage needs more than 4 KiB.
        _ => {
            let size = fs::ioctl_blksszget(file).map_or(4096, |size| size as usize);
            (size, size)
        }
    }
}
