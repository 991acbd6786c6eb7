//! What a slot keeps of a virtio-pci function, and knows of its guest's bus.

use khv_abi::pages::MESSAGE_CONFIG;

use super::word::Word;
use crate::Signal;

/// One for each queue, and one for the configuration.
pub(super) const VECTORS: usize = MESSAGE_CONFIG as usize + 1;
pub(super) const NO_VECTOR: u32 = 0xffff;
const ENABLED: u64 = 0x8000;
pub(super) const ALL_MASKED: u64 = 0x4000;
pub(super) const CONTROL_BITS: u64 = ENABLED | ALL_MASKED;

/// What a slot needs to know of its guest's PCI bus.
#[derive(Debug)]
pub(super) struct Bus {
    /// The guest's address of the pages among which it places BARs.
    pub bars: u64,
    /// Its addresses of its harts' interrupt files.
    pub files: Vec<u64>,
    /// Each has the module send one of `SlotPage::messages`.
    pub messages: Vec<Signal>,
}

/// The function's registers. All zeros is how a guest first finds them.
#[repr(C)]
pub(super) struct PciState {
    pub command: Word,
    /// How the BAR differs from the address of the page of the slot's number.
    pub bar_moved: Word,
    pub interrupt_line: Word,
    pub message_control: Word,
    /// The BAR's number, the offset and the length of an access through the configuration space.
    pub indirect: [Word; 3],
    /// For each message, its vector plus 1.
    pub vectors: [Word; VECTORS],
    pub table: [Entry; VECTORS],
    /// `SlotPage::stops`, as of the last time that the rest was cleared.
    pub stops: Word,
}

/// An entry of the table, which has four registers.
#[repr(C)]
pub(super) struct Entry {
    pub address: Word,
    /// The data, and above it 1 if the entry is not masked.
    pub data: Word,
}

impl Entry {
    pub fn is_masked(&self) -> bool {
        self.data.get() >> 32 == 0
    }
}

impl PciState {
    pub fn uses_messages(&self) -> bool {
        self.message_control.get() & ENABLED != 0
    }

    pub fn vector(&self, message: usize) -> Option<usize> {
        (self.vectors[message].get() as usize)
            .checked_sub(1)
            .filter(|&it| it < VECTORS)
    }
}
