//! What a disk has done.

use khv_transport::Counter;

use crate::command::{Action, Command};

/// What a disk has done since it was opened.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counts {
    /// Reads that succeeded.
    pub reads: u64,
    /// Their bytes.
    pub bytes_read: u64,
    /// Writes that succeeded.
    pub writes: u64,
    /// Their bytes.
    pub bytes_written: u64,
    /// Flushes that succeeded.
    pub flushes: u64,
    /// Discards that succeeded.
    pub discards: u64,
    /// Requests to write zeros that succeeded.
    pub write_zeroes: u64,
    /// Requests that were refused, or that the storage failed.
    pub errors: u64,
    /// Times that a queue waited for a limit.
    pub throttled: u64,
    /// Requests that wait at this moment for room on the storage.
    pub held: u64,
}

/// One queue's counters, on cache lines of their own.
#[derive(Debug, Default)]
#[repr(align(128))]
pub(crate) struct Counters {
    reads: Counter,
    bytes_read: Counter,
    writes: Counter,
    bytes_written: Counter,
    flushes: Counter,
    discards: Counter,
    write_zeroes: Counter,
    pub errors: Counter,
    pub throttled: Counter,
}

impl Counters {
    pub fn succeeded(&self, command: &Command) {
        let (requests, bytes) = match command.action {
            Action::Read => (&self.reads, Some(&self.bytes_read)),
            Action::Write => (&self.writes, Some(&self.bytes_written)),
            Action::Flush => (&self.flushes, None),
            Action::Discard => (&self.discards, None),
            Action::Zero { .. } => (&self.write_zeroes, None),
        };
        requests.add(1);
        if let Some(bytes) = bytes {
            bytes.add(command.len);
        }
    }

    pub fn total<'a>(queues: impl Iterator<Item = &'a Self> + Clone) -> Counts {
        let sum = |counter: fn(&Self) -> &Counter| {
            queues
                .clone()
                .map(|queue| counter(queue).get())
                .fold(0, u64::wrapping_add)
        };
        Counts {
            reads: sum(|queue| &queue.reads),
            bytes_read: sum(|queue| &queue.bytes_read),
            writes: sum(|queue| &queue.writes),
            bytes_written: sum(|queue| &queue.bytes_written),
            flushes: sum(|queue| &queue.flushes),
            discards: sum(|queue| &queue.discards),
            write_zeroes: sum(|queue| &queue.write_zeroes),
            errors: sum(|queue| &queue.errors),
            throttled: sum(|queue| &queue.throttled),
            held: 0,
        }
    }
}
