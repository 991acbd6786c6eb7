//! Giving an image's space back, and making zeros without writing them.

use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;

use khv_client::sys;
use nix::errno::Errno;
use nix::fcntl::{FallocateFlags, fallocate};
use nix::libc;
use nix::unistd::{Whence, lseek};

use super::ImageFile;

/// The ioctl that discards a range of a block device: `_IO(0x12, 119)` in `linux/fs.h`.
const BLKDISCARD: u32 = 0x1277;

impl ImageFile {
    /// Frees a range where the storage can. What it holds afterwards is up to the storage.
    pub fn discard(&self, offset: u64, len: u64) -> io::Result<()> {
        self.change(offset + len, || {
            let (start, end) = self.whole_device_blocks(offset, len);
            if start == end {
                Ok(false)
            } else if self.is_block_device() {
                // On a device, punching a hole means writing zeros, which many that discard cannot.
                self.discard_blocks([start, end - start])
            } else {
                self.fallocate(FallocateFlags::FALLOC_FL_PUNCH_HOLE, offset, len)
            }
            .map(drop)
        })
    }

    /// Makes a range read as zeros, in the cheapest way that the storage has.
    pub fn zero(&self, offset: u64, len: u64, may_free: bool) -> io::Result<()> {
        self.change(offset + len, || {
            let (start, end) = self.whole_device_blocks(offset, len);
            self.write_zeroes(offset, start - offset)?;
            if start < end {
                self.zero_blocks(start, end - start, may_free)?;
            }
            self.write_zeroes(end, offset + len - end)
        })
    }

    /// Whether it is a file that takes less space than its length.
    pub fn has_holes(&self) -> bool {
        (self.file().metadata()).is_ok_and(|it| it.is_file() && it.blocks() * 512 < it.len())
    }

    /// How many of `len` bytes at `offset` are a hole, as far as the storage tells.
    pub fn hole_len(&self, offset: u64, len: u64) -> io::Result<u64> {
        let end = match lseek(self.file(), offset as i64, Whence::SeekData) {
            Ok(data) => data as u64,
            // No data follows, which may be because it has been cut off.
            Err(Errno::ENXIO) => self.len()?,
            Err(_) => offset,
        };
        let len = len.min(end.saturating_sub(offset));
        self.check_intact(offset + len).map(|()| len)
    }

    /// Whether the byte at `start` is in a hole, and where the bytes like it end, by `end` at most.
    pub fn extent(&self, start: u64, end: u64) -> io::Result<(bool, u64)> {
        Ok(match self.hole_len(start, end - start)? {
            0 => {
                let hole = lseek(self.file(), start as i64, Whence::SeekHole).map(|at| at as u64);
                (
                    false,
                    hole.ok()
                        .filter(|&at| at > start)
                        .map_or(end, |at| at.min(end)),
                )
            }
            len => (true, start + len),
        })
    }

    fn zero_blocks(&self, offset: u64, len: u64, may_free: bool) -> io::Result<()> {
        if may_free && self.fallocate(FallocateFlags::FALLOC_FL_PUNCH_HOLE, offset, len)?
            || self.fallocate(FallocateFlags::FALLOC_FL_ZERO_RANGE, offset, len)?
        {
            return Ok(());
        }
        // tmpfs has no ZERO_RANGE. Freeing and allocating again comes to the same.
        if !may_free && self.fallocate(FallocateFlags::FALLOC_FL_PUNCH_HOLE, offset, len)? {
            return self
                .fallocate(FallocateFlags::empty(), offset, len)
                .map(drop);
        }
        self.write_zeroes(offset, len)
    }

    /// The part of a range that splits no block of a device, which may be empty.
    fn whole_device_blocks(&self, offset: u64, len: u64) -> (u64, u64) {
        let size = self.io.device_block;
        let start = offset.next_multiple_of(size).min(offset + len);
        (start, ((offset + len) / size * size).max(start))
    }

    fn discard_blocks(&self, range: [u64; 2]) -> io::Result<bool> {
        supported(|| {
            // SAFETY: the ioctl reads an offset and a length.
            match unsafe { libc::ioctl(self.file().as_raw_fd(), BLKDISCARD as _, &range) } {
                0 => Ok(()),
                _ => Err(Errno::last()),
            }
        })
    }

    fn fallocate(&self, mode: FallocateFlags, offset: u64, len: u64) -> io::Result<bool> {
        supported(|| {
            fallocate(
                self.file(),
                mode | FallocateFlags::FALLOC_FL_KEEP_SIZE,
                offset as i64,
                len as i64,
            )
        })
    }
}

/// Makes a call, and returns whether the storage supports it.
fn supported(call: impl FnMut() -> Result<(), Errno>) -> io::Result<bool> {
    match sys::retry(call) {
        Ok(()) => Ok(true),
        // A device gives EBUSY while another process, such as a migration's source, has claimed it.
        Err(Errno::EOPNOTSUPP | Errno::ENOSYS | Errno::EINVAL | Errno::EBUSY) => Ok(false),
        Err(error) => Err(error.into()),
    }
}
