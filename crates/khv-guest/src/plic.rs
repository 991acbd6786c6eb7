//! The guest's interrupt controller. The firmware answers for it, without the root.

use khv_abi::MAX_GUEST_HARTS;
use khv_abi::window::{SOURCE_LAST, SOURCE_POWER_BUTTON, WINDOW_PLIC};

use crate::io;

/// The source that `khv stop` raises.
pub const POWER_BUTTON: u32 = SOURCE_POWER_BUTTON;

/// One hart's view of the PLIC.
#[derive(Clone, Copy, Debug)]
pub struct Plic {
    enable: u32,
    claim: u32,
}

impl Plic {
    /// The view of the guest's hart with this number.
    pub const fn of_hart(hart: usize) -> Self {
        assert!(hart < MAX_GUEST_HARTS as usize, "no guest has such a hart");
        Self {
            enable: 0x2000 + 0x80 * hart as u32,
            claim: 0x20_0004 + 0x1000 * hart as u32,
        }
    }

    /// Lets a source raise the hart's external interrupt. Of priorities 1 to 7, the highest goes first.
    pub fn enable(self, source: u32, priority: u32) {
        let (register, bit) = self.enable_bit(source);
        write(4 * source, priority);
        write(register, read(register) | bit);
    }

    /// Undoes [`enable`](Self::enable).
    pub fn disable(self, source: u32) {
        let (register, bit) = self.enable_bit(source);
        write(register, read(register) & !bit);
    }

    /// Takes the most urgent source that is pending. It stays silent until it is completed.
    #[inline]
    pub fn claim(self) -> Option<u32> {
        Some(read(self.claim)).filter(|&source| source != 0)
    }

    /// Says that a claimed source has been served.
    pub fn complete(self, source: u32) {
        write(self.claim, source);
    }

    /// The register that enables a source for this hart, and the source's bit in it.
    fn enable_bit(self, source: u32) -> (u32, u32) {
        assert!(
            (1..=SOURCE_LAST).contains(&source),
            "the PLIC has sources 1 to {SOURCE_LAST}, not {source}"
        );
        (self.enable + source / 32 * 4, 1 << (source % 32))
    }
}

#[inline]
fn read(register: u32) -> u32 {
    io::read(WINDOW_PLIC + register, 4).expect("the PLIC has this register")
}

fn write(register: u32, value: u32) {
    // SAFETY: the PLIC reaches no memory.
    unsafe { io::write(WINDOW_PLIC + register, 4, value) }.expect("the PLIC has this register")
}
