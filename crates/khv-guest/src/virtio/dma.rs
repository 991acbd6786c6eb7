//! Rings and buffers, where daemons reach them.

use core::ops::Range;
use core::ptr::{self, NonNull};
use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::Relaxed;

use virtio_drivers::{BufferDirection, Hal, PAGE_SIZE, PhysAddr};

use super::pool::Pool;
use crate::{Lock, Machine};

static POOL: Lock<Pool> = Lock::new(Pool::EMPTY);
static BOUNCES: AtomicBool = AtomicBool::new(false);

/// The [`Hal`] of a KHV guest. Rings lie in [`Machine::shared`].
///
/// A sealed guest's buffers are copied there and back, so the root sees only what is sent, and cannot
/// change an answer once the driver has it. It panics if those in flight do not fit. Other guests'
/// buffers are used where they lie.
#[derive(Debug)]
pub struct Dma;

impl Dma {
    /// Hands it its memory. The feature `start` has done so before `main`.
    ///
    /// # Safety
    ///
    /// Call it once, before any driver is made, and use `machine.shared` for nothing else.
    pub unsafe fn init(machine: &Machine) {
        // SAFETY: the caller's promise.
        unsafe { Self::adopt(machine.shared.clone(), machine.bounces) }
    }

    pub(super) unsafe fn adopt(memory: Range<usize>, bounces: bool) {
        POOL.with(|pool| *pool = Pool::new(memory));
        BOUNCES.store(bounces, Relaxed);
    }
}

// SAFETY: the pool hands out each piece of memory that is set aside for it to one holder at a time,
// and an address is its own pointer.
unsafe impl Hal for Dma {
    fn dma_alloc(pages: usize, _: BufferDirection) -> (PhysAddr, NonNull<u8>) {
        let address = POOL.with(|pool| pool.take(pages * PAGE_SIZE, true));
        let Some(start) = address.and_then(|address| NonNull::new(address as *mut u8)) else {
            // The drivers take address 0 for a failure.
            return (0, NonNull::dangling());
        };
        // SAFETY: these pages were just taken.
        unsafe { start.write_bytes(0, pages * PAGE_SIZE) };
        (start.as_ptr() as PhysAddr, start)
    }

    unsafe fn dma_dealloc(address: PhysAddr, _: NonNull<u8>, pages: usize) -> i32 {
        POOL.with(|pool| pool.give(address as usize, pages * PAGE_SIZE));
        0
    }

    unsafe fn mmio_phys_to_virt(address: PhysAddr, _: usize) -> NonNull<u8> {
        NonNull::new(address as *mut u8).expect("no device is at address 0")
    }

    unsafe fn share(buffer: NonNull<[u8]>, direction: BufferDirection) -> PhysAddr {
        let (own, size) = (buffer.cast::<u8>().as_ptr(), buffer.len());
        if !BOUNCES.load(Relaxed) {
            return own as PhysAddr;
        }
        let Some(copy) = POOL.with(|pool| pool.take(size, false)) else {
            panic!("the shared memory has no room for {size} bytes more; raise --shared-memory");
        };
        // What a buffer holds before the device fills it is none of the root's business.
        if direction != BufferDirection::DeviceToDriver {
            // SAFETY: the caller vouches for the buffer, and the copy was just taken.
            unsafe { ptr::copy_nonoverlapping(own, copy as *mut u8, size) };
        }
        copy as PhysAddr
    }

    unsafe fn unshare(copy: PhysAddr, buffer: NonNull<[u8]>, direction: BufferDirection) {
        if !BOUNCES.load(Relaxed) {
            return;
        }
        let (own, size) = (buffer.cast::<u8>().as_ptr(), buffer.len());
        if direction != BufferDirection::DriverToDevice {
            // SAFETY: the caller vouches for both: the drivers keep `copy` in private memory.
            unsafe { ptr::copy_nonoverlapping(copy as *const u8, own, size) };
        }
        POOL.with(|pool| pool.give(copy as usize, size));
    }
}
