//! What the queues share with a running backup: which bytes may be overwritten, and which wait.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, OnceLock, PoisonError};

use khv_transport::Waker;

use super::bits::Bits;
use crate::Error;

/// The least that is copied before a write. Guests' file systems write no smaller blocks.
const BLOCK: u64 = 4096;
/// Disks of over 1 TiB get larger blocks, so that a set of them takes 32 MiB at most.
const MOST_BLOCKS: u64 = 1 << 28;

/// Bytes to save, and the queue that waits for that.
pub(super) type Job = (Range<u64>, Arc<Waker>);

/// No change to a block that the backup needs may start until the block is in `saved`, or the
/// backup has ended. So whoever reads such a block from the disk, and finds afterwards that neither
/// has happened, has the bytes of the instant. That is why no reader holds a lock that a guest
/// could wait for.
pub(super) struct Instant {
    pub saved: Bits,
    /// If the backup needs only these bytes.
    only: Option<Arc<Bits>>,
    /// It needs nothing before this byte any more.
    floor: AtomicU64,
    /// Counts up as bytes are saved.
    pub progress: AtomicU64,
    ended: OnceLock<Error>,
    jobs: Mutex<VecDeque<Job>>,
    more_jobs: Condvar,
}

impl Instant {
    pub fn new(size: u64, only: Option<Arc<Bits>>) -> Self {
        Self {
            saved: Self::blocks(size),
            only,
            floor: 0.into(),
            progress: 0.into(),
            ended: OnceLock::new(),
            jobs: Mutex::default(),
            more_jobs: Condvar::new(),
        }
    }

    /// An empty set with the unit of `saved`.
    pub fn blocks(size: u64) -> Bits {
        Bits::new(size, BLOCK, MOST_BLOCKS)
    }

    /// The first run of blocks that must be saved before `bytes` may change.
    #[inline]
    pub fn first_unsaved(&self, bytes: Range<u64>) -> Option<Range<u64>> {
        let blocks = (self.saved).widen(bytes.start.max(self.floor.load(SeqCst))..bytes.end);
        let first = |blocks| self.saved.runs(blocks, false).next();
        match &self.only {
            _ if self.ended.get().is_some() => None,
            Some(only) => only.runs(blocks, true).find_map(first),
            None => first(blocks),
        }
    }

    /// Whether the backup still needs all of `bytes`. It can have no others.
    pub fn needs(&self, bytes: Range<u64>) -> bool {
        let has_all = |only: &Arc<Bits>| only.find(bytes.clone(), false) == bytes.end;
        bytes.start >= self.floor.load(Relaxed) && self.only.iter().all(has_all)
    }

    pub fn forgo_all_before(&self, offset: u64) {
        self.floor.store(offset, SeqCst);
    }

    /// Lets every change pass from now on. The first cause is the one that is kept.
    pub fn end(&self, cause: Error) {
        let _ = self.ended.set(cause);
        let waiting = std::mem::take(&mut *self.jobs());
        self.more_jobs.notify_all();
        waiting.iter().for_each(|(_, queue)| queue.wake());
    }

    /// Fails once the backup has ended. What was read before a success is good.
    pub fn check(&self) -> Result<(), Error> {
        // Keeps the caller's reads of a mapped image before the look at `ended`.
        std::sync::atomic::fence(SeqCst);
        self.ended.get().cloned().map_or(Ok(()), Err)
    }

    fn jobs(&self) -> MutexGuard<'_, VecDeque<Job>> {
        self.jobs.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn ask(&self, jobs: impl Iterator<Item = Job>) {
        self.jobs().extend(jobs);
        self.more_jobs.notify_one();
    }

    /// Waits for jobs, moves up to `most` into `taken`, and tells whether any are left. It gives
    /// `None` once the backup has ended.
    pub fn take(&self, most: usize, taken: &mut Vec<Job>) -> Option<bool> {
        let idle = |jobs: &mut VecDeque<Job>| jobs.is_empty() && self.ended.get().is_none();
        let jobs = self.more_jobs.wait_while(self.jobs(), idle);
        let mut jobs = jobs.unwrap_or_else(PoisonError::into_inner);
        let count = most.min(jobs.len());
        taken.extend(jobs.drain(..count));
        (count > 0).then_some(!jobs.is_empty())
    }

    /// Wakes one more of those who wait in [`Self::take`].
    pub fn pass_on(&self) {
        self.more_jobs.notify_one();
    }
}
