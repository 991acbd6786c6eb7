//! Work that a queue's thread tries without waiting, and that a helper otherwise does.

use std::io::{self, ErrorKind};
use std::ops::Range;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};

/// Whether a call may wait for the storage or for another thread. If not, it fails instead.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Wait {
    Yes,
    No,
}

impl Wait {
    /// To be called before something that waits.
    pub fn allow(self) -> io::Result<()> {
        match self {
            Self::Yes => Ok(()),
            Self::No => Err(ErrorKind::WouldBlock.into()),
        }
    }

    pub fn lock<T>(self, mutex: &Mutex<T>) -> io::Result<MutexGuard<'_, T>> {
        (mutex.try_lock()).or_else(|busy| {
            drop(busy);
            self.allow().map(|()| lock(mutex))
        })
    }
}

pub(super) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A lock on ranges. Those that overlap get it in the order in which they asked.
#[derive(Default)]
pub(super) struct Ranges {
    list: Mutex<List>,
    released: Condvar,
}

#[derive(Default)]
struct List {
    /// By ticket, oldest first.
    entries: Vec<(u64, Range<u64>)>,
    tickets: u64,
    waiting: usize,
}

pub(super) struct Held<'a>(&'a Ranges, u64);

impl Ranges {
    pub const ALL: Range<u64> = 0..u64::MAX;

    pub fn lock(&self, range: Range<u64>, wait: Wait) -> io::Result<Held<'_>> {
        let mut list = lock(&self.list);
        let ticket = list.tickets;
        let is_blocked = |list: &mut List| {
            let mut earlier = list.entries.iter().take_while(|entry| entry.0 < ticket);
            earlier.any(|(_, other)| other.start < range.end && range.start < other.end)
        };
        if is_blocked(&mut list) {
            wait.allow()?;
        }
        list.tickets += 1;
        list.entries.push((ticket, range.clone()));
        list.waiting += 1;
        list = (self.released.wait_while(list, is_blocked)).unwrap_or_else(PoisonError::into_inner);
        list.waiting -= 1;
        Ok(Held(self, ticket))
    }
}

impl Drop for Held<'_> {
    fn drop(&mut self) {
        let mut list = lock(&self.0.list);
        list.entries.retain(|entry| entry.0 != self.1);
        if list.waiting > 0 {
            self.0.released.notify_all();
        }
    }
}
