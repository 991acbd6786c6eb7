//! How other threads reach a worker.

use std::io;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Release;

use crate::Signal;
use crate::notifier::Writes;

/// Gets a worker's attention, whether it is busy, polling or asleep.
#[derive(Debug)]
pub(crate) struct Mailbox {
    pub rung: AtomicBool,
    pub signal: Signal,
    pub writes: Writes,
}

impl Mailbox {
    pub fn new() -> io::Result<Self> {
        Ok(Self {
            rung: AtomicBool::new(false),
            signal: Signal::new()?,
            writes: Writes::default(),
        })
    }

    pub fn ring(&self) {
        // Pairs with the swap in `Worker::run`. The eventfd orders it for a worker that sleeps.
        self.rung.store(true, Release);
        self.signal.raise();
    }
}
