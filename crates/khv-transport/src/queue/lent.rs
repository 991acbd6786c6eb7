//! A running queue in the hands of another thread than its worker's.

use std::ops::{Deref, DerefMut};

use super::{Queue, Running};

/// A queue that any thread can serve, as a switch's sender fills a receiver's ring.
///
/// Its worker does not look at it, so its user must [`refresh`](Queue::refresh) and
/// [`publish`](Queue::publish) it, and is not told of new buffers.
#[derive(Debug)]
pub struct Lent(Queue);

// SAFETY: the ring's pointers lead into guest memory, which the ring keeps mapped for any thread.
unsafe impl Send for Lent {}

fn may_block(ring: &Running) -> bool {
    let mut notifiers = ring.call.iter().chain(&ring.error);
    notifiers.any(|notifier| notifier.may_block())
}

impl Lent {
    /// Whether interrupting its driver has blocked. Have its worker take it back then.
    pub fn has_blocked(&self) -> bool {
        self.0.running.as_ref().is_some_and(may_block)
    }
}

impl Queue {
    /// Takes the ring out, in [`Handler::lend`](crate::Handler::lend). Until it is
    /// [taken back](Self::take_back), this queue looks stopped.
    ///
    /// `None` if it does not run, or if interrupting its driver could block the borrower.
    pub fn lend(&mut self) -> Option<Lent> {
        let running = self
            .running
            .take_if(|ring| !ring.failed && !may_block(ring))?;
        Some(Lent(Self {
            index: self.index,
            counters: self.counters.clone(),
            running: Some(running),
        }))
    }

    /// Puts back what [`lend`](Self::lend) took from this queue.
    pub fn take_back(&mut self, lent: Lent) {
        self.running = lent.0.running;
        self.publish();
    }
}

impl Deref for Lent {
    type Target = Queue;

    #[inline]
    fn deref(&self) -> &Queue {
        &self.0
    }
}

impl DerefMut for Lent {
    #[inline]
    fn deref_mut(&mut self) -> &mut Queue {
        &mut self.0
    }
}
