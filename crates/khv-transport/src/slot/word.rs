//! One register of a device, in a slot's pages.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

/// A register. Stores reach memory in program order, which is all that a crash asks for.
#[repr(transparent)]
pub(super) struct Word(AtomicU64);

impl Word {
    pub fn get(&self) -> u64 {
        self.0.load(SeqCst)
    }

    pub fn set(&self, value: u64) {
        self.0.store(value, SeqCst);
    }

    /// Sets the low half if `half` is 0, and the high half if it is 1.
    pub fn set_half(&self, half: u64, value: u32) {
        self.set(self.get() & !(0xffff_ffff << (32 * half)) | u64::from(value) << (32 * half));
    }
}
