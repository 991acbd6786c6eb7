//! Stopping all of a disk's queues for a moment, and telling them what to watch for.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use khv_transport::Waker;

use super::bits::Bits;
use super::instant::Instant;

/// What a queue must do about a change. For a disk that has never been backed up, it is nothing.
#[derive(Clone, Default)]
pub(super) struct Watch {
    /// Where to mark it.
    pub changes: Option<Arc<Bits>>,
    /// The backup that may need what it overwrites.
    pub instant: Option<Arc<Instant>>,
}

/// A queue may have requests under way only while it is inside.
#[derive(Default)]
pub(super) struct Door {
    /// Counts the changes of `state`, so that a queue looks at nothing else in each batch.
    version: AtomicU64,
    state: Mutex<State>,
    emptied: Condvar,
}

#[derive(Default)]
struct State {
    shut: bool,
    inside: usize,
    watch: Watch,
    queues: BTreeMap<usize, Arc<Waker>>,
}

impl Door {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// It may be out of date, but then the queue is about to be woken.
    #[inline]
    pub fn version(&self) -> u64 {
        self.version.load(Relaxed)
    }

    pub fn register(&self, queue: usize, waker: Arc<Waker>) {
        self.state().queues.insert(queue, waker);
    }

    pub fn unregister(&self, queue: usize) {
        self.state().queues.remove(&queue);
    }

    /// Lets a queue in, or stay in. `None` tells it to finish its requests and [`Self::leave`].
    pub fn enter(&self, is_inside: bool) -> Option<(u64, Watch)> {
        let mut state = self.state();
        (!state.shut).then(|| {
            state.inside += usize::from(!is_inside);
            (self.version(), state.watch.clone())
        })
    }

    pub fn leave(&self) {
        self.state().inside -= 1;
        self.emptied.notify_all();
    }

    /// Shuts the door until [`Self::open`], and tells whether all had left within `patience`.
    pub fn shut(&self, patience: Duration) -> bool {
        self.announce(|state| state.shut = true);
        let waited = (self.emptied).wait_timeout_while(self.state(), patience, |it| it.inside > 0);
        waited.unwrap_or_else(PoisonError::into_inner).0.inside == 0
    }

    pub fn open(&self) {
        self.announce(|state| state.shut = false);
    }

    /// Queues that are inside go on with the old watch for a moment. So one that asks for more may
    /// be set only while none is.
    pub fn set_watch(&self, watch: Watch) {
        self.announce(|state| state.watch = watch);
    }

    fn announce(&self, change: impl FnOnce(&mut State)) {
        let mut state = self.state();
        change(&mut state);
        self.version.fetch_add(1, Release);
        state.queues.values().for_each(|queue| queue.wake());
    }
}
