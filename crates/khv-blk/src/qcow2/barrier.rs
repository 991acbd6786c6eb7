//! Flushing an image, so that what is written next cannot reach the storage before what came first.

use std::fs::File;
use std::io;
use std::sync::{Arc, Condvar, Mutex, PoisonError};

use super::wait::lock;
use crate::image::FlushRecord;

/// All threads that wait at the same time share one flush. One that fails is never repeated, as
/// Linux has then dropped the tables that it could not write.
pub(super) struct Barrier {
    record: Arc<FlushRecord>,
    /// The image and any data file. See [`FlushRecord::flush`] for why one thread at a time uses them.
    files: Vec<File>,
    counts: Mutex<Counts>,
    ended: Condvar,
}

/// Flushes are numbered from 1.
#[derive(Default)]
struct Counts {
    begun: u64,
    ended: u64,
}

impl Barrier {
    pub fn new(record: Arc<FlushRecord>, files: Vec<File>) -> Self {
        Self {
            record,
            files,
            counts: Mutex::default(),
            ended: Condvar::new(),
        }
    }

    /// The number of the first flush that covers all that has been written so far.
    pub fn next(&self) -> u64 {
        lock(&self.counts).begun + 1
    }

    /// The number up to which flushes have succeeded.
    pub fn passed(&self) -> io::Result<u64> {
        let ended = lock(&self.counts).ended;
        self.check().map(|()| ended)
    }

    /// Fails if any flush has.
    pub fn check(&self) -> io::Result<()> {
        self.record.judge(Ok(()))
    }

    pub fn flush(&self) -> io::Result<()> {
        let counts = lock(&self.counts);
        let number = counts.begun + 1;
        let is_running = |counts: &mut Counts| counts.ended < counts.begun.min(number);
        let mut counts =
            (self.ended.wait_while(counts, is_running)).unwrap_or_else(PoisonError::into_inner);
        if counts.ended >= number {
            return self.check();
        }
        counts.begun = number;
        drop(counts);
        let result = (self.files.iter()).try_for_each(|file| self.record.flush(file));
        lock(&self.counts).ended = number;
        self.ended.notify_all();
        result
    }
}
