//! Answering a guest's accesses by the rules.

use std::ops::Deref;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use khv_abi::pages::SLOT_PCI_CONFIG;
use khv_transport::slot::Registers;

use crate::rules::{self, BARS, COMMAND, Rule};
use crate::{Function, SIZE};

/// What a guest sees of a [`Function`].
#[derive(Debug)]
pub struct Config<F, K> {
    function: F,
    rules: [Rule; SIZE / 4],
    /// How the bits that are kept differ from the function's.
    changes: K,
}

impl<F: Function, K: Deref<Target = [AtomicU64]>> Config<F, K> {
    /// For a function whose memory BARs have these sizes. `changes` are 32 words, which start as
    /// zeros and are all that a successor needs.
    pub fn new(function: F, sizes: [u64; 6], changes: K) -> Self {
        Self {
            rules: rules::of(&function, sizes),
            function,
            changes,
        }
    }

    fn change(&self, register: u8) -> u32 {
        (self.changes[usize::from(register / 8)].load(Relaxed) >> (register % 8 * 8)) as u32
    }

    fn set_change(&self, register: u8, change: u32) {
        let differs = u64::from(self.change(register) ^ change) << (register % 8 * 8);
        self.changes[usize::from(register / 8)].fetch_xor(differs, Relaxed);
    }

    fn forget_changes(&self) {
        self.changes.iter().for_each(|it| it.store(0, Relaxed));
    }
}

/// The register that an access lies in, the number of its first bit there, and all its bits.
fn locate(offset: u16, width: u8) -> Option<(u8, u8, u32)> {
    let offset = u8::try_from(offset.checked_sub(SLOT_PCI_CONFIG as u16)?).ok()?;
    let shift = offset % 4 * 8;
    (matches!(width, 1 | 2 | 4) && offset.is_multiple_of(width))
        .then(|| (offset & !3, shift, u32::MAX >> (32 - 8 * width) << shift))
}

impl<F: Function, K: Deref<Target = [AtomicU64]>> Registers for Config<F, K> {
    fn read(&mut self, offset: u16, width: u8) -> u32 {
        let Some((register, shift, bits)) = locate(offset, width) else {
            return 0;
        };
        let rule = self.rules[usize::from(register / 4)];
        let word = self.function.read(register) ^ self.change(register) & rule.kept;
        ((word & !rule.hidden | rule.claimed) & bits) >> shift
    }

    fn write(&mut self, offset: u16, width: u8, value: u32) {
        let Some((register, shift, bits)) = locate(offset, width) else {
            return;
        };
        let (rule, value) = (self.rules[usize::from(register / 4)], value << shift & bits);
        if value & rule.resets != 0 {
            self.function.reset();
            return self.forget_changes();
        }
        let (real, kept, passed) = (
            self.function.read(register),
            rule.kept & bits,
            rule.passed & bits,
        );
        // A BAR shows its size after all ones. After anything else it is where it has always been.
        let moves = BARS.contains(&register) && value & rule.kept != rule.kept;
        let change = self.change(register) & !kept | (real ^ value) & kept;
        self.set_change(register, if moves { 0 } else { change });

        let word = real & !passed | value & passed;
        match register {
            _ if passed == 0 => {}
            // Without the status above it, whose bits are cleared by writing them.
            COMMAND => self.function.write(COMMAND, 2, word & 0xffff),
            _ => (self.function).write(register + shift / 8, width, (word & bits) >> shift),
        }
    }

    /// The module resets the function before the next start, if it can be reset.
    fn reset(&mut self) {
        for (register, rule) in (0..=u8::MAX).step_by(4).zip(self.rules) {
            if rule.enables != 0 {
                let word = self.function.read(register) & !rule.enables;
                self.function.write(register + 2, 2, word >> 16);
            }
        }
        self.forget_changes();
    }
}
