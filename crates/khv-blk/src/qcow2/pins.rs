//! Knowing when no request can still be using a cluster that has been unmapped.
//!
//! A request looks its cluster up without a lock, and a discard may unmap it while the transfer is
//! under way. If the cluster were reused then, the request would reach other data, or a table. So
//! a request pins the current epoch, and a cluster is freed only two epochs after it was unmapped.
//! The epoch moves on only when no pin of the one before is left.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU64, AtomicUsize, fence};

/// Threads count apart, so that queues do not fight over a cache line.
const SHARDS: usize = 16;

/// The pins of even and of odd epochs.
#[derive(Default)]
#[repr(align(64))]
struct Shard([AtomicUsize; 2]);

#[derive(Default)]
pub(super) struct Pins {
    epoch: AtomicU64,
    shards: [Shard; SHARDS],
}

/// A pin that borrows nothing, and so has to be given back.
#[must_use]
pub(crate) struct Pin(u8, u8);

pub(super) struct Pinned<'a>(&'a Pins, Pin);

impl Pins {
    #[inline]
    pub fn pin(&self) -> Pinned<'_> {
        static THREADS: AtomicUsize = AtomicUsize::new(0);
        thread_local!(static SHARD: u8 = (THREADS.fetch_add(1, Relaxed) % SHARDS) as u8);
        let shard = SHARD.with(|shard| *shard);
        loop {
            let epoch = self.epoch.load(SeqCst);
            let pinned = Pinned(self, Pin(shard, (epoch % 2) as u8));
            self.count(&pinned.1).fetch_add(1, SeqCst);
            if self.epoch.load(SeqCst) == epoch {
                return pinned;
            }
        }
    }

    #[inline]
    fn count(&self, pin: &Pin) -> &AtomicUsize {
        &self.shards[usize::from(pin.0)].0[usize::from(pin.1)]
    }

    #[inline]
    pub fn unpin(&self, pin: Pin) {
        drop(Pinned(self, pin));
    }

    /// The epoch from which on nobody uses what has been unmapped so far.
    pub fn safe_from(&self) -> u64 {
        fence(SeqCst);
        self.epoch.load(SeqCst) + 2
    }

    /// Moves the epoch on as far as is of use, and returns it.
    pub fn advance(&self) -> u64 {
        for _ in 0..2 {
            let epoch = self.epoch.load(SeqCst);
            let is_clear = |shard: &Shard| shard.0[(epoch as usize + 1) % 2].load(SeqCst) == 0;
            if self.shards.iter().all(is_clear) {
                let _ = (self.epoch).compare_exchange(epoch, epoch + 1, SeqCst, SeqCst);
            }
        }
        self.epoch.load(SeqCst)
    }
}

impl Pinned<'_> {
    #[inline]
    pub fn keep(self) -> Pin {
        let pin = Pin(self.1.0, self.1.1);
        std::mem::forget(self);
        pin
    }
}

impl Drop for Pinned<'_> {
    #[inline]
    fn drop(&mut self) {
        self.0.count(&self.1).fetch_sub(1, SeqCst);
    }
}
