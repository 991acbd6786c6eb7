//! The clusters that wait to be used, and how many of them there should be.

use std::collections::VecDeque;
use std::ops::Range;

/// How often writes wait for just the clusters that they need, before any are taken in advance.
/// So a guest that allocates now and then leaves nothing to reclaim if its daemon is killed.
const PATIENCE: u32 = 16;
/// Each batch is this many times the last. A flush also writes out all of the guest's data so far.
const GROWTH: u64 = 256;

/// Each is counted and reads as zeros, on the storage itself. So a table may point to it at once.
#[derive(Default)]
pub(super) struct Reserve {
    runs: VecDeque<Range<u64>>,
    len: u64,
    /// How many clusters were last added in advance.
    batch: u64,
    /// How many writes have found too few.
    waits: u32,
}

impl Reserve {
    pub fn len(&self) -> u64 {
        self.len
    }

    pub fn is_low(&self) -> bool {
        self.len < self.batch / 4
    }

    /// The numbers of `count` clusters, if there are that many.
    pub fn take(&mut self, count: u64) -> Option<Vec<u64>> {
        self.len = self.len.checked_sub(count)?;
        let next = |_| {
            let cluster = self.runs[0].next();
            self.runs.pop_front_if(|run| run.is_empty());
            cluster
        };
        (0..count).map(next).collect()
    }

    pub fn add(&mut self, run: Range<u64>) {
        self.len += run.end - run.start;
        self.runs.push_back(run);
    }

    pub fn note_wait(&mut self) {
        self.waits = self.waits.saturating_add(1);
    }

    /// How many clusters to add in advance now.
    pub fn next_batch(&mut self, most: u64) -> u64 {
        if self.waits > PATIENCE {
            self.batch = (self.batch.max(1) * GROWTH).min(most);
        }
        self.batch
    }

    /// The storage has no room to spare.
    pub fn hold_back(&mut self) {
        (self.batch, self.waits) = (0, 0);
    }

    pub fn drain(&mut self) -> VecDeque<Range<u64>> {
        std::mem::take(self).runs
    }
}
