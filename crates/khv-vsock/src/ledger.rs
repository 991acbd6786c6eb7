//! The count of connections. It outlives a reset of the device, as a connection's last bytes may.

use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use crate::Config;

/// What a device holds now, and has done so far.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// Connections now, with those that are being set up or are delivering their last bytes.
    pub connections: usize,
    /// Connections whose host program has closed them, and whose last bytes wait for the guest.
    /// They do not count among `connections`.
    pub departed: usize,
    /// Bytes from the guest that wait here for the host to read.
    pub buffered_bytes: usize,
    /// Connections that were asked for, by either side, and passed on to the other.
    pub attempts: u64,
    /// Connections that were not passed on: no listener, no permission, a bad handshake, the limit.
    pub refusals: u64,
    /// Packets from the guest that were cut short or bore another guest's CID.
    pub bad_packets: u64,
}

impl Stats {
    fn count(&mut self, place: Place) -> &mut usize {
        match place {
            Place::Connection => &mut self.connections,
            Place::Departed => &mut self.departed,
        }
    }
}

/// What a [`Ticket`] counts as. Each has a limit of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    Connection,
    Departed,
}

#[derive(Debug)]
pub struct Ledger {
    most_connections: usize,
    stats: Mutex<Stats>,
    closed: Condvar,
}

impl Ledger {
    pub fn new(most_connections: usize) -> Self {
        Self {
            most_connections,
            stats: Mutex::default(),
            closed: Condvar::new(),
        }
    }

    pub fn stats(&self) -> MutexGuard<'_, Stats> {
        self.stats.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// A place of this kind, unless all are taken.
    pub fn admit(self: &Arc<Self>, place: Place) -> Option<Ticket> {
        let limit = match place {
            Place::Connection => self.most_connections,
            Place::Departed => self.most_connections.max(Config::MAX_CONNECTIONS),
        };
        let mut stats = self.stats();
        let count = stats.count(place);
        (*count < limit).then(|| {
            *count += 1;
            Ticket {
                ledger: self.clone(),
                place,
                buffered: 0,
            }
        })
    }

    /// Waits until no byte is buffered, or none has gone for `patience`. Returns how many are.
    pub fn wait_for_delivery(&self, patience: Duration) -> usize {
        let mut stats = self.stats();
        loop {
            let before = stats.buffered_bytes;
            let waiting = |stats: &mut Stats| stats.buffered_bytes != 0;
            let waited = self.closed.wait_timeout_while(stats, patience, waiting);
            stats = waited.unwrap_or_else(PoisonError::into_inner).0;
            if !(1..before).contains(&stats.buffered_bytes) {
                return stats.buffered_bytes;
            }
        }
    }
}

/// One connection's entry.
#[derive(Debug)]
pub struct Ticket {
    ledger: Arc<Ledger>,
    place: Place,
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

    /// Gives up a connection's place, once nothing is buffered for its host. If too many have
    /// departed it keeps the place: a caller that is refused knows it, and lost bytes go unnoticed.
    pub fn depart(&mut self) {
        if self.place == Place::Connection
            && let Some(ticket) = self.ledger.admit(Place::Departed)
        {
            *self = ticket;
        }
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.set_buffered(0);
        *self.ledger.stats().count(self.place) -= 1;
        self.ledger.closed.notify_all();
    }
}
