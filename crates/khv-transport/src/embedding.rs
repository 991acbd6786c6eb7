//! [`Runner`] in the terms of virtio-queue, for a VMM that is built on that.

use std::sync::atomic::{AtomicU16, Ordering};

use virtio_queue::{Queue, QueueState};

use crate::device::F_EVENT_IDX;
use crate::runner::Runner;
use crate::{EventFd, Layout, QueueConfig, Result, error};

/// A ring as virtio-queue keeps it: a [`Queue`], or its [`QueueState`] from a snapshot.
pub trait AsQueueState {
    /// Where the ring is, and how far it has been served.
    fn queue_state(&self) -> QueueState;
}

impl AsQueueState for Queue {
    fn queue_state(&self) -> QueueState {
        self.state()
    }
}

impl AsQueueState for QueueState {
    fn queue_state(&self) -> QueueState {
        *self
    }
}

impl Runner {
    /// Starts a queue where `ring` stands. `kick` and `call` are as in [`QueueConfig`].
    ///
    /// The ring must be ready and have no request in flight, and the features must be set.
    pub fn resume_queue(
        &mut self,
        queue: u16,
        ring: &impl AsQueueState,
        kick: EventFd,
        call: EventFd,
    ) -> Result<()> {
        let state = ring.queue_state();
        let index = self
            .setup
            .memory
            .host_address(state.used_ring.saturating_add(2), 2);
        let load = |index: *mut u16| {
            // SAFETY: the two bytes are aligned and in guest memory, which `setup` keeps mapped.
            u16::from_le(unsafe { AtomicU16::from_ptr(index) }.load(Ordering::Acquire))
        };
        // `start_queue` refuses a ring that is outside memory or not aligned.
        let used = index
            .map(<*mut u8>::cast::<u16>)
            .filter(|index| index.is_aligned())
            .map(load);
        let problem = match used {
            _ if !state.ready => "the driver has not made it ready".into(),
            _ if state.next_avail != state.next_used => {
                "it has requests in flight; complete them first".into()
            }
            Some(used) if used != state.next_used => {
                format!(
                    "its state has the used index {}, and guest memory has {used}",
                    state.next_used
                )
            }
            _ => {
                let (descriptors, available, used) =
                    (state.desc_table, state.avail_ring, state.used_ring);
                let layout = Layout {
                    size: state.size,
                    descriptors,
                    available,
                    used,
                };
                return self.start_queue(queue, QueueConfig::new(layout, kick).with_call(call));
            }
        };
        Err(error::queue(queue, problem))
    }

    /// Like [`stop_queue`](Self::stop_queue), but gives the whole state, for a snapshot or for
    /// virtio-queue to go on with. Its `max_size` is the device's.
    pub fn pause_queue(&mut self, queue: u16) -> Option<QueueState> {
        let (index, layout) = (self.stop_queue(queue)?, self.layouts.get(&queue)?);
        Some(QueueState {
            max_size: self.device().queue_size().max(layout.size),
            next_avail: index,
            next_used: index,
            event_idx_enabled: self.setup.features & F_EVENT_IDX != 0,
            size: layout.size,
            ready: true,
            desc_table: layout.descriptors,
            avail_ring: layout.available,
            used_ring: layout.used,
        })
    }
}
