//! A thread that does an image's chores. It starts when there are some, and ends with the last.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use super::wait::lock;

const PERIOD: Duration = Duration::from_secs(2);
const STACK_SIZE: usize = 256 << 10;

pub(super) trait Chores: Send + Sync + 'static {
    fn when_called(&self);
    fn now_and_then(&self);
    fn are_left(&self) -> bool;
}

#[derive(Default)]
pub(super) struct Keeper(Arc<State>);

#[derive(Default)]
struct State {
    thread: Mutex<Option<JoinHandle<()>>>,
    dismissed: AtomicBool,
}

impl Keeper {
    /// To be called whenever [`Chores::are_left`] has become true. At the limit of threads, the
    /// chores stay undone.
    pub fn employ(&self, chores: Arc<impl Chores>) {
        let mut thread = lock(&self.0.thread);
        // A fuzzer needs the same order of events in each run.
        if thread.is_none() && !cfg!(fuzzing) {
            let (state, builder) = (self.0.clone(), thread::Builder::new().name("keeper".into()));
            let work = move || state.work(chores);
            *thread = builder.stack_size(STACK_SIZE).spawn(work).ok();
        }
    }

    pub fn call(&self) {
        if let Some(thread) = &*lock(&self.0.thread) {
            thread.thread().unpark();
        }
    }

    /// Ends the thread for good, and waits for that.
    pub fn dismiss(&self) {
        self.0.dismissed.store(true, SeqCst);
        let thread = lock(&self.0.thread).take();
        if let Some(thread) = thread {
            thread.thread().unpark();
            let _ = thread.join();
        }
    }
}

impl State {
    fn work(&self, chores: Arc<impl Chores>) {
        let mut due = Instant::now() + PERIOD;
        loop {
            thread::park_timeout(due.saturating_duration_since(Instant::now()));
            let mut thread = lock(&self.thread);
            if self.dismissed.load(SeqCst) || !chores.are_left() {
                // Nobody will join us, so the image is let go while `dismiss` still waits.
                drop(chores);
                *thread = None;
                return;
            }
            drop(thread);
            chores.when_called();
            if Instant::now() >= due {
                chores.now_and_then();
                due = Instant::now() + PERIOD;
            }
        }
    }
}
