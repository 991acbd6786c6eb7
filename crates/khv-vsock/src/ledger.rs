//! The count of connections. It outlives a reset of the device, as a connection's last bytes may.

use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

/// What a device holds now, and has done so far.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// Connections now, with those that are being set up or are delivering their last bytes.
    pub connections: usize,
    /// Bytes from the guest that wait here for the host to read.
    pub buffered_bytes: usize,
    /// Connections that were asked for, by either side, and passed on to the other.
    pub attempts: u64,
    /// Connections that were not passed on: no listener, no permission, a bad handshake, the limit.
    pub refusals: u64,
    /// Packets from the guest that were cut short or bore another guest's CID.
    pub bad_packets: u64,
}

#[derive(Debug, Default)]
pub struct Ledger {
    stats: Mutex<Stats>,
    closed: Condvar,
}

impl Ledger {
    pub fn stats(&self) -> MutexGuard<'_, Stats> {
        self.stats.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// A place for one connection, unless `limit` are taken.
    pub fn admit(self: &Arc<Self>, limit: usize) -> Option<Ticket> {
        let mut stats = self.stats();
        (stats.connections < limit).then(|| {
            stats.connections += 1;
            Ticket {
                ledger: self.clone(),
                buffered: 0,
            }
        })
    }

    /// Waits until no byte is buffered, or for `patience`. Returns how many are.
    pub fn wait_for_delivery(&self, patience: Duration) -> usize {
        let waiting = |stats: &mut Stats| stats.buffered_bytes != 0;
        let waited = self
            .closed
            .wait_timeout_while(self.stats(), patience, waiting);
        waited
            .unwrap_or_else(PoisonError::into_inner)
            .0
            .buffered_bytes
    }
}

/// One connection's entry.
#[derive(Debug)]
pub struct Ticket {
    ledger: Arc<Ledger>,
    buffered: usize,
}

impl Ticket {
    pub fn set_buffered(&mut self, bytes: usize) {
        if bytes != self.buffered {
            let mut stats = self.ledger.stats();
            stats.buffered_bytes = stats.buffered_bytes - self.buffered + bytes;
            self.buffered = bytes;
        }
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.set_buffered(0);
        self.ledger.stats().connections -= 1;
        self.ledger.closed.notify_all();
    }
}
