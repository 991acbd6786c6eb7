//! The function's configuration space: a header with one BAR, and a list of capabilities.

use std::sync::atomic::Ordering::Relaxed;

use khv_abi::MAX_SLOTS;
use khv_abi::window::WINDOW_SLOT_SIZE;
use virtio_bindings::virtio_ids::{VIRTIO_ID_BLOCK, VIRTIO_ID_CONSOLE, VIRTIO_ID_NET};
use virtio_bindings::virtio_mmio::VIRTIO_MMIO_DEVICE_ID;

use super::{BAR_END, COMMON_END, DEVICE, ISR, NOTIFY, PENDING, Pci, TABLE};
use crate::slot::backend::Backend;
use crate::slot::mmio::DRIVER_OK;
use crate::slot::pci_state::{CONTROL_BITS, VECTORS};

const VENDOR: u32 = 0x1af4;
/// A device that is not transitional has this ID plus virtio's.
const FIRST_DEVICE: u32 = 0x1040;
const BAR_SIZE: u64 = WINDOW_SLOT_SIZE as u64;
const BAR_IS_64_BITS: u32 = 4;

const COMMAND: u16 = 0x04;
const MEMORY: u64 = 2;
const BUS_MASTER: u64 = 4;
/// The firmware acts on this one.
const INTX_DISABLE: u64 = 0x400;
const HAS_CAPABILITIES: u32 = 1 << 20;
const CLASS: u16 = 0x08;
const BAR_LOW: u16 = 0x10;
const BAR_HIGH: u16 = 0x14;
const SUBSYSTEM: u16 = 0x2c;
const CAPABILITIES: u16 = 0x34;
const INTERRUPT: u16 = 0x3c;
const INTA: u32 = 0x100;

const MSI_X: u16 = 0x40;
const MSI_X_ID: u32 = 0x11;
const VENDORS_OWN_ID: u32 = 9;
/// Virtio's capabilities start here, and each has this much room.
const VIRTIO: u16 = 0x60;
const ROOM: u16 = 0x20;
/// Their types, and the parts of the BAR that they point to (virtio 1.2, section 4.1.4).
const STRUCTURES: [(u32, u16, u16); 5] = [
    (1, 0, COMMON_END),
    (2, NOTIFY, 4),
    (3, ISR, 4),
    (4, DEVICE, TABLE - DEVICE),
    (5, 0, 0),
];
/// The last has the three words that say what its fourth is a way to.
const INDIRECT: u16 = VIRTIO + 4 * ROOM + 4;
const INDIRECT_DATA: u16 = INDIRECT + 12;

fn virtio_capability(offset: u16) -> u32 {
    let index = usize::from((offset - VIRTIO) / ROOM);
    let Some(&(kind, start, length)) = STRUCTURES.get(index) else {
        return 0;
    };
    let next = if index + 1 < STRUCTURES.len() {
        u32::from(offset + ROOM)
    } else {
        0
    };
    // Two have a fifth word. The notify's is its multiplier, which is 0.
    let size = if matches!(kind, 2 | 5) { 20 } else { 16 };
    match offset % ROOM {
        0 => VENDORS_OWN_ID | next << 8 | size << 16 | kind << 24,
        8 => start.into(),
        12 => length.into(),
        _ => 0,
    }
}

impl<B: Backend> Pci<'_, B> {
    fn home(&self) -> u64 {
        self.bus.bars + u64::from(self.slot.number) * BAR_SIZE
    }

    fn bar(&self) -> u64 {
        self.home() ^ self.state.bar_moved.get()
    }

    /// A BAR that is outside the pages for BARs leads nowhere.
    pub(super) fn publish_bar(&self) {
        let page = self.bar().wrapping_sub(self.bus.bars) / BAR_SIZE;
        let decodes = self.state.command.get() & MEMORY != 0 && page < MAX_SLOTS as u64;
        let number = if decodes { page as u32 + 1 } else { 0 };
        // The reply to the guest's write orders this.
        self.slot.state.page().bar.store(number, Relaxed);
    }

    /// The offset and the width in the BAR that the driver has chosen, if they are sound.
    fn indirect(&self) -> Option<(u16, u8)> {
        let [bar, offset, width] = self.state.indirect.each_ref().map(|it| it.get());
        let sound = bar as u8 == 0 && matches!(width, 1 | 2 | 4) && offset % width == 0;
        (sound && offset < BAR_END.into()).then_some((offset as u16, width as u8))
    }

    fn config_word(&mut self, offset: u16) -> u32 {
        let id = self.get(VIRTIO_MMIO_DEVICE_ID);
        match offset {
            0 | SUBSYSTEM => VENDOR | FIRST_DEVICE.wrapping_add(id) << 16,
            COMMAND => self.state.command.get() as u32 | HAS_CAPABILITIES,
            // The revision is 1.
            CLASS => match id {
                VIRTIO_ID_BLOCK => 0x0180_0001,
                VIRTIO_ID_NET => 0x0200_0001,
                VIRTIO_ID_CONSOLE => 0x0780_0001,
                _ => 0xff00_0001,
            },
            BAR_LOW => self.bar() as u32 | BAR_IS_64_BITS,
            BAR_HIGH => (self.bar() >> 32) as u32,
            CAPABILITIES => MSI_X.into(),
            INTERRUPT => self.state.interrupt_line.get() as u32 | INTA,
            MSI_X => {
                let control = self.state.message_control.get() as u32 | (VECTORS as u32 - 1);
                MSI_X_ID | u32::from(VIRTIO) << 8 | control << 16
            }
            _ if offset == MSI_X + 4 => TABLE.into(),
            _ if offset == MSI_X + 8 => PENDING.into(),
            INDIRECT..INDIRECT_DATA => {
                self.state.indirect[usize::from(offset - INDIRECT) / 4].get() as u32
            }
            INDIRECT_DATA => (self.indirect()).map_or(0, |(at, width)| self.read_bar(at, width)),
            VIRTIO.. => virtio_capability(offset),
            _ => 0,
        }
    }

    pub(super) fn read_config(&mut self, offset: u16, width: u8) -> u32 {
        self.config_word(offset & !3) >> (offset % 4 * 8) & mask(width)
    }

    pub(super) fn write_config(&mut self, offset: u16, width: u8, value: u32) {
        let (word, shift) = (offset & !3, offset % 4 * 8);
        let value = self.config_word(word) & !(mask(width) << shift) | value << shift;
        let state = self.state;
        match word {
            COMMAND => {
                // A kernel that hands over to another counts on this to end all DMA.
                let stops = state.command.get() & !u64::from(value) & BUS_MASTER != 0;
                if stops && self.virtio.has(DRIVER_OK) {
                    self.reset_virtio();
                }
                (state.command).set(u64::from(value) & (MEMORY | BUS_MASTER | INTX_DISABLE));
            }
            BAR_LOW => (state.bar_moved).set_half(0, (value ^ self.home() as u32) & !0xfff),
            BAR_HIGH => (state.bar_moved).set_half(1, value ^ (self.home() >> 32) as u32),
            INTERRUPT => state.interrupt_line.set(u64::from(value) & 0xff),
            MSI_X => (state.message_control).set(u64::from(value >> 16) & CONTROL_BITS),
            INDIRECT..INDIRECT_DATA => {
                state.indirect[usize::from(word - INDIRECT) / 4].set(value.into());
            }
            INDIRECT_DATA => {
                if let Some((offset, width)) = self.indirect() {
                    self.write_bar(offset, width, value & mask(width));
                }
            }
            _ => {}
        }
        self.publish();
    }
}

fn mask(width: u8) -> u32 {
    ((1u64 << (8 * width.min(4))) - 1) as u32
}
