//! Data that harts and interrupt handlers share.

use spin::mutex::SpinMutex;

use crate::cpu;

/// A spin lock that holds the calling hart's interrupts back, so that a handler can take it too.
#[derive(Debug, Default)]
pub struct Lock<T>(SpinMutex<T>);

impl<T> Lock<T> {
    /// For a `static`.
    pub const fn new(value: T) -> Self {
        Self(SpinMutex::new(value))
    }

    /// Runs `work` on the value, once no other hart does. If `work` takes this lock again, it hangs.
    pub fn with<R>(&self, work: impl FnOnce(&mut T) -> R) -> R {
        cpu::without_interrupts(|| work(&mut self.0.lock()))
    }
}
