//! From the guest's transmit buffers to the socket.

use khv_transport::{Chain, Reader};
use nix::errno::Errno;

use super::Link;
use crate::backlog::Backlog;
use crate::packet::{HEADER_LEN, Kind};
use crate::socket::Vectors;

/// A data packet that the connection has accepted.
#[derive(Debug)]
pub struct Payload {
    pub chain: Chain,
    pub len: usize,
}

impl Payload {
    fn bytes(&self) -> Reader<'_> {
        self.chain.reader().skip(HEADER_LEN).limit(self.len)
    }
}

impl Link {
    /// Gives the socket what it takes of `payloads`, and keeps a copy of the rest. The chains are
    /// never kept: the ring is every connection's.
    pub fn deliver(&mut self, payloads: &[Payload], ends_message: bool, vectors: &mut Vectors) {
        let (kind, window) = (self.connection.kind(), self.connection.window());
        let has_bytes = payloads.iter().any(|payload| payload.len != 0);
        let mut sent = 0;
        if has_bytes && self.backlog.is_empty() && (kind == Kind::Stream || ends_message) {
            match self
                .socket
                .send_from(payloads.iter().map(Payload::bytes), vectors)
            {
                Ok(len) => sent = len,
                Err(Errno::EAGAIN | Errno::E2BIG) => {}
                Err(error) => return self.fail(error),
            }
            self.connection.delivered(sent);
        }

        for payload in payloads {
            let rest = payload.bytes().skip(sent);
            sent = sent.saturating_sub(payload.len);
            if !rest.is_empty() && self.backlog.push(rest, rest.len(), window).is_err() {
                return self.fail(Errno::EFAULT);
            }
        }
        if ends_message {
            self.backlog.end_message();
        } else if kind == Kind::Seqpacket && self.backlog.unfinished() == window {
            // No credit will ever come for the rest of this message.
            self.connection.reset();
        }
        if !self.wants_room {
            self.flush();
        }
    }

    /// Gives the socket what it takes of the backlog.
    pub fn flush(&mut self) {
        while let Some(bytes) = self.backlog.front(self.connection.kind()) {
            match self.socket.send(bytes) {
                Ok(len) => {
                    self.backlog.consume(len);
                    self.connection.delivered(len);
                }
                Err(Errno::EAGAIN) => return self.wants_room = true,
                Err(error) => return self.fail(error),
            }
        }
    }

    /// The host reads no more. What it has written still goes to the guest.
    pub(super) fn discard(&mut self) {
        self.backlog = Backlog::default();
        self.connection.host_stopped_reading();
    }

    fn fail(&mut self, error: Errno) {
        if !matches!(error, Errno::EPIPE | Errno::ECONNRESET) {
            tracing::debug!("cannot write to {:?}: {error}", self.connection.route());
            self.connection.reset();
        }
        self.discard();
    }
}
