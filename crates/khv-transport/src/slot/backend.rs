//! What stands behind the virtio-mmio registers.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use khv_abi::pages::ACCESS_DEADLINE_MS;

use super::Slot;
use crate::runner::Runner;
use crate::worker::{SlotLink, Start};
use crate::{Device, Interest, Layout, Options, Poller, QueueConfig, Result, Signal, Watched};
use khv_client::Context;

/// How long a register access waits for a worker, which slow storage can hold up for far longer.
/// The firmware gives up on the access after five times this.
const CATCH_UP: Duration = Duration::from_millis(ACCESS_DEADLINE_MS as u64 / 5);

/// What a backend has to tell the driver.
#[derive(Default)]
pub(super) struct News {
    pub config_changed: bool,
    pub failed: bool,
}

/// A device in this process, or in another.
pub(super) trait Backend {
    fn id(&self) -> u32;
    fn features(&self) -> u64;
    fn queue_count(&self) -> u16;
    fn queue_size(&self) -> u16;
    fn config(&self) -> Vec<u8>;
    fn write_config(&mut self, offset: usize, data: &[u8]);
    fn set_features(&mut self, features: u64) -> Result<()>;
    /// Starts queues together, as at DRIVER_OK.
    fn start_queues(&mut self, queues: &[(u16, Layout)]) -> Result<()>;
    fn stop_queue(&mut self, queue: u16);
    /// Serves what the guest has notified, and returns when no I/O is in flight.
    fn reset(&mut self);
    /// Serves what the guest has notified so far, unless that takes long.
    fn catch_up(&mut self);
    /// [`wake`](Self::wake) is called while this is readable.
    fn wake_on(&self) -> BorrowedFd<'_>;
    /// [`wake`](Self::wake) is also called after a sleep of this length.
    fn patience(&self) -> Option<Duration> {
        None
    }
    fn wake(&mut self) -> News;
}

/// A [`Device`]. Each queue's notify goes from the module straight to its worker.
pub(super) struct Local<'a> {
    slot: &'a Slot,
    runner: Runner,
    notifies: &'a [Signal],
    poller: Poller,
    failed: Watched<Signal>,
    config_changed: Option<Watched<Signal>>,
}

impl<'a> Local<'a> {
    pub fn new(slot: &'a Slot, device: Arc<dyn Device>, options: Options) -> Result<Self> {
        let poller = Poller::new().doing("create an epoll set")?;
        let watch = |signal| {
            poller
                .watch(signal, 0, Interest::READ)
                .doing("watch an eventfd")
        };
        let mut runner = Runner::new(device.clone(), slot.memory.clone(), options);
        runner.link_slot(SlotLink {
            file: slot.file.clone(),
            fifo: slot.state.fifo(),
        });
        Ok(Self {
            slot,
            runner,
            notifies: slot.notifies(device.queue_count())?,
            failed: watch(Signal::new().doing("create an eventfd")?)?,
            config_changed: device.config_changed().cloned().map(watch).transpose()?,
            poller,
        })
    }
}

impl Backend for Local<'_> {
    fn id(&self) -> u32 {
        self.runner.device().id()
    }

    fn features(&self) -> u64 {
        self.runner.offered_features()
    }

    fn queue_count(&self) -> u16 {
        self.notifies.len() as u16
    }

    fn queue_size(&self) -> u16 {
        self.runner.device().queue_size()
    }

    fn config(&self) -> Vec<u8> {
        self.runner.device().config()
    }

    fn write_config(&mut self, offset: usize, data: &[u8]) {
        self.runner.device().write_config(offset, data);
    }

    fn set_features(&mut self, features: u64) -> Result<()> {
        self.runner.set_features(features)
    }

    fn start_queues(&mut self, queues: &[(u16, Layout)]) -> Result<()> {
        let copy = |signal: &Signal| signal.to_event_fd().doing("duplicate an eventfd");
        let mut start = |&(queue, layout): &(u16, Layout)| {
            let config = QueueConfig {
                layout,
                kick: copy(&self.notifies[usize::from(queue)])?,
                call: Some(copy(self.slot.call(queue))?),
                error: Some(copy(&self.failed)?),
            };
            let journal = self.slot.state.journal(queue);
            self.runner.start(queue, Start::new(config, journal))
        };
        // One bad queue does not keep the others from running.
        let results: Vec<_> = queues.iter().map(&mut start).collect();
        results.into_iter().collect()
    }

    fn stop_queue(&mut self, queue: u16) {
        self.runner.stop_queue(queue);
    }

    fn reset(&mut self) {
        self.runner.reset();
        self.failed.take();
    }

    fn catch_up(&mut self) {
        self.runner.catch_up(CATCH_UP);
    }

    fn wake_on(&self) -> BorrowedFd<'_> {
        self.poller.epoll().0.as_fd()
    }

    fn wake(&mut self) -> News {
        News {
            config_changed: self
                .config_changed
                .as_ref()
                .is_some_and(|signal| signal.take()),
            failed: self.failed.take(),
        }
    }
}
