//! A function in which every bit can be written, for the tests and the fuzzer.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use crate::{Config, Function, SIZE};

/// A wide BAR of 16 KiB, one in I/O space, and one of 128 KiB.
const SIZES: [u64; 6] = [0x4000, 0, 0, 0x2_0000, 0, 0];
/// Its registers that are not zero.
const REGISTERS: [(usize, u32); 17] = [
    (0x00, 0x0010_1b36),
    (0x04, 0x0010_0406),
    (0x0c, 0x0080_0000),
    (0x10, 0x0000_400c),
    (0x14, 0x0000_0004),
    (0x18, 0x0000_1001),
    (0x1c, 0x4002_0000),
    (0x30, 0x4010_0000),
    (0x34, 0x0000_0040),
    // Power management, MSI with a wide address and masks, and MSI-X.
    (0x40, 0x0003_5001),
    (0x50, 0x0180_7005),
    (0x70, 0x0040_8011),
    (0x74, 0x0000_2000),
    // PCI Express with a reset, and the vendor's own.
    (0x80, 0x0002_c010),
    (0x84, 0x1000_0000),
    (0x88, 0x0000_2810),
    (0xc0, 0x0010_0009),
];
/// The bits that concern only the function's guest: bus mastering, INTx, MSI and MSI-X.
const GUESTS: [(usize, u32); 7] = [
    (0x04, 0x404),
    (0x50, 0x71 << 16),
    (0x54, !3),
    (0x58, !0),
    (0x5c, 0xffff),
    (0x60, !0),
    (0x70, 3 << 30),
];

/// Its bytes, and how often it has been reset. Clones share them.
#[derive(Clone, Debug)]
pub struct Mock(pub Rc<RefCell<([u8; SIZE], u32)>>);

impl Default for Mock {
    fn default() -> Self {
        let mut bytes = [0; SIZE];
        for (offset, word) in REGISTERS {
            bytes[offset..][..4].copy_from_slice(&word.to_le_bytes());
        }
        Self(Rc::new(RefCell::new((bytes, 0))))
    }
}

impl Mock {
    /// What a guest sees of it, with the changes that a predecessor has left.
    pub fn shown(&self, changes: &Arc<[AtomicU64]>) -> Config<Self, Arc<[AtomicU64]>> {
        Config::new(self.clone(), SIZES, changes.clone())
    }

    /// Panics if any bit has changed that is not the guest's.
    pub fn assert_unharmed(&self) {
        let first = Self::default();
        for offset in (0..SIZE).step_by(4) {
            let guests = GUESTS.iter().find(|it| it.0 == offset).map_or(0, |it| it.1);
            let changed = self.read(offset as u8) ^ first.read(offset as u8);
            assert_eq!(changed & !guests, 0, "at {offset:#x}");
        }
    }
}

/// The words of a slot that has just been taken.
pub fn no_changes() -> Arc<[AtomicU64]> {
    (0..SIZE / 8).map(|_| AtomicU64::new(0)).collect()
}

impl Function for Mock {
    fn read(&self, offset: u8) -> u32 {
        u32::from_le_bytes(*self.0.borrow().0[offset.into()..].first_chunk().unwrap())
    }

    fn write(&mut self, offset: u8, width: u8, value: u32) {
        let bytes = &value.to_le_bytes()[..width.into()];
        self.0.borrow_mut().0[offset.into()..][..bytes.len()].copy_from_slice(bytes);
    }

    fn reset(&mut self) {
        self.0.borrow_mut().1 += 1;
    }
}
