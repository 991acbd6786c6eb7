//! How workers run, and what a queue is started with.

use std::sync::Arc;
use std::{fmt, io};

use crate::{EventFd, Layout, Poll, Stats};

/// Runs first on each new worker thread, given the worker's number.
pub type WorkerHook = Arc<dyn Fn(usize) -> io::Result<()> + Send + Sync>;

/// How a device's workers run. Start from [`Options::default`], as more fields may come.
#[derive(Clone, Default)]
pub struct Options {
    /// How they wait for work.
    pub poll: Poll,
    /// Where they count. Keep a clone to read it.
    pub stats: Stats,
    /// The place to pin a worker to a CPU, or raise its priority. An error refuses its queue.
    pub on_worker_start: Option<WorkerHook>,
}

impl fmt::Debug for Options {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut options = f.debug_struct("Options");
        options.field("poll", &self.poll).finish_non_exhaustive()
    }
}

/// A queue as the driver has set it up.
#[derive(Debug)]
pub struct QueueConfig {
    /// Where the ring is.
    pub layout: Layout,
    /// Written when the driver notifies the queue, as KVM's ioeventfd is. It is never read.
    pub kick: EventFd,
    /// Written to interrupt the driver, as KVM's irqfd is.
    pub call: Option<EventFd>,
    /// Written when the queue fails.
    pub error: Option<EventFd>,
}

impl QueueConfig {
    /// A queue that sends no interrupts and reports no failure.
    pub fn new(layout: Layout, kick: EventFd) -> Self {
        Self {
            layout,
            kick,
            call: None,
            error: None,
        }
    }

    /// Interrupts the driver through `call`.
    pub fn with_call(mut self, call: EventFd) -> Self {
        self.call = Some(call);
        self
    }

    /// Reports a failure through `error`.
    pub fn with_error(mut self, error: EventFd) -> Self {
        self.error = Some(error);
        self
    }
}
