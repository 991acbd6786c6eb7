//! One connection's protocol state (virtio 1.3, 5.10.6.3 to 5.10.6.6). It does no I/O.
//!
//! "Host" here is whatever is behind the Unix socket, even if that is another guest's daemon.

mod credit;
#[cfg(test)]
mod model;

use crate::packet::{Header, Kind, Route, SHUT_BOTH, SHUT_RECEIVE, SHUT_SEND, op};
use credit::{Granted, Held};

/// The longest SEQPACKET message. Linux's default limits let a Unix socket carry this much.
pub const MAX_MESSAGE: u32 = 256 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Phase {
    /// The guest has asked, and the host has yet to accept.
    AwaitingHost,
    OwesResponse,
    /// The host has asked, and the guest has yet to hear of it.
    OwesRequest,
    AwaitingGuest,
    Open,
    /// The guest's side is over. What it sent may still be on its way to the host.
    Over,
}

/// What the caller has to do about a packet from the guest.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Nothing,
    /// Tell the host that the guest has accepted.
    Accepted,
    /// Give the payload to the host.
    Deliver,
}

#[derive(Debug)]
pub struct Connection {
    route: Route,
    kind: Kind,
    phase: Phase,
    granted: Granted,
    held: Held,
    /// `SHUT_` flags: the guest's, the host's, and those of the host's that the guest has heard.
    guest_shut: u32,
    host_shut: u32,
    announced_shut: u32,
    /// The guest has sent bytes that the host will never read.
    discarded: bool,
    farewell: Option<Header>,
}

impl Connection {
    /// A connection that the host asks for. The guest may have `window` bytes under way.
    pub fn from_host(route: Route, kind: Kind, window: u32) -> Self {
        let window = match kind {
            Kind::Stream => window,
            Kind::Seqpacket => window.min(MAX_MESSAGE),
        };
        Self {
            route,
            kind,
            phase: Phase::OwesRequest,
            granted: Granted::new(window),
            held: Held::default(),
            guest_shut: 0,
            host_shut: 0,
            announced_shut: 0,
            discarded: false,
            farewell: None,
        }
    }

    /// A connection that the guest asks for.
    pub fn from_guest(request: &Header, kind: Kind, window: u32) -> Self {
        let mut connection = Self::from_host(request.route, kind, window);
        connection.phase = Phase::AwaitingHost;
        connection.held.update(request);
        connection
    }

    pub fn route(&self) -> Route {
        self.route
    }

    pub fn kind(&self) -> Kind {
        self.kind
    }

    /// The most bytes of the guest's that can be waiting for the host.
    pub fn window(&self) -> usize {
        self.granted.window() as usize
    }

    pub fn is_awaiting_host(&self) -> bool {
        self.phase == Phase::AwaitingHost
    }

    /// Whether the side that was called has yet to accept or refuse.
    pub fn is_unanswered(&self) -> bool {
        use Phase::{AwaitingGuest, AwaitingHost, OwesRequest};
        matches!(self.phase, AwaitingHost | OwesRequest | AwaitingGuest)
    }

    /// Whether the route is free again. Send [`take_farewell`](Self::take_farewell) before reuse.
    pub fn is_over(&self) -> bool {
        self.phase == Phase::Over
    }

    pub fn take_farewell(&mut self) -> Option<Header> {
        self.farewell.take()
    }

    /// Ends the connection, and tells the guest.
    pub fn reset(&mut self) {
        self.end(op::RST, 0);
    }

    /// Ends a connection that the guest has ended or forgotten.
    pub fn abandon(&mut self) {
        self.phase = Phase::Over;
    }

    /// The host has closed its socket, and left nothing in it for the guest.
    pub fn host_left(&mut self) {
        match self.phase {
            Phase::Open => self.host_stopped_writing(),
            // The guest's `connect` has succeeded, and then it reads the end of the stream.
            Phase::OwesResponse => {}
            _ => self.call_off(),
        }
    }

    /// Ends a call that is unanswered. A guest that has not heard of it hears nothing.
    pub fn call_off(&mut self) {
        match self.phase {
            Phase::OwesRequest => self.abandon(),
            _ => self.reset(),
        }
    }

    fn end(&mut self, op: u16, flags: u32) {
        if !self.is_over() {
            self.farewell = Some(self.stamp(op, flags, 0));
            self.phase = Phase::Over;
        }
    }

    /// Ends the connection once neither direction has anything left to do.
    ///
    /// Nothing waits for the reset that answers our SHUTDOWN, so a silent guest holds nothing
    /// here. Anything else that it sends on the route is refused like any stray packet.
    fn review(&mut self) {
        let to_host_done = self.host_shut & SHUT_RECEIVE != 0 || self.has_sent_all();
        if self.guest_shut == SHUT_BOTH {
            self.reset();
        } else if to_host_done && !self.takes_data() && self.phase == Phase::Open {
            match self.discarded {
                true => self.reset(),
                false => self.end(op::SHUTDOWN, SHUT_BOTH),
            }
        }
    }

    fn stamp(&mut self, op: u16, flags: u32, len: u32) -> Header {
        Header {
            route: self.route,
            len,
            kind: self.kind as u16,
            op,
            flags,
            buf_alloc: self.granted.window(),
            fwd_cnt: self.granted.announce(),
        }
    }
}

/// From the guest to the host.
impl Connection {
    /// Takes any packet of this route. One that breaks the protocol resets the connection.
    pub fn receive(&mut self, packet: &Header) -> Verdict {
        self.held.update(packet);
        match (self.phase, packet.op) {
            (_, op::RST) => self.abandon(),
            _ if packet.kind != self.kind as u16 => self.reset(),
            (Phase::AwaitingGuest, op::RESPONSE) => {
                self.phase = Phase::Open;
                return Verdict::Accepted;
            }
            (Phase::Open, op::RW) => return self.receive_data(packet.len),
            (Phase::Open, op::SHUTDOWN) => {
                self.guest_shut |= packet.flags & SHUT_BOTH;
                self.review();
            }
            (Phase::Open, op::CREDIT_REQUEST) => self.granted.request(),
            (Phase::Open, op::CREDIT_UPDATE) => {}
            _ => self.reset(),
        }
        Verdict::Nothing
    }

    fn receive_data(&mut self, len: u32) -> Verdict {
        if self.guest_shut & SHUT_SEND != 0 || !self.granted.spend(len) {
            self.reset();
        } else if self.host_shut & SHUT_RECEIVE == 0 {
            return Verdict::Deliver;
        } else {
            self.host_stopped_reading();
        }
        Verdict::Nothing
    }

    pub fn host_accepted(&mut self) {
        if self.is_awaiting_host() {
            self.phase = Phase::OwesResponse;
        }
    }

    /// The caller no longer holds `len` more of the guest's bytes.
    pub fn delivered(&mut self, len: usize) {
        self.granted.deliver(len as u32);
        self.review();
    }

    /// The host takes no more, and the caller has dropped what it held.
    pub fn host_stopped_reading(&mut self) {
        let dropped = self.granted.undelivered();
        self.discarded |= dropped != 0;
        self.host_shut |= SHUT_RECEIVE;
        self.delivered(dropped as usize);
    }

    /// Whether the guest may send more.
    pub fn expects_data(&self) -> bool {
        !self.is_over() && self.guest_shut & SHUT_SEND == 0
    }

    /// Whether the host has all that the guest will ever send.
    pub fn has_sent_all(&self) -> bool {
        !self.expects_data() && self.granted.undelivered() == 0
    }

    /// Whether the guest needs the credit for what has been delivered.
    pub fn is_credit_due(&self) -> bool {
        // Linux never asks for credit, and uses no more of our window than the size of its own
        // buffer. A sender of messages may wait for room for a whole one, of any size.
        let threshold = match self.kind {
            Kind::Stream => self.granted.window().min(self.held.window()) / 2,
            Kind::Seqpacket => 0,
        };
        self.expects_data() && self.granted.is_due(threshold)
    }

    /// Returns the credit for all that has been delivered.
    pub fn renew_credit(&mut self) {
        self.granted.renew();
    }
}

/// From the host to the guest.
impl Connection {
    pub fn is_open(&self) -> bool {
        self.phase == Phase::Open
    }

    /// Whether the guest may yet be sent data.
    pub fn takes_data(&self) -> bool {
        !self.is_over() && self.guest_shut & SHUT_RECEIVE == 0 && self.host_shut & SHUT_SEND == 0
    }

    /// How many bytes the guest has room for, in a stream or as the next message.
    pub fn credit(&self) -> usize {
        match self.is_open() && self.takes_data() {
            true => self.held.available() as usize,
            false => 0,
        }
    }

    /// The longest message that the guest could ever take.
    pub fn longest_message(&self) -> usize {
        self.held.window().min(MAX_MESSAGE) as usize
    }

    /// The header for `len` bytes of payload, which the credit must cover.
    pub fn data(&mut self, len: usize, flags: u32) -> Header {
        self.held.spend(len as u32, flags);
        self.stamp(op::RW, flags, len as u32)
    }

    /// The host has data that the credit does not cover.
    pub fn stall(&mut self) {
        self.held.stall();
    }

    /// Whether the guest has made no room since [`stall`](Self::stall).
    pub fn is_stalled(&self) -> bool {
        self.held.is_stalled()
    }

    /// The guest has been sent all that the host will ever send.
    pub fn host_stopped_writing(&mut self) {
        self.host_shut |= SHUT_SEND;
        self.review();
    }

    /// The operation of the control packet that is due, if any. These need no credit.
    fn due(&self) -> Option<u16> {
        match self.phase {
            Phase::OwesRequest => Some(op::REQUEST),
            Phase::OwesResponse => Some(op::RESPONSE),
            Phase::Open if self.announced_shut != self.host_shut => Some(op::SHUTDOWN),
            Phase::Open if self.granted.has_news() => Some(op::CREDIT_UPDATE),
            Phase::Open if self.held.should_ask() => Some(op::CREDIT_REQUEST),
            _ => None,
        }
    }

    pub fn has_control(&self) -> bool {
        self.due().is_some()
    }

    /// The next control packet, which counts as sent.
    pub fn take_control(&mut self) -> Option<Header> {
        let op = self.due()?;
        let mut flags = 0;
        match op {
            op::REQUEST => self.phase = Phase::AwaitingGuest,
            op::RESPONSE => self.phase = Phase::Open,
            op::SHUTDOWN => (flags, self.announced_shut) = (self.host_shut, self.host_shut),
            op::CREDIT_REQUEST => self.held.asked(),
            _ => self.granted.answered(),
        }
        Some(self.stamp(op, flags, 0))
    }
}
