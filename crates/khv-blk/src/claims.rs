//! Putting changes that touch the same bytes in order, over all of a disk's queues.
//!
//! Changes that run at the same time reach the storage in any order. Worse, with direct I/O a
//! change of part of a block reads the block and writes all of it, which undoes what another has
//! done to the rest meanwhile. So a change claims its blocks, and waits for the earlier claims.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use khv_transport::Waker;

/// Names a claim. Later claims are greater.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Claim(u64);

/// Tells a queue that one of its claims has been granted.
pub(crate) struct Bell {
    rung: AtomicBool,
    waker: Waker,
}

impl Bell {
    pub fn new(waker: Waker) -> Arc<Self> {
        let rung = false.into();
        Arc::new(Self { rung, waker })
    }

    fn ring(&self) {
        if !self.rung.swap(true, Release) {
            self.waker.wake();
        }
    }

    /// Whether it has rung since the last call.
    pub fn take(&self) -> bool {
        self.rung.load(Relaxed) && self.rung.swap(false, Acquire)
    }
}

pub(crate) struct Claims(Mutex<List>);

struct List {
    /// Oldest first.
    entries: VecDeque<Entry>,
    next: u64,
    /// How many entries have blockers.
    waiting: usize,
}

struct Entry {
    claim: Claim,
    bytes: Range<u64>,
    /// How many earlier entries overlap this one.
    blockers: usize,
    /// Here while there are any.
    bell: Option<Arc<Bell>>,
}

impl Entry {
    fn overlaps(&self, bytes: &Range<u64>) -> bool {
        self.bytes.start < bytes.end && bytes.start < self.bytes.end
    }
}

impl List {
    fn position(&self, claim: Claim) -> usize {
        self.entries.partition_point(|entry| entry.claim < claim)
    }
}

impl Claims {
    pub fn new() -> Self {
        Self(Mutex::new(List {
            entries: VecDeque::new(),
            next: 0,
            waiting: 0,
        }))
    }

    fn list(&self) -> MutexGuard<'_, List> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Also returns whether the claim is granted at once. If it is not, `bell` rings when it is.
    pub fn claim(&self, bytes: Range<u64>, bell: &Arc<Bell>) -> (Claim, bool) {
        let list = &mut *self.list();
        let claim = Claim(list.next);
        let earlier = list.entries.iter();
        let blockers = earlier.filter(|entry| entry.overlaps(&bytes)).count();
        list.next += 1;
        list.waiting += usize::from(blockers > 0);
        list.entries.push_back(Entry {
            claim,
            bytes,
            blockers,
            bell: (blockers > 0).then(|| bell.clone()),
        });
        (claim, blockers == 0)
    }

    pub fn is_granted(&self, claim: Claim) -> bool {
        let list = self.list();
        list.entries[list.position(claim)].blockers == 0
    }

    /// Ends a claim, whether or not it was granted.
    pub fn release(&self, claim: Claim) {
        let list = &mut *self.list();
        let position = list.position(claim);
        let released = list.entries.remove(position).expect("a claim ends once");
        list.waiting -= usize::from(released.blockers > 0);
        if list.waiting == 0 {
            return;
        }
        let later = list.entries.range_mut(position..);
        for entry in later.filter(|entry| entry.overlaps(&released.bytes)) {
            entry.blockers -= 1;
            if let Some(bell) = entry.bell.take_if(|_| entry.blockers == 0) {
                list.waiting -= 1;
                bell.ring();
            }
        }
    }
}
