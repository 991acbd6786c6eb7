//! What the control plane asks of a worker. It runs on the worker's thread, between batches.

use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use super::{KEY_KICKS, Kick, Worker};
use crate::device::F_EVENT_IDX;
use crate::notifier::Notifier;
use crate::queue::{Journal, Running};
use crate::{Activation, EventFd, Interest, Memory, Queue, QueueConfig, Waker};

/// How to start a queue.
pub(crate) struct Start {
    pub config: QueueConfig,
    /// Without one, the ring's record lasts only as long as the worker.
    pub journal: Option<Journal>,
    pub enabled: bool,
}

impl Start {
    pub fn new(config: QueueConfig, journal: Option<Journal>) -> Self {
        Self {
            config,
            journal,
            enabled: true,
        }
    }
}

impl Worker {
    fn notifier(&self, fd: Option<EventFd>) -> Option<Notifier> {
        fd.map(|fd| Notifier::new(fd, &self.mailbox.writes))
    }

    pub(super) fn drain(&mut self) {
        if let Some(handler) = &mut self.handler {
            handler.drain(&mut self.queues);
        }
        self.queues.iter_mut().for_each(Queue::publish);
    }

    fn drop_handler(&mut self) {
        self.drain();
        self.handler = None;
        self.wake.events.clear();
        self.lanes
            .iter_mut()
            .for_each(|lane| lane.stopped_at = None);
    }

    pub(super) fn fail_queues(&mut self) {
        self.reclaim();
        for queue in &mut self.queues {
            queue.mark_failed();
        }
    }

    fn queues_changed(&mut self) {
        if let Some(handler) = &mut self.handler {
            handler.queues_changed(&mut self.queues);
        }
    }

    /// Leaves the journals as they are, for a successor.
    pub(super) fn finish(mut self) {
        self.queues.iter_mut().for_each(Queue::refresh);
        self.drop_handler();
        let rings = self
            .queues
            .iter_mut()
            .filter_map(|queue| queue.running.take());
        rings.for_each(Running::stop);
    }

    pub fn start(&mut self, index: u16, start: Start) -> Result<(), String> {
        let (config, journal) = (start.config, start.journal);
        self.stop(index);
        let (local, layout) = (usize::from(index - self.range.start), config.layout);
        let kept = self.lanes[local].journal.clone();
        let journal = match journal.or(kept.filter(|kept| kept.holds(layout.size))) {
            Some(journal) => journal,
            None => Journal::private(layout.size).map_err(|error| error.to_string())?,
        };
        // Edge-triggered, so that a kick costs no read. The counter cannot fill in a lifetime.
        let (key, edge) = (KEY_KICKS + local as u64, Interest::READ | Interest::EDGE);
        let kick = self.poller.add(Kick(config.kick), key, edge, false);
        let kick = kick.map_err(|error| format!("its kick descriptor is unusable: {error}"))?;

        let (memory, features) = (self.setup.memory.clone(), self.setup.features);
        let mut ring =
            Running::start(layout, memory, features & F_EVENT_IDX != 0, journal.clone())?;
        (ring.call, ring.error) = (self.notifier(config.call), self.notifier(config.error));
        ring.set_enabled(start.enabled);

        let stopped_at = self.lanes[local].stopped_at.take();
        if stopped_at.is_some_and(|at| at != (layout, ring.position())) {
            self.drop_handler();
        }
        if self.handler.is_none() {
            self.make_handler(ring.resumed)?;
        }
        if ring.resumed {
            // A predecessor may have died between publishing and interrupting.
            ring.interrupt(&self.queues[local].counters);
        }
        (self.lanes[local].kick, self.lanes[local].journal) = (Some(kick), Some(journal));
        self.queues[local].running = Some(ring);
        self.queues_changed();
        Ok(())
    }

    /// Returns the used index, if the queue had been started.
    pub fn stop(&mut self, index: u16) -> Option<u16> {
        let local = usize::from(index - self.range.start);
        self.queues[local].running.as_ref()?;
        self.drain();
        let ring = self.queues[local].running.take()?;
        let (lane, position) = (&mut self.lanes[local], ring.position());
        lane.kick = None;
        lane.stopped_at = Some((ring.layout(), position));
        ring.settle();
        // The ring may come back zeroed, and then the less there is to mistake for it the better.
        if let Some(journal) = lane.journal.as_ref().filter(|_| ring.is_settled()) {
            journal.forget();
        }
        ring.stop();
        self.queues_changed();
        Some(position)
    }

    /// Lets the handler finish what it can of the buffers that are available. A driver that keeps
    /// adding more cannot hold the control plane up for long.
    pub fn catch_up(&mut self) {
        let deadline = Instant::now() + Duration::from_secs(1);
        for _ in 0..64 {
            let more = self.queues.iter().any(Queue::is_running) && self.process();
            if !more || Instant::now() > deadline {
                break;
            }
        }
    }

    /// Catches up for the last time before `queue` stops, or all of them do.
    pub fn last_call(&mut self, queue: Option<u16>) {
        let stopping = |other: &&mut Queue| queue.is_none_or(|queue| queue == other.index());
        let rings = self.queues.iter_mut().filter(stopping);
        (rings.flat_map(|queue| &mut queue.running)).for_each(Running::give_up_if_withdrawn);
        self.catch_up();
    }

    /// Signals the error descriptor of a queue that could not start.
    pub fn report(&self, error: EventFd) {
        Notifier::new(error, &self.mailbox.writes).notify();
    }

    pub fn set_enabled(&mut self, index: u16, enabled: bool) {
        // What the driver sent while the queue was enabled is not to be dropped, and its kicks
        // are not to wake the ring afterwards.
        if !enabled {
            self.collect_events(Some(Duration::ZERO));
            self.catch_up();
        }
        if let Some(ring) = &mut self.queues[usize::from(index - self.range.start)].running {
            ring.set_enabled(enabled);
            self.queues_changed();
        }
    }

    pub fn set_call(&mut self, index: u16, call: Option<EventFd>) {
        let call = self.notifier(call);
        let queue = &mut self.queues[usize::from(index - self.range.start)];
        if let Some(ring) = &mut queue.running {
            ring.call = call;
            // The last interrupt may have gone to a descriptor that nobody reads any more.
            if ring.resumed || ring.position() != 0 {
                ring.interrupt(&queue.counters);
            }
        }
    }

    pub fn set_memory(&mut self, memory: Memory) {
        self.drain();
        for queue in &mut self.queues {
            let moved = queue
                .running
                .as_mut()
                .map(|ring| ring.set_memory(memory.clone()));
            if let Some(Err(reason)) = moved {
                queue.fail(reason);
            }
        }
        self.setup.memory = memory;
    }

    /// Replaces the handler, and leaves the queues running.
    pub fn set_features(&mut self, features: u64) -> Result<(), String> {
        self.drop_handler();
        self.setup.features = features;
        let mut resumed = None;
        for ring in self.queues.iter_mut().flat_map(|queue| &mut queue.running) {
            ring.set_event_idx(features & F_EVENT_IDX != 0);
            resumed = Some(resumed == Some(true) || ring.position() != 0);
        }
        if let Some(resumed) = resumed {
            self.make_handler(resumed)?;
            self.queues_changed();
        }
        Ok(())
    }

    fn make_handler(&mut self, resumed: bool) -> Result<(), String> {
        let handler = self.device.handler(&Activation {
            worker: self.number,
            queues: self.range.clone(),
            features: self.setup.features,
            resumed,
            slot: self.setup.slot.as_ref().map(|slot| slot.file.as_fd()),
            poller: self.poller.clone(),
            waker: Waker(self.mailbox.clone()),
        });
        // Queues that still run would otherwise wait for ever, with nobody told.
        let handler = handler.inspect_err(|_| self.fail_queues());
        self.handler = Some(handler.map_err(|error| error.to_string())?);
        Ok(())
    }
}
