//! A virtqueue as a handler sees it.

mod chain;
mod journal;
mod lent;
mod prefetch;
mod ring;
mod running;
mod span;
mod stream;
#[cfg(test)]
mod tests;

use std::fmt::Display;
use std::sync::Arc;

pub use chain::Chain;
pub(crate) use journal::Journal;
pub use lent::Lent;
pub use ring::{Layout, MAX_QUEUE_SIZE};
pub(crate) use running::Running;
pub use span::{MAX_SEGMENTS, Span};
pub use stream::{Reader, Writer};

use crate::Memory;
use crate::stats::Counters;

/// One virtqueue of a [`Handler`](crate::Handler). While it is stopped or failed it has no buffers.
#[derive(Debug)]
pub struct Queue {
    index: u16,
    pub(crate) counters: Arc<Counters>,
    pub(crate) running: Option<Running>,
}

impl Queue {
    pub(crate) fn new(index: u16, counters: Arc<Counters>) -> Self {
        Self {
            index,
            counters,
            running: None,
        }
    }

    /// The device's number for this queue.
    pub fn index(&self) -> u16 {
        self.index
    }

    /// Whether the queue has been started, and has not failed.
    #[inline]
    pub fn is_running(&self) -> bool {
        self.running.as_ref().is_some_and(|queue| !queue.failed)
    }

    /// False while the queue runs though its frontend has disabled it, which only a device that
    /// [asks for that](crate::Device::serves_disabled) sees. Its requests must then have no effect.
    #[inline]
    pub fn is_enabled(&self) -> bool {
        self.running.as_ref().is_some_and(Running::is_enabled)
    }

    /// The ring's size, or 0 while it is stopped.
    #[inline]
    pub fn size(&self) -> u16 {
        self.running.as_ref().map_or(0, |queue| queue.layout().size)
    }

    /// The guest's memory, for a device whose requests name pages, such as a balloon.
    pub fn memory(&self) -> Option<&Memory> {
        self.running.as_ref().map(Running::memory)
    }

    /// How many chains [`pop`](Self::pop) can give in this call of the handler.
    #[inline]
    pub fn available(&self) -> usize {
        self.running.as_ref().map_or(0, Running::available)
    }

    /// Starts to fetch the parts of the ring that popping and completing `count` chains will use.
    #[inline]
    pub fn prefetch(&self, count: usize) {
        self.running.iter().for_each(|queue| queue.prefetch(count));
    }

    /// Takes the next chain. After `None`, the handler is called again when there are more.
    ///
    /// The ring's index is read once for each call of the handler, so a loop over `pop` ends
    /// however fast the driver is. A malformed chain fails the queue.
    #[inline]
    pub fn pop(&mut self) -> Option<Chain> {
        match self.running.as_mut()?.pop() {
            Ok(chain) => chain,
            Err(malformed) => {
                self.fail(malformed);
                None
            }
        }
    }

    /// Puts a chain back, to be popped again. Put several back in the reverse of their order.
    #[inline]
    pub fn unpop(&mut self, chain: Chain) {
        if let Some(queue) = &mut self.running {
            queue.unpop(chain);
        }
    }

    /// Completes a chain of this queue, in any order, with `written` bytes written to it.
    ///
    /// The driver sees it when the handler returns, or at [`publish`](Self::publish), together with
    /// the others completed by then. A chain from before the queue last stopped is dropped.
    #[inline]
    pub fn complete(&mut self, chain: Chain, written: u32) {
        if let Some(queue) = &mut self.running {
            queue.complete(chain, written, &self.counters);
        }
    }

    /// Shows the driver all that has been completed, and interrupts it if it wants that. Calling
    /// this within a long batch lets the driver work in parallel.
    #[inline]
    pub fn publish(&mut self) {
        if let Some(queue) = &mut self.running {
            queue.publish(&self.counters);
        }
    }

    /// Gives up on the queue until the driver restarts it, and logs `reason` once.
    /// Chains that are in flight can still be completed.
    #[cold]
    pub fn fail(&mut self, reason: impl Display) {
        if self.mark_failed() {
            let index = self.index;
            tracing::warn!("queue {index} has failed until the driver resets it: {reason}");
        }
    }

    /// Says whether the queue ran until now.
    pub(crate) fn mark_failed(&mut self) -> bool {
        let queue = self.running.as_mut().filter(|queue| !queue.failed);
        queue.is_some_and(|queue| {
            self.counters.failures.add(1);
            queue.fail();
            true
        })
    }

    /// Reads the ring's index, so that [`pop`](Self::pop) sees what has arrived. The worker does
    /// this before each call of the handler, so only a call that lasts long needs it.
    #[inline]
    pub fn refresh(&mut self) {
        if let Some(Err(malformed)) = self.running.as_mut().map(Running::refresh) {
            self.fail(malformed);
        }
    }
}
