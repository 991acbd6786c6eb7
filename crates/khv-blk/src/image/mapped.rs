//! Copying to and from a mapping of an image in memory, which takes no system call.
//!
//! Only chunks that are known to be in memory are touched. Reading a hole through a mapping would
//! allocate it, and writing to one on a full tmpfs would raise SIGBUS, so those go through
//! `pread` and `pwrite`. So does the first write in each tick of the kernel's clock, because a copy
//! does not change the file's time.

use std::io;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU64, Ordering};

use khv_transport::FaultGuard;
use khv_transport::vm_memory::{FileOffset, MmapRegion};
use nix::libc;
use nix::sys::mman::{self as mm, MmapAdvise, ProtFlags};
use nix::unistd::{Whence, lseek};

use super::ImageFile;
use crate::buffers::Buffers;

/// The unit in which presence is tracked. It is also how much Linux maps at one fault.
const CHUNK: u64 = 64 << 10;
const CHUNKS_PER_WORD: u64 = u64::BITS as u64;

/// A mapping that every queue shares.
#[derive(Debug)]
pub(super) struct Mapped {
    /// Trips when a copy runs off a truncated image. System calls then take over for good.
    guard: FaultGuard,
    map: MmapRegion,
    /// A bit for each chunk. Its pages cost nothing until they are written.
    present: Box<[AtomicU64]>,
    /// The offset of a page that is in memory, or 0. The page in which a file is cut stays mapped,
    /// with zeros after the cut, so only a fault on a later page tells of it.
    sentinel: AtomicU64,
    /// The [`tick`] in which a system call last changed the file's time.
    stamped: AtomicU64,
    page_size: u64,
}

impl Mapped {
    pub fn new(image: &ImageFile, growth: u64) -> io::Result<Self> {
        // Leave room to grow. What lies beyond is served by system calls.
        let len = image.len()?.saturating_add(growth).saturating_mul(2);
        let len = (len.max(1 << 30) / CHUNK * CHUNK) as usize;
        let map = MmapRegion::build(
            Some(FileOffset::new(image.file().try_clone()?, 0)),
            len,
            libc::PROT_NONE,
            libc::MAP_SHARED,
        )
        .map_err(io::Error::other)?;
        let words = (len as u64).div_ceil(CHUNK * CHUNKS_PER_WORD) as usize;
        // SAFETY: zero is a valid `AtomicU64`.
        let present = unsafe { Box::new_zeroed_slice(words).assume_init() };
        // SAFETY: the guard is dropped before the mapping, and every copy checks it.
        let guard = unsafe { FaultGuard::new(map.as_ptr(), map.size(), None)? };
        Ok(Self {
            guard,
            map,
            present,
            sentinel: 0.into(),
            stamped: 0.into(),
            page_size: khv_client::sys::page_size() as u64,
        })
    }

    /// Makes the mapping usable. Until then it allows no access, so that `mlockall` does not fill
    /// every hole of the image.
    pub fn open_up(&self, image: &ImageFile) -> io::Result<()> {
        let mut protection = ProtFlags::PROT_READ;
        protection.set(ProtFlags::PROT_WRITE, image.is_writable());
        let (start, len) = (
            NonNull::new(self.map.as_ptr().cast()).ok_or(io::ErrorKind::AddrNotAvailable)?,
            self.map.size(),
        );
        // SAFETY: the range is our mapping, and nothing loses access to it.
        unsafe { Ok(mm::munlock(start, len).and_then(|()| mm::mprotect(start, len, protection))?) }
    }

    /// Returns whether the read could be done by a copy.
    #[inline]
    pub fn try_read(&self, image: &ImageFile, data: Buffers, offset: u64) -> bool {
        // SAFETY: `copy` passes the address of `data.len()` mapped bytes.
        let copy = |source: *mut u8| unsafe { data.copy_from_raw(source) };
        self.copy(image, offset, data.len(), copy)
    }

    /// Returns whether the write could be done by a copy.
    #[inline]
    pub fn try_write(&self, image: &ImageFile, data: Buffers, offset: u64) -> bool {
        // SAFETY: as in `try_read`, and only a writable image is written.
        let copy = |target| unsafe { data.copy_to_raw(target) };
        self.stamped.load(Ordering::Relaxed) == tick() && self.copy(image, offset, data.len(), copy)
    }

    /// Writes by a system call.
    pub fn write(&self, image: &ImageFile, data: Buffers, offset: u64) -> io::Result<()> {
        let tick = tick();
        image.write(data, offset)?;
        self.stamped.store(tick, Ordering::Relaxed);
        Ok(())
    }

    /// Has the next write change the file's time, even within this tick.
    pub fn restamp(&self) {
        self.stamped.store(0, Ordering::Relaxed);
    }

    /// Notes that a range may become a hole, or has.
    pub fn forget(&self, offset: u64, len: u64) {
        if (offset / CHUNK * CHUNK..offset + len).contains(&self.sentinel.load(Ordering::Relaxed)) {
            self.sentinel.store(0, Ordering::Relaxed);
        }
        let end = (offset + len).min(self.map.size() as u64);
        for chunk in offset / CHUNK..end.div_ceil(CHUNK) {
            let (word, bit) = self.bit(chunk);
            if word.load(Ordering::Relaxed) & bit != 0 {
                word.fetch_and(!bit, Ordering::Relaxed);
            }
        }
    }

    /// Returns whether the copy was made, and reached the file.
    fn copy(&self, image: &ImageFile, offset: u64, len: usize, copy: impl FnOnce(*mut u8)) -> bool {
        let end = offset + len as u64;
        if end > self.map.size() as u64
            || self.guard.tripped()
            || image.check_intact(end).is_err()
            || !(offset / CHUNK..end.div_ceil(CHUNK)).all(|chunk| self.is_present(image, chunk))
        {
            return false;
        }
        let mut sentinel = self.sentinel.load(Ordering::Relaxed);
        if sentinel < end {
            sentinel = end.next_multiple_of(CHUNK) - self.page_size;
            self.sentinel.fetch_max(sentinel, Ordering::Relaxed);
            if sentinel < end {
                return false;
            }
        }
        copy(self.map.as_ptr().wrapping_add(offset as usize));
        // SAFETY: the byte is in our mapping.
        unsafe { self.map.as_ptr().add(sentinel as usize).read_volatile() };
        !self.guard.tripped()
    }

    fn bit(&self, chunk: u64) -> (&AtomicU64, u64) {
        (
            &self.present[(chunk / CHUNKS_PER_WORD) as usize],
            1 << (chunk % CHUNKS_PER_WORD),
        )
    }

    fn is_present(&self, image: &ImageFile, chunk: u64) -> bool {
        let (word, bit) = self.bit(chunk);
        if word.load(Ordering::Relaxed) & bit != 0 {
            return true;
        }
        let present = self.look(image, chunk);
        if present {
            self.populate(chunk);
            word.fetch_or(bit, Ordering::Relaxed);
        }
        present
    }

    /// Maps a whole chunk at once. Writes would otherwise take a fault for each page.
    #[cold]
    fn populate(&self, chunk: u64) {
        let start = self.map.as_ptr().wrapping_add((chunk * CHUNK) as usize);
        // SAFETY: the range is in our mapping, and its contents stay as they are.
        let _ = unsafe {
            mm::madvise(
                NonNull::new_unchecked(start.cast()),
                CHUNK as usize,
                MmapAdvise::MADV_POPULATE_READ,
            )
        };
    }

    #[cold]
    fn look(&self, image: &ImageFile, chunk: u64) -> bool {
        let (start, end) = (chunk * CHUNK, (chunk + 1) * CHUNK);
        // Bytes past the end of the file can be written in its last page, but are not kept.
        if !self.seems_resident(start) || !image.len().is_ok_and(|len| len >= end) {
            return false;
        }
        // For a file that we neither own nor may open for writing, `mincore` calls every page
        // resident, even those past its end. Then the file system is asked, which takes longer.
        let is_data =
            |page: u64| lseek(image.file(), page as i64, Whence::SeekData) == Ok(page as i64);
        !self.seems_resident(self.map.size() as u64 - CHUNK)
            || (start..end).step_by(self.page_size as usize).all(is_data)
    }

    fn seems_resident(&self, chunk_start: u64) -> bool {
        // Larger pages leave the rest of the array as it is.
        let mut pages = [1u8; CHUNK as usize / 4096];
        let start = self.map.as_ptr().wrapping_add(chunk_start as usize);
        // SAFETY: the array has a byte for each page of the range.
        let known = unsafe { libc::mincore(start.cast(), CHUNK as usize, pages.as_mut_ptr()) } == 0;
        known && pages.iter().all(|page| page & 1 != 0)
    }
}

/// The clock that file times come from. It moves every few milliseconds, and is read from memory.
#[inline]
fn tick() -> u64 {
    let mut now = libc::timespec {
        tv_sec: 0,
        tv_nsec: 0,
    };
    // SAFETY: the call only fills in `now`.
    unsafe { libc::clock_gettime(libc::CLOCK_REALTIME_COARSE, &mut now) };
    (now.tv_sec as u64) << 30 | now.tv_nsec as u64
}
