//! One queue's part in backups: it marks each change, and detains one that comes too early.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time;

use khv_client::backup::PATIENCE;
use khv_transport::{Activation, Chain, Queue, Wake, Waker};
use khv_units::Time;

use super::door::{Door, Watch};
use crate::command::{Action, Command};
use crate::engine::Task;
use crate::{Error, ErrorKind};

/// Further requests wait in the ring.
const MOST_DETAINED: usize = 256;

pub(crate) struct Gate {
    door: Arc<Door>,
    queue: usize,
    waker: Arc<Waker>,
    /// The door's version when the queue last looked, if it is inside.
    seen: Option<u64>,
    watch: Watch,
    /// In the queue's order.
    detained: VecDeque<(Chain, Task)>,
    /// How many at the start of `detained` this batch has found unable to go.
    passed_over: usize,
    /// Whether this batch has looked at all of `detained`.
    looked: bool,
    /// The bytes of the changes that this batch has detained.
    to_save: Vec<Range<u64>>,
    /// The backup's progress when it was last seen to move, and when it must have moved again.
    deadline: Option<(u64, time::Instant)>,
}

fn overlap(a: &Command, b: &Command) -> bool {
    a.offset < b.end() && b.offset < a.end()
}

impl Gate {
    pub(super) fn new(door: Arc<Door>, activation: &Activation) -> Self {
        let waker = Arc::new(activation.waker.clone());
        door.register(activation.worker, waker.clone());
        Self {
            door,
            queue: activation.worker,
            waker,
            seen: None,
            watch: Watch::default(),
            detained: VecDeque::new(),
            passed_over: 0,
            looked: false,
            to_save: Vec::new(),
            deadline: None,
        }
    }

    /// Begins a batch. If this is false, the queue must drain and [`Self::leave`], and is woken later.
    #[inline]
    pub fn is_open(&mut self) -> bool {
        (self.passed_over, self.looked) = (0, false);
        self.seen == Some(self.door.version()) || self.enter()
    }

    #[cold]
    fn enter(&mut self) -> bool {
        let Some((version, watch)) = self.door.enter(self.seen.is_some()) else {
            return false;
        };
        (self.seen, self.watch) = (Some(version), watch);
        true
    }

    #[inline]
    pub fn has_room(&self) -> bool {
        self.detained.len() < MOST_DETAINED
    }

    /// Whether a command may start. If not, [`Self::detain`] it.
    #[inline]
    pub fn admits(&self, command: &Command) -> bool {
        if self.watch.changes.is_none() && self.detained.is_empty()
            || matches!(command.action, Action::Read | Action::Flush)
        {
            return true;
        }
        if let Some(changes) = &self.watch.changes {
            changes.add(command.offset..command.end());
        }
        self.may_go(command, self.detained.len())
    }

    /// Changes to the same bytes keep their order, so it must not overlap the first `earlier`.
    #[inline]
    fn may_go(&self, command: &Command, earlier: usize) -> bool {
        let bytes = command.offset..command.end();
        let instant = self.watch.instant.as_ref();
        instant.is_none_or(|instant| instant.first_unsaved(bytes).is_none())
            && !(self.detained.range(..earlier)).any(|(_, task)| overlap(&task.command, command))
    }

    pub fn detain(&mut self, chain: Chain, task: Task) {
        self.to_save.push(task.command.offset..task.command.end());
        self.detained.push_back((chain, task));
    }

    /// The next detained change that may start now.
    #[inline]
    pub fn release(&mut self) -> Option<(Chain, Task)> {
        while let Some((_, task)) = self.detained.get(self.passed_over) {
            if self.may_go(&task.command, self.passed_over) {
                return self.detained.remove(self.passed_over);
            }
            self.passed_over += 1;
        }
        self.looked = true;
        None
    }

    /// Ends a batch. `has_room` says whether another request could start.
    #[inline]
    pub fn rest(&mut self, queue: &mut Queue, wake: &mut Wake, has_room: bool) {
        if self.detained.is_empty() {
            self.deadline = None;
        } else {
            self.await_saving(queue, wake, has_room);
        }
    }

    fn await_saving(&mut self, queue: &mut Queue, wake: &mut Wake, has_room: bool) {
        let Some(instant) = &self.watch.instant else {
            self.to_save.clear();
            if has_room {
                wake.again();
            }
            return;
        };
        if !self.to_save.is_empty() {
            // The saver may take this very CPU, and the driver need not wait for that.
            queue.publish();
            instant.ask(self.to_save.drain(..).map(|it| (it, self.waker.clone())));
            std::thread::yield_now();
        }
        let (progress, now) = (instant.progress.load(Relaxed), time::Instant::now());
        self.deadline.take_if(|(seen, _)| *seen != progress);
        let (_, deadline) = *self.deadline.get_or_insert((progress, now + PATIENCE));
        if now >= deadline {
            let problem = format!("a write of the guest has waited {} for it", Time(PATIENCE));
            let error = Error::new(ErrorKind::TimedOut, problem);
            instant.end(error.remedy("check the storage, or give --scratch a faster folder"));
        }
        match instant.check() {
            Ok(()) if self.looked || !has_room => wake.at(deadline),
            _ if has_room => wake.again(),
            _ => {}
        }
    }

    /// Returns the detained changes to the queue. Call it before earlier requests are put back.
    pub fn put_back(&mut self, queue: &mut Queue) {
        while let Some((chain, _)) = self.detained.pop_back() {
            queue.unpop(chain);
        }
        self.deadline = None;
    }

    /// Says that the queue has no request under way.
    pub fn leave(&mut self) {
        if self.seen.take().is_some() {
            self.watch = Watch::default();
            self.door.leave();
        }
    }
}

impl Drop for Gate {
    fn drop(&mut self) {
        self.leave();
        self.door.unregister(self.queue);
    }
}
