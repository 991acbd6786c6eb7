//! Telling a guest that the connections it had with our predecessor are gone (virtio 1.3, 5.10.6.7).

use std::io::Write;
use std::time::{Duration, Instant};

use khv_transport::{Queue, Wake};

const TRANSPORT_RESET: u32 = 0;
/// How long new connections wait for the event queue to start, and then for the guest to act.
const PATIENCE: Duration = Duration::from_millis(500);
/// A queue that still has buffers gives no notice of another, so it has to be looked at.
const LOOK_EVERY: Duration = Duration::from_millis(2);

/// The guest resets every connection that it has when it gets to the event, even a new one. So
/// none is made until then, which the guest shows by giving the event's buffer back.
#[derive(Debug)]
pub struct Recovery {
    event_due: bool,
    /// How many buffers the event queue had before the event was sent.
    buffers: usize,
    wait_until: Option<Instant>,
}

impl Recovery {
    pub fn new(resumed: bool) -> Self {
        Self {
            event_due: resumed,
            buffers: usize::MAX,
            wait_until: resumed.then(|| Instant::now() + PATIENCE),
        }
    }

    /// Sends the event if it is due and can be sent. Says whether it did.
    pub fn announce(&mut self, events: &mut Queue) -> bool {
        if !self.event_due {
            return false;
        }
        let Some(chain) = events.pop() else {
            return false;
        };
        let written = chain.writer().write(&TRANSPORT_RESET.to_le_bytes());
        events.complete(chain, written.unwrap_or(0) as u32);
        self.event_due = false;
        self.buffers = events.available() + 1;
        self.wait_until = Some(Instant::now() + PATIENCE);
        true
    }

    /// Whether [`is_waiting`](Self::is_waiting) has yet to say no.
    pub fn is_pending(&self) -> bool {
        self.wait_until.is_some()
    }

    /// Whether packets and connections have to wait.
    pub fn is_waiting(&mut self, events: &Queue, wake: &mut Wake) -> bool {
        let Some(deadline) = self.wait_until else {
            return false;
        };
        let now = Instant::now();
        if now >= deadline || events.available() >= self.buffers {
            self.wait_until = None;
            return false;
        }
        wake.at(if self.event_due {
            deadline
        } else {
            now + LOOK_EVERY
        });
        true
    }
}
