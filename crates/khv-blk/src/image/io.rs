//! Plain blocking I/O on an image.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::sync::{Mutex, MutexGuard, PoisonError};

use rustix::fs::{self, AtFlags, FallocateFlags, SeekFrom, StatxFlags};
use rustix::io::Errno;

use super::ImageFile;
use crate::SECTOR_SIZE;
use crate::buffers::Buffers;

/// What I/O on an image needs besides its file.
#[derive(Debug)]
pub(super) struct IoState {
    /// What direct I/O needs offsets and lengths to be multiples of. Otherwise 1.
    pub(super) block_alignment: usize,
    /// Likewise for addresses.
    memory_alignment: usize,
    partial_write: Mutex<()>,
}

impl IoState {
    pub fn new(file: &File, direct: bool) -> io::Result<Self> {
        let (block_alignment, memory_alignment) = if direct {
            direct_alignment(file)
        } else {
            (1, 1)
        };
        Ok(Self {
            block_alignment,
            memory_alignment,
            partial_write: Mutex::new(()),
        })
    }
}

impl ImageFile {
    pub fn is_direct(&self) -> bool {
        self.io.block_alignment > 1
    }

    /// Held to change part of a block, which another queue may be changing another part of. If it
    /// is the last block, the file is meanwhile too long, so this is also held to use the length.
    pub(super) fn exclude_partial_writes(&self) -> MutexGuard<'_, ()> {
        self.io
            .partial_write
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
    }

    pub fn set_len(&self, len: u64) -> io::Result<()> {
        let _exclusive = self.exclude_partial_writes();
        self.file().set_len(len)
    }

    pub fn len(&self) -> io::Result<u64> {
        let _exclusive = self.exclude_partial_writes();
        // Unlike `stat`, this also measures a block device. No I/O uses the file's position.
        Ok(fs::seek(self.file(), SeekFrom::End(0))?)
    }

    /// Whether the kernel takes this transfer as it is.
    pub fn is_aligned(&self, data: Buffers, offset: u64) -> bool {
        let (block, memory) = (self.io.block_alignment - 1, self.io.memory_alignment - 1);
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
            if done & (self.io.block_alignment - 1) != 0 {
                return 0; // Direct I/O stops inside a block only at the end of the file.
            }
            let at = (offset + done as u64) as i64;
            // SAFETY: `Buffers` vouches for the vectors.
            unsafe {
                libc::preadv(
                    self.file().as_raw_fd(),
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
                    self.file().as_raw_fd(),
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
        let call = || fs::fallocate(self.file(), mode | FallocateFlags::KEEP_SIZE, offset, len);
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
