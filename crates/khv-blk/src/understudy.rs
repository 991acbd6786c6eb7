//! Serving a queue's reads while its own thread is stuck in a write.
//!
//! A write to the page cache takes a few microseconds, far less than handing it to another thread.
//! But now and then the kernel stops the writer, for as long as the storage needs to catch up. So
//! the queue's thread makes the call itself, and lends the queue to an understudy meanwhile. That
//! thread looks every few milliseconds, and steps in if it finds the same call still running.

use std::sync::{Arc, Barrier, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};
use std::{io, mem};

use khv_transport::{Chain, Queue};

use crate::command::Action;
use crate::counters::Counters;
use crate::engine::Task;
use crate::reply::finish;
use crate::request::Request;
use crate::shared::Shared;

/// The time between two looks.
const PATIENCE: Duration = Duration::from_millis(5);
/// The driver's kicks go to the thread that is stuck, so the understudy looks for reads instead:
/// after this long at first, and ever less often while there are none.
const FIRST_PAUSE: Duration = Duration::from_micros(100);
/// After this many looks without a call, it sleeps until the next.
const IDLE_LOOKS: u32 = 20;
/// For this long after a read has had to wait, it is better to hand every write to a helper.
const WARY: Duration = Duration::from_secs(1);

const STACK_SIZE: usize = 256 << 10;

/// Its thread starts with the first call.
#[derive(Default)]
pub(crate) struct Understudy {
    stage: Arc<Mutex<Stage>>,
    thread: Option<JoinHandle<()>>,
    wary_until: Option<Instant>,
    stepped_in: bool,
}

/// The understudy uses `part` only while it holds the lock, so taking the lock takes the queue back.
#[derive(Default)]
struct Stage {
    part: Option<*mut Part<'static>>,
    calls: u64,
    asleep: bool,
    ending: bool,
}

// SAFETY: a queue points only into shared memory, and the lock gives it to one thread at a time.
unsafe impl Send for Stage {}

/// What the understudy works with during one call.
struct Part<'a> {
    disk: &'a Shared,
    counters: &'a Counters,
    queue: &'a mut Queue,
    /// The requests that it has passed over.
    aside: Vec<Chain>,
    stepped_in: bool,
    served: bool,
}

/// Takes the part back, even if the call panics.
struct Lent<'a>(&'a Mutex<Stage>);

impl Drop for Lent<'_> {
    fn drop(&mut self) {
        lock(self.0).part = None;
    }
}

fn lock(stage: &Mutex<Stage>) -> MutexGuard<'_, Stage> {
    stage.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Understudy {
    /// Carries out a task on this thread. Reads that come meanwhile are served if it is slow.
    pub fn cover(
        &mut self,
        disk: &Shared,
        counters: &Counters,
        queue: &mut Queue,
        task: &Task,
    ) -> io::Result<()> {
        // A fuzzer needs the same order of events in each run.
        if self.thread.is_none() && !cfg!(fuzzing) {
            self.thread = self.spawn();
        }
        let mut part = Part {
            disk,
            counters,
            queue,
            aside: Vec::new(),
            stepped_in: false,
            served: false,
        };
        let mut stage = lock(&self.stage);
        stage.part = Some((&raw mut part).cast());
        stage.calls += 1;
        let asleep = mem::take(&mut stage.asleep);
        drop(stage);
        let lent = Lent(&self.stage);
        if let Some(thread) = self.thread.as_ref().filter(|_| asleep) {
            thread.thread().unpark();
        }
        let result = disk.engines.storage.execute(task);
        drop(lent);

        self.stepped_in |= part.stepped_in;
        if part.served {
            self.wary_until = Some(Instant::now() + WARY);
        }
        for chain in part.aside.into_iter().rev() {
            part.queue.unpop(chain);
        }
        result
    }

    /// Whether a call has been slow since this was last asked.
    #[inline]
    pub fn take_stepped_in(&mut self) -> bool {
        mem::take(&mut self.stepped_in)
    }

    /// Whether a slow call has lately made a read wait.
    pub fn is_wary(&mut self) -> bool {
        self.wary_until.take_if(|until| *until <= Instant::now());
        self.wary_until.is_some()
    }

    /// Returns once the thread runs. At the limit of threads, calls go uncovered.
    #[cold]
    fn spawn(&self) -> Option<JoinHandle<()>> {
        let started = Arc::new(Barrier::new(2));
        let (stage, theirs) = (self.stage.clone(), started.clone());
        let builder = thread::Builder::new().name("understudy".into());
        let thread = builder.stack_size(STACK_SIZE).spawn(move || {
            theirs.wait();
            watch(&stage);
        });
        thread.ok().inspect(|_| _ = started.wait())
    }
}

impl Drop for Understudy {
    fn drop(&mut self) {
        if let Some(thread) = self.thread.take() {
            lock(&self.stage).ending = true;
            thread.thread().unpark();
            let _ = thread.join();
        }
    }
}

fn watch(stage: &Mutex<Stage>) {
    let (mut seen, mut idle_looks, mut pause) = (0, 0, PATIENCE);
    loop {
        let mut stage = lock(stage);
        if stage.ending {
            return;
        } else if stage.calls != seen {
            (seen, idle_looks, pause) = (stage.calls, 0, PATIENCE);
        } else if let Some(part) = stage.part {
            // SAFETY: `cover` keeps the part alive, and leaves it alone, until it has had the lock.
            pause = match unsafe { (*part).serve_reads() } {
                true => FIRST_PAUSE,
                false => PATIENCE.min(pause * 2),
            };
        } else if idle_looks < IDLE_LOOKS {
            (idle_looks, pause) = (idle_looks + 1, PATIENCE);
        } else {
            stage.asleep = true;
            drop(stage);
            thread::park();
            continue;
        }
        drop(stage);
        thread::park_timeout(pause);
    }
}

impl Part<'_> {
    /// Returns whether there were any.
    fn serve_reads(&mut self) -> bool {
        self.stepped_in = true;
        self.queue.refresh();
        let (rules, limits, mut served) = (self.disk.rules(), &self.disk.limits, false);
        while limits.requests.ready().is_ok() && limits.bytes.ready().is_ok() {
            let Some(mut chain) = self.queue.pop() else {
                break;
            };
            let room = chain.writer().len().checked_sub(1);
            let command = match room.map(|room| rules.parse(chain.reader(), room)) {
                Some(Ok(Request::Io(command))) if command.action == Action::Read => command,
                _ => {
                    self.aside.push(chain);
                    continue;
                }
            };
            // SAFETY: the chain keeps the array and its memory, and the task ends before it does.
            let task =
                unsafe { Task::new(command, chain.writable_iovecs(0..command.len as usize)) };
            let result = self.disk.engines.storage.execute(&task);
            finish(self.queue, self.counters, chain, &command, result);
            limits.requests.charge(1);
            limits.bytes.charge(command.len);
            served = true;
        }
        self.queue.publish();
        self.served |= served;
        served
    }
}
