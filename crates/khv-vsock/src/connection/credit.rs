//! Credit in each direction. Every counter runs freely, and wraps at 2^32.

use std::collections::VecDeque;

use crate::packet::{END_OF_MESSAGE, Header};

/// Linux resets a connection whose unread messages take more bookkeeping, at 576 bytes or so
/// each, than its buffer has bytes. Credit does not count that, so we do.
const MESSAGE_OVERHEAD: u32 = 1024;
const MAX_UNREAD_MESSAGES: u32 = 256;

/// The credit that we give the guest. A byte passes the four counters in their order.
#[derive(Debug, Default)]
pub(super) struct Granted {
    window: u32,
    received: u32,
    delivered: u32,
    renewed: u32,
    announced: u32,
    requested: bool,
}

impl Granted {
    pub fn new(window: u32) -> Self {
        Self {
            window,
            ..Self::default()
        }
    }

    #[cfg(test)]
    pub fn start_at(&mut self, count: u32) {
        (self.received, self.delivered) = (count, count);
        (self.renewed, self.announced) = (count, count);
    }

    pub fn window(&self) -> u32 {
        self.window
    }

    /// Counts `len` bytes from the guest, unless it had no credit for them.
    pub fn spend(&mut self, len: u32) -> bool {
        let covered = len <= self.window - self.received.wrapping_sub(self.announced);
        if covered {
            self.received = self.received.wrapping_add(len);
        }
        covered
    }

    pub fn undelivered(&self) -> u32 {
        self.received.wrapping_sub(self.delivered)
    }

    pub fn deliver(&mut self, len: u32) {
        self.delivered = self.delivered.wrapping_add(len);
    }

    /// Whether there is credit to return, to a guest that has asked or has used `threshold` bytes.
    pub fn is_due(&self, threshold: u32) -> bool {
        let used = self.received.wrapping_sub(self.renewed);
        self.delivered != self.renewed && (self.requested || used >= threshold)
    }

    pub fn renew(&mut self) {
        self.renewed = self.delivered;
    }

    pub fn request(&mut self) {
        self.requested = true;
    }

    pub fn answered(&mut self) {
        self.requested = false;
    }

    pub fn has_news(&self) -> bool {
        self.requested || self.renewed != self.announced
    }

    /// The `fwd_cnt` of a packet that is being sent.
    pub fn announce(&mut self) -> u32 {
        self.announced = self.renewed;
        self.announced
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Flow {
    #[default]
    Free,
    Stalled,
    /// Stalled, and the guest has been asked once. Asking again would be a busy loop.
    Asked,
}

/// The credit that the guest gives us.
#[derive(Debug, Default)]
pub(super) struct Held {
    window: u32,
    sent: u32,
    read: u32,
    /// What `sent` was at the end of each message that the guest has not read.
    messages: VecDeque<u32>,
    flow: Flow,
}

impl Held {
    #[cfg(test)]
    pub fn start_at(&mut self, count: u32) {
        (self.sent, self.read) = (count, count);
    }

    pub fn window(&self) -> u32 {
        self.window
    }

    pub fn update(&mut self, packet: &Header) {
        if (self.window, self.read) == (packet.buf_alloc, packet.fwd_cnt) {
            return;
        }
        (self.window, self.read, self.flow) = (packet.buf_alloc, packet.fwd_cnt, Flow::Free);
        let (sent, unread) = (self.sent, self.unread());
        let is_read = |end: &mut u32| sent.wrapping_sub(*end) >= unread;
        while self.messages.pop_front_if(is_read).is_some() {}
    }

    fn unread(&self) -> u32 {
        self.sent.wrapping_sub(self.read)
    }

    pub fn available(&self) -> u32 {
        let most = (self.window / MESSAGE_OVERHEAD).clamp(1, MAX_UNREAD_MESSAGES);
        match self.messages.len() < most as usize {
            // The guest may shrink its buffer below what it holds.
            true => self.window.saturating_sub(self.unread()),
            false => 0,
        }
    }

    pub fn spend(&mut self, len: u32, flags: u32) {
        self.sent = self.sent.wrapping_add(len);
        if flags & END_OF_MESSAGE != 0 {
            self.messages.push_back(self.sent);
        }
    }

    pub fn stall(&mut self) {
        if self.flow == Flow::Free {
            self.flow = Flow::Stalled;
        }
    }

    pub fn is_stalled(&self) -> bool {
        self.flow != Flow::Free
    }

    pub fn should_ask(&self) -> bool {
        self.flow == Flow::Stalled
    }

    pub fn asked(&mut self) {
        self.flow = Flow::Asked;
    }
}
