//! A device and its worker threads: what a VMM embeds, and what the other two ways in drive.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{fmt, io};

use crate::device::{RING_FEATURES, read_config};
use crate::worker::{Setup, SlotLink, Start, Thread, Worker};
use crate::{Device, EventFd, Layout, Memory, Options, QueueConfig, Result, error};
use khv_client::Context;

/// Runs a [`Device`] for a VMM that has its own registers, memory and eventfds.
///
/// Each call returns once it has taken effect. A worker's thread starts with its first queue.
/// Dropping the runner drains the handlers and ends the threads.
pub struct Runner {
    threads: BTreeMap<u16, Thread>,
    device: Arc<dyn Device>,
    options: Options,
    pub(crate) setup: Setup,
    /// Where each queue was last started.
    pub(crate) layouts: BTreeMap<u16, Layout>,
}

impl Runner {
    /// A device in its reset state.
    pub fn new(device: Arc<dyn Device>, memory: Memory, options: Options) -> Self {
        Self {
            threads: BTreeMap::new(),
            layouts: BTreeMap::new(),
            device,
            options,
            setup: Setup {
                memory,
                ..Setup::default()
            },
        }
    }

    /// The device.
    pub fn device(&self) -> &Arc<dyn Device> {
        &self.device
    }

    /// The features to offer the driver: the device's, and those of the rings.
    pub fn offered_features(&self) -> u64 {
        self.device.features() | RING_FEATURES
    }

    /// Fills `data` from the configuration space at `offset`.
    pub fn read_config(&self, offset: usize, data: &mut [u8]) {
        read_config(&self.device.config(), offset, data);
    }

    /// Sets the features that the driver accepted. Queues that run keep running.
    pub fn set_features(&mut self, features: u64) -> Result<()> {
        let unknown = features & !self.offered_features();
        if unknown != 0 {
            return Err(error::features(unknown));
        }
        if features == self.setup.features && features != 0 {
            return Ok(());
        }
        self.setup.features = features;
        self.device.negotiated(features);
        for (number, thread) in &self.threads {
            let queue = number * self.group();
            let changed = thread.ask(move |worker| worker.set_features(features));
            queue_result(queue, changed)?;
        }
        Ok(())
    }

    /// Replaces the memory table, once the I/O on the old one has been drained.
    pub fn set_memory(&mut self, memory: Memory) {
        for thread in self.threads.values() {
            let memory = memory.clone();
            thread.ask(move |worker| worker.set_memory(memory));
        }
        self.setup.memory = memory;
    }

    /// Starts a queue, or restarts it, at the used index in guest memory.
    pub fn start_queue(&mut self, queue: u16, config: QueueConfig) -> Result<()> {
        self.layouts.insert(queue, config.layout);
        self.start(queue, Start::new(config, None))
    }

    /// Serves what the driver has made available, drains the queue and stops it. Returns the index
    /// at which it would resume, if it ran.
    pub fn stop_queue(&mut self, queue: u16) -> Option<u16> {
        self.thread(queue)?.ask(move |worker| {
            worker.last_call(Some(queue));
            worker.stop(queue)
        })?
    }

    /// Stops every queue as [`stop_queue`](Self::stop_queue) does, drops the handlers, and resets
    /// the device.
    pub fn reset(&mut self) {
        for thread in self.threads.values() {
            thread.tell(|worker| worker.last_call(None));
        }
        self.threads.clear();
        self.setup.features = 0;
        self.device.reset();
    }

    pub(crate) fn link_slot(&mut self, slot: SlotLink) {
        self.setup.slot = Some(slot);
    }

    pub(crate) fn start(&mut self, queue: u16, start: Start) -> Result<()> {
        let count = self.device.queue_count();
        if queue >= count {
            let reason = format!("the device has only {count}");
            return Err(error::queue(queue, reason));
        }
        let number = queue / self.group();
        if !self.threads.contains_key(&number) {
            let thread = self.spawn(number).doing("start a worker thread")?;
            self.threads.insert(number, thread);
        }
        let start = move |worker: &mut Worker| worker.start(queue, start);
        queue_result(queue, self.threads[&number].ask(start))
    }

    pub(crate) fn set_call(&mut self, queue: u16, call: Option<EventFd>) {
        if let Some(thread) = self.thread(queue) {
            thread.ask(move |worker| worker.set_call(queue, call));
        }
    }

    pub(crate) fn set_enabled(&mut self, queue: u16, enabled: bool) {
        if let Some(thread) = self.thread(queue) {
            thread.ask(move |worker| worker.set_enabled(queue, enabled));
        }
    }

    /// Signals `error` from the queue's worker, where a write that blocks can be ended.
    pub(crate) fn report(&self, queue: u16, error: EventFd) {
        if let Some(thread) = self.thread(queue) {
            thread.ask(move |worker| worker.report(error));
        }
    }

    /// Returns once the handlers have seen what the driver has made available so far, or else
    /// after `patience`.
    pub(crate) fn catch_up(&self, patience: Duration) {
        let deadline = Instant::now() + patience;
        for thread in self.threads.values() {
            thread.catch_up(deadline);
        }
    }

    /// Frees each worker that has been stuck on a frontend's descriptor since the last call.
    pub(crate) fn rescue(&self) {
        self.threads.values().for_each(Thread::rescue);
    }

    fn group(&self) -> u16 {
        self.device.queues_per_worker().max(1)
    }

    fn thread(&self, queue: u16) -> Option<&Thread> {
        let thread = self.threads.get(&(queue / self.group()));
        thread.filter(|_| queue < self.device.queue_count())
    }

    fn spawn(&self, number: u16) -> io::Result<Thread> {
        let first = number * self.group();
        let range = first
            ..first
                .saturating_add(self.group())
                .min(self.device.queue_count());
        let (device, setup, options) = (
            self.device.clone(),
            self.setup.clone(),
            self.options.clone(),
        );
        Thread::spawn(number, move |mailbox| {
            if let Some(hook) = &options.on_worker_start {
                hook(number.into())?;
            }
            Worker::new(number.into(), range, device, setup, &options, mailbox)
        })
    }
}

fn queue_result(queue: u16, answer: Option<Result<(), String>>) -> Result<()> {
    let answer = answer.unwrap_or_else(|| Err("its worker has panicked".into()));
    answer.map_err(|reason| error::queue(queue, reason))
}

impl fmt::Debug for Runner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut runner = f.debug_struct("Runner");
        runner.field("setup", &self.setup).finish_non_exhaustive()
    }
}
