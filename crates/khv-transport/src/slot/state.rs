//! A slot's pages: the firmware's part, then all that a successor needs to know.

use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};
use std::sync::atomic::compiler_fence;

use khv_abi::MAX_QUEUES;
use khv_abi::pages::{SLOT_DAEMON_STATE, SLOT_SIZE, SlotPage};

use super::pci_state::PciState;
use super::word::Word;
use crate::area::Area;
use crate::config_log::ConfigLog;
use crate::queue::Journal;
use crate::{Layout, Notes};

/// The largest ring for which every queue's journal fits.
pub(super) const MAX_RING: u16 = 4096;
/// Names this layout. Change it with the layout.
pub(super) const FORMAT: u64 = u64::from_le_bytes(*b"KHVslot1");

// Where each part starts, in words.
const KEEPSAKE: usize = SLOT_DAEMON_STATE as usize / 8;
const REGISTERS: usize = KEEPSAKE + 32;
const CONFIG_LOG: usize = REGISTERS + size_of::<MmioState>().div_ceil(64) * 8;
const JOURNALS: usize = CONFIG_LOG + ConfigLog::WORDS;
const NOTES: usize = JOURNALS + MAX_QUEUES as usize * Journal::words(MAX_RING);
const PCI: usize = NOTES + Notes::WORDS;
const END: usize = PCI + size_of::<PciState>() / 8;
// Where this format has always had it.
const _: () = assert!(CONFIG_LOG == REGISTERS + 168);
const _: () = assert!(END * 8 <= SLOT_SIZE as usize);

#[repr(C)]
pub(super) struct QueueState {
    pub size: Word,
    pub ready: Word,
    pub descriptors: Word,
    pub available: Word,
    pub used: Word,
}

impl QueueState {
    pub fn layout(&self) -> Layout {
        Layout {
            // A size that does not fit is no power of two either.
            size: self.size.get().try_into().unwrap_or(u16::MAX),
            descriptors: self.descriptors.get(),
            available: self.available.get(),
            used: self.used.get(),
        }
    }
}

/// The virtio-mmio registers.
#[repr(C)]
pub(super) struct MmioState {
    /// First, so that a reset that is cut short has already taken effect.
    pub status: Word,
    pub format: Word,
    /// A hash of the configuration space as the driver last heard of it.
    pub announced: Word,
    pub device_features_select: Word,
    pub driver_features_select: Word,
    pub driver_features: Word,
    pub queue_select: Word,
    pub queues: [QueueState; MAX_QUEUES as usize],
    /// Version 1's GuestPageSize, and QueueAlign above it. Drivers set the first before their reset.
    pub units: Word,
}

#[derive(Debug)]
pub(super) struct State(Area);

impl State {
    pub fn new(pages: Area) -> Self {
        assert!(pages.len() >= END);
        Self(pages)
    }

    fn part(&self, start: usize, end: usize) -> Area {
        self.0.part(start, end - start).expect("checked in `new`")
    }

    pub fn page(&self) -> &SlotPage {
        // SAFETY: the pages start with one, and it holds only atomics.
        unsafe { &*self.0.as_ptr().cast() }
    }

    pub fn mmio(&self) -> &MmioState {
        // SAFETY: `new` checked that there is room for it, and it holds only atomic words.
        unsafe { &*self.0[REGISTERS..].as_ptr().cast() }
    }

    pub fn pci(&self) -> &PciState {
        // SAFETY: as for `mmio`.
        unsafe { &*self.0[PCI..].as_ptr().cast() }
    }

    /// Puts the PCI function's state as it is when the guest starts.
    pub fn clear_pci(&self) {
        self.part(PCI, END).clear();
    }

    pub fn fifo(&self) -> Area {
        let word = std::mem::offset_of!(SlotPage, fifo) / 8;
        self.part(word, word + 1)
    }

    pub fn keepsake(&self) -> Area {
        self.part(KEEPSAKE, REGISTERS)
    }

    pub fn notes(&self) -> Notes {
        Notes::new(self.part(NOTES, PCI))
    }

    pub fn config_log(&self) -> ConfigLog {
        ConfigLog(self.part(CONFIG_LOG, JOURNALS))
    }

    pub fn journal(&self, queue: u16) -> Option<Journal> {
        Journal::nth(&self.part(JOURNALS, NOTES), queue, MAX_RING)
    }

    /// Puts the virtio device's state as it is after a reset.
    pub fn clear(&self) {
        self.mmio().status.set(0);
        // For a successor: the relaxed stores must not overtake that one.
        compiler_fence(SeqCst);
        let units = REGISTERS + std::mem::offset_of!(MmioState, units) / 8;
        self.part(REGISTERS, units).clear();
        self.part(units + 1, NOTES).clear();
        self.mmio().format.set(FORMAT);
    }

    /// Lets the guest see the device.
    pub fn announce(&self, kind: u32, device_id: u32) {
        self.page().device_id.store(device_id, Relaxed);
        // Pairs with the acquires of the firmware's `slot_access` and the module's `khv_slot_info`.
        self.page().kind.store(kind, Release);
    }
}
