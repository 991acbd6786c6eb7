//! Threads that make blocking calls for a queue. They start when needed, and end when idle.

use std::collections::VecDeque;
use std::io;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use khv_transport::Waker;

use super::{Storage, Tag, Task};

/// How long a thread waits for another task before it ends.
const LINGER: Duration = Duration::from_secs(1);

const STACK_SIZE: usize = 256 << 10;

pub(super) struct Helpers {
    shared: Arc<Shared>,
    threads: Vec<JoinHandle<()>>,
    most: usize,
    /// The tasks whose outcome has not been taken.
    outstanding: usize,
}

struct Shared {
    storage: Arc<Storage>,
    waker: Waker,
    state: Mutex<State>,
    more_tasks: Condvar,
    more_outcomes: Condvar,
}

#[derive(Default)]
struct State {
    tasks: VecDeque<(Tag, Task)>,
    outcomes: VecDeque<(Tag, io::Result<()>)>,
    threads: usize,
    idle: usize,
    ending: bool,
}

impl Helpers {
    /// Up to `most` threads. Tasks start in the order in which they are given.
    pub fn new(storage: Arc<Storage>, waker: Waker, most: usize) -> Self {
        Self {
            shared: Arc::new(Shared {
                storage,
                waker,
                state: Mutex::default(),
                more_tasks: Condvar::new(),
                more_outcomes: Condvar::new(),
            }),
            threads: Vec::new(),
            most,
            outstanding: 0,
        }
    }

    #[inline]
    pub fn is_busy(&self) -> bool {
        self.outstanding > 0
    }

    /// The queue's handler is woken when the task has an outcome.
    pub fn give(&mut self, tag: Tag, task: Task) {
        self.outstanding += 1;
        let mut state = self.shared.state();
        if state.tasks.len() >= state.idle && state.threads < self.most {
            self.threads.retain(|thread| !thread.is_finished());
            let shared = self.shared.clone();
            let builder = thread::Builder::new().name("helper".into());
            match builder.stack_size(STACK_SIZE).spawn(move || shared.work()) {
                Ok(thread) => {
                    self.threads.push(thread);
                    state.threads += 1;
                }
                // At the limit of threads, slow service is better than none.
                Err(_) if state.threads == 0 => {
                    drop(state);
                    return drop(self.shared.execute(tag, &task));
                }
                Err(_) => {}
            }
        }
        state.tasks.push_back((tag, task));
        if state.idle >= state.tasks.len() {
            drop(state);
            self.shared.more_tasks.notify_one();
        }
    }

    #[inline]
    pub fn take(&mut self) -> Option<(Tag, io::Result<()>)> {
        if !self.is_busy() {
            return None;
        }
        let outcome = self.shared.state().outcomes.pop_front()?;
        self.outstanding -= 1;
        Some(outcome)
    }

    /// Sleeps until there is an outcome to take, if one is to come.
    pub fn wait(&self) {
        let none_yet = |state: &mut State| self.is_busy() && state.outcomes.is_empty();
        drop((self.shared.more_outcomes).wait_while(self.shared.state(), none_yet));
    }
}

impl Drop for Helpers {
    fn drop(&mut self) {
        self.shared.state().ending = true;
        self.shared.more_tasks.notify_all();
        for thread in self.threads.drain(..) {
            let _ = thread.join();
        }
    }
}

impl Shared {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn work(&self) {
        let mut state = self.state();
        loop {
            state.idle += 1;
            let no_work = |state: &mut State| state.tasks.is_empty() && !state.ending;
            (state, _) = (self.more_tasks.wait_timeout_while(state, LINGER, no_work))
                .unwrap_or_else(PoisonError::into_inner);
            state.idle -= 1;
            let Some((tag, task)) = state.tasks.pop_front() else {
                state.threads -= 1;
                return;
            };
            drop(state);
            state = self.execute(tag, &task);
        }
    }

    fn execute(&self, tag: Tag, task: &Task) -> MutexGuard<'_, State> {
        let result = self.storage.execute(task);
        let mut state = self.state();
        state.outcomes.push_back((tag, result));
        if state.outcomes.len() == 1 {
            drop(state);
            self.more_outcomes.notify_one();
            self.waker.wake();
            state = self.state();
        }
        state
    }
}
