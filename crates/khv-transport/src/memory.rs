//! Guest memory: from an address that the guest claims to a pointer that has been checked.

use std::any::Any;
use std::fs::File;
use std::sync::Arc;
use std::{fmt, io};

use nix::sys::mman::{MmapAdvise, madvise};
use vm_memory::bitmap::Bitmap;
use vm_memory::{GuestMemoryBackend, GuestMemoryMmap, GuestMemoryRegion};

use crate::{FaultGuard, Signal};

#[derive(Clone, Copy, Debug)]
struct Region {
    guest: u64,
    len: u64,
    host: usize,
}

/// Keeps the regions mapped. The guards come first, to be dropped first.
struct Mappings {
    guards: Vec<FaultGuard>,
    first_file: Option<Arc<File>>,
    _owner: Box<dyn Any + Send + Sync>,
}

/// A guest's memory table. Clones are cheap, and each keeps the memory mapped.
#[derive(Clone)]
pub struct Memory {
    /// Sorted by guest address.
    regions: Arc<[Region]>,
    mappings: Arc<Mappings>,
    log: Option<Arc<dyn Fn(u64, u64) + Send + Sync>>,
}

impl Memory {
    /// Shares the mappings of `memory`, which must be readable and writable.
    pub fn new<B: Bitmap + Send + Sync + 'static>(memory: GuestMemoryMmap<B>) -> Self {
        Self::build(memory, Vec::new())
    }

    /// As [`new`](Self::new), for files that someone else can shrink: a fault raises `alarm`.
    /// The mappings are left out of this process's core dump.
    pub(crate) fn guarded(memory: GuestMemoryMmap, alarm: Option<&Signal>) -> io::Result<Self> {
        let guards = memory.iter().map(|region| {
            // SAFETY: this advice changes no byte of the region.
            unsafe {
                madvise(
                    std::ptr::NonNull::new_unchecked(region.as_ptr().cast()),
                    region.size(),
                    MmapAdvise::MADV_DONTDUMP,
                )
            }?;
            // SAFETY: `Mappings` drops the guard first, and guest memory can change at any time.
            unsafe { FaultGuard::new(region.as_ptr(), region.size(), alarm.cloned()) }
        });
        let guards = guards.collect::<io::Result<_>>()?;
        Ok(Self::build(memory, guards))
    }

    fn build<B>(memory: GuestMemoryMmap<B>, guards: Vec<FaultGuard>) -> Self
    where
        B: Bitmap + Send + Sync + 'static,
    {
        let regions = memory.iter().map(|region| Region {
            guest: region.start_addr().0,
            len: region.len(),
            host: region.as_ptr() as usize,
        });
        let first_file = memory.iter().find_map(|region| region.file_offset());
        Self {
            regions: regions.collect(),
            mappings: Arc::new(Mappings {
                guards,
                first_file: first_file.map(|source| source.arc().clone()),
                _owner: Box::new(memory),
            }),
            log: None,
        }
    }

    /// Calls `log(address, length)` after each write to guest memory, for live migration.
    /// All the writable buffers of a chain count as written when it completes.
    #[must_use]
    pub fn with_dirty_log(mut self, log: impl Fn(u64, u64) + Send + Sync + 'static) -> Self {
        self.log = Some(Arc::new(log));
        self
    }

    /// The file that holds the lowest of the memory. All of a guest's devices are given the same.
    pub fn first_file(&self) -> Option<&File> {
        self.mappings.first_file.as_deref()
    }

    /// Where `len` bytes at a guest address are mapped, if one region holds them all.
    #[inline]
    pub fn host_address(&self, address: u64, len: u64) -> Option<*mut u8> {
        let (host, room) = self.find(address)?;
        (len <= room).then_some(host)
    }

    /// Where a guest address is mapped, and how many bytes of its region start there.
    #[inline]
    pub(crate) fn find(&self, address: u64) -> Option<(*mut u8, u64)> {
        let after = self.regions.partition_point(|r| r.guest <= address);
        let region = self.regions.get(after.wrapping_sub(1))?;
        let offset = address - region.guest;
        let host = region.host.wrapping_add(offset as usize) as *mut u8;
        (offset < region.len).then(|| (host, region.len - offset))
    }

    /// Whether some of the memory has been taken away, and reads as zeros.
    #[inline]
    pub(crate) fn is_lost(&self) -> bool {
        crate::fault::any_tripped() && self.mappings.guards.iter().any(FaultGuard::tripped)
    }

    /// Whether writes are being logged, as they are during a live migration.
    #[inline]
    pub fn is_logged(&self) -> bool {
        self.log.is_some()
    }

    /// Logs a write to bytes that [`find`](Self::find) gave.
    #[inline]
    pub(crate) fn mark_dirty(&self, host: *const u8, len: usize) {
        let Some(log) = &self.log else { return };
        for region in self.regions.iter() {
            let offset = (host as usize).wrapping_sub(region.host) as u64;
            if offset < region.len {
                log(region.guest + offset, len as u64);
            }
        }
    }
}

impl Default for Memory {
    /// No memory at all.
    fn default() -> Self {
        Self::new(GuestMemoryMmap::<()>::new())
    }
}

impl fmt::Debug for Memory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.regions.iter()).finish()
    }
}
