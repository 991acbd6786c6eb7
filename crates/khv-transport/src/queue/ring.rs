//! The bytes of a split virtqueue (virtio 1.2, section 2.7), checked once when it starts.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU16, AtomicU32};

use virtio_bindings::virtio_ring;

use super::prefetch;
use crate::Memory;

/// The largest ring that virtio allows.
pub const MAX_QUEUE_SIZE: u16 = 32768;

const AVAIL_F_NO_INTERRUPT: u16 = virtio_ring::VRING_AVAIL_F_NO_INTERRUPT as u16;
const USED_F_NO_NOTIFY: u16 = virtio_ring::VRING_USED_F_NO_NOTIFY as u16;

/// Where the driver put a ring, in guest addresses.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Layout {
    /// The number of entries: a power of two.
    pub size: u16,
    /// The descriptor table.
    pub descriptors: u64,
    /// The available ring, or driver area.
    pub available: u64,
    /// The used ring, or device area.
    pub used: u64,
}

impl Layout {
    /// The ring's used index, if it is a valid ring in `memory`.
    pub(crate) fn used_index(self, memory: &Memory) -> Option<u16> {
        Ring::new(self, memory.clone())
            .ok()
            .map(|ring| ring.used_index())
    }

    pub(crate) fn fits(self, memory: &Memory) -> bool {
        Ring::new(self, memory.clone()).is_ok()
    }
}

#[derive(Debug)]
pub(super) struct Ring {
    pub layout: Layout,
    pub memory: Memory,
    pub descriptors: *const u8,
    available: *mut u8,
    used: *mut u8,
}

impl Ring {
    pub fn new(layout: Layout, memory: Memory) -> Result<Self, String> {
        if !layout.size.is_power_of_two() {
            return Err(format!("its size, {}, is not a power of two", layout.size));
        }
        let size = u64::from(layout.size);
        let map = |name: &str, address: u64, len: u64, align: usize| match memory
            .host_address(address, len)
        {
            None => Err(format!(
                "its {name} at {address:#x} is outside guest memory"
            )),
            Some(host) if host.addr().is_multiple_of(align) => Ok(host),
            Some(_) => Err(format!(
                "its {name} at {address:#x} is not aligned to {align}"
            )),
        };
        Ok(Self {
            descriptors: map("descriptor table", layout.descriptors, 16 * size, 16)?,
            available: map("available ring", layout.available, 6 + 2 * size, 2)?,
            used: map("used ring", layout.used, 6 + 8 * size, 4)?,
            layout,
            memory,
        })
    }

    #[inline]
    fn slot(&self, position: u16) -> usize {
        usize::from(position & (self.layout.size - 1))
    }

    #[inline]
    fn available_word(&self, offset: usize) -> &AtomicU16 {
        // SAFETY: callers stay inside the ring, which is aligned and which `memory` keeps mapped.
        unsafe { AtomicU16::from_ptr(self.available.add(offset).cast()) }
    }

    #[inline]
    fn used_word(&self, offset: usize) -> &AtomicU16 {
        // SAFETY: as in `available_word`.
        unsafe { AtomicU16::from_ptr(self.used.add(offset).cast()) }
    }

    #[inline]
    fn used_entry(&self, position: u16) -> &[AtomicU32; 2] {
        // SAFETY: as in `available_word`.
        unsafe { &*self.used.add(4 + 8 * self.slot(position)).cast() }
    }

    /// Acquire pairs with the driver's barrier between its descriptors and its index.
    #[inline]
    pub fn available_index(&self) -> u16 {
        u16::from_le(self.available_word(2).load(Acquire))
    }

    #[inline]
    pub fn available_head(&self, position: u16) -> u16 {
        let word = self.available_word(4 + 2 * self.slot(position));
        u16::from_le(word.load(Relaxed))
    }

    /// Starts to fetch the descriptors of `count` chains from `available` on, and as many entries
    /// of the used ring from `used` on.
    #[inline]
    pub fn prefetch(&self, available: u16, used: u16, count: u16) {
        for n in (0..count + 7).step_by(8) {
            prefetch::to_write(
                self.used
                    .wrapping_add(4 + 8 * self.slot(used.wrapping_add(n))),
            );
        }
        for n in 0..count {
            let head = self.available_head(available.wrapping_add(n));
            prefetch::to_read(self.descriptors.wrapping_add(16 * self.slot(head)));
        }
    }

    pub fn set_available_head(&self, position: u16, head: u16) {
        let word = self.available_word(4 + 2 * self.slot(position));
        word.store(head.to_le(), Relaxed);
        self.memory.mark_dirty(word.as_ptr().cast(), 2);
    }

    #[inline]
    pub fn interrupts_wanted(&self) -> bool {
        u16::from_le(self.available_word(0).load(Relaxed)) & AVAIL_F_NO_INTERRUPT == 0
    }

    #[inline]
    pub fn used_event(&self) -> u16 {
        let word = self.available_word(4 + 2 * usize::from(self.layout.size));
        u16::from_le(word.load(Relaxed))
    }

    /// Acquire pairs with the release of a predecessor's [`Self::set_used_index`].
    pub fn used_index(&self) -> u16 {
        u16::from_le(self.used_word(2).load(Acquire))
    }

    #[inline]
    pub fn used_head(&self, position: u16) -> u32 {
        u32::from_le(self.used_entry(position)[0].load(Relaxed))
    }

    #[inline]
    pub fn set_used(&self, position: u16, head: u16, written: u32) {
        let entry = self.used_entry(position);
        entry[0].store(u32::from(head).to_le(), Relaxed);
        entry[1].store(written.to_le(), Relaxed);
        self.memory.mark_dirty(entry.as_ptr().cast(), 8);
    }

    /// Release pairs with the driver's barrier between this index and the entries and their buffers.
    #[inline]
    pub fn set_used_index(&self, index: u16) {
        self.set_used_word(2, index);
    }

    pub fn set_kicks_wanted(&self, wanted: bool) {
        self.set_used_word(0, if wanted { 0 } else { USED_F_NO_NOTIFY });
    }

    pub fn set_available_event(&self, index: u16) {
        self.set_used_word(4 + 8 * usize::from(self.layout.size), index);
    }

    #[inline]
    fn set_used_word(&self, offset: usize, value: u16) {
        let word = self.used_word(offset);
        word.store(value.to_le(), Release);
        self.memory.mark_dirty(word.as_ptr().cast(), 2);
    }
}
