//! Workers with no threads, so that a fuzzer's input always does the same.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::{Setup, Start, Worker};
use crate::mailbox::Mailbox;
use crate::queue::Journal;
use crate::{Device, EventFd, Layout, Memory, Options, Queue, QueueConfig};

/// As a [`Runner`](crate::Runner), but the device works only within [`run`](Self::run).
pub struct Stepper {
    device: Arc<dyn Device>,
    setup: Setup,
    /// Each with whether its handler is to be called.
    workers: Vec<(Worker, bool)>,
    journals: Vec<Journal>,
}

impl Stepper {
    /// A device whose driver has accepted `features`, for rings of up to `size`.
    pub fn new(device: Arc<dyn Device>, memory: Memory, features: u64, size: u16) -> Self {
        let journals = (0..device.queue_count()).map(|_| Journal::private(size).unwrap());
        let mut stepper = Self {
            journals: journals.collect(),
            device,
            setup: Setup {
                features,
                memory,
                ..Setup::default()
            },
            workers: Vec::new(),
        };
        stepper.succeed();
        stepper
    }

    /// Leaves only what a daemon's successor finds: the rings and their journals. No queue runs.
    pub fn succeed(&mut self) {
        self.finish();
        self.device.negotiated(self.setup.features);
        let (count, group) = (self.device.queue_count(), self.device.queues_per_worker());
        for (number, first) in (0..count).step_by(group.into()).enumerate() {
            let worker = Worker::new(
                number,
                first..count.min(first + group),
                self.device.clone(),
                self.setup.clone(),
                &Options::default(),
                Arc::new(Mailbox::new().unwrap()),
            );
            self.workers.push((worker.unwrap(), false));
        }
    }

    /// Starts a queue, or stops it and starts it again.
    pub fn start(&mut self, queue: u16, layout: Layout) -> Result<(), String> {
        let config = QueueConfig {
            layout,
            kick: EventFd::new(0).unwrap(),
            call: None,
            error: None,
        };
        let journal = self.journals[usize::from(queue)].clone();
        let (worker, due) = &mut self.workers[usize::from(queue / self.device.queues_per_worker())];
        *due = true;
        worker.reclaim();
        worker.start(queue, Start::new(config, Some(journal)))
    }

    /// Whether the queue has started, and has not failed.
    pub fn is_running(&self, queue: u16) -> bool {
        let mut queues = self.workers.iter().flat_map(|(worker, _)| &worker.queues);
        queues.nth(queue.into()).is_some_and(Queue::is_running)
    }

    /// Calls each handler for as long as its worker would stay awake, and panics if that is for ever.
    pub fn run(&mut self) {
        for (worker, due) in &mut self.workers {
            let mut calls = 0;
            if worker.mailbox.rung.swap(false, Relaxed) {
                worker.reclaim();
                *due = true;
            }
            while worker.queues.iter().any(Queue::is_running)
                && (worker.collect_events(Some(Duration::ZERO)) || *due || worker.has_work())
            {
                *due = worker.process();
                worker.lend();
                calls += 1;
                assert!(calls < 100_000, "worker {} never sleeps", worker.number);
            }
        }
    }

    fn finish(&mut self) {
        for (mut worker, _) in self.workers.drain(..) {
            worker.reclaim();
            worker.finish();
        }
        self.device.reset();
    }
}

impl Drop for Stepper {
    fn drop(&mut self) {
        self.finish();
    }
}
