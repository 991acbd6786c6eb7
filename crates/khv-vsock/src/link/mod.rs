//! A connection joined to its Unix socket.

mod to_guest;
mod to_host;

use std::io;
use std::time::{Duration, Instant};

use khv_transport::{Event, Interest, Watched};
use nix::sys::socket::Shutdown;

use crate::backlog::Backlog;
use crate::connection::Connection;
use crate::greeting::{self, Line};
use crate::ledger::Ticket;
use crate::packet::{HOST_CID, Kind};
use crate::socket::Socket;
pub use to_guest::{Buffers, Starved, put};
pub use to_host::Payload;

/// Linux's default for `SO_VM_SOCKETS_CONNECT_TIMEOUT`.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);

/// Edges only: a socket whose data has to wait for credit or buffers must not keep us awake.
pub fn interest() -> Interest {
    Interest::READ | Interest::PEER_SHUTDOWN | Interest::EDGE
}

#[derive(Debug)]
pub struct Link {
    pub connection: Connection,
    socket: Watched<Socket>,
    ticket: Ticket,
    made: Instant,
    /// The answer of another guest's daemon, while it is awaited.
    answer: Line,
    backlog: Backlog,
    /// The socket is full, or too full to promise the guest more.
    wants_room: bool,
    /// What is left of a message for which the guest had too few buffers.
    staged: io::Cursor<Vec<u8>>,
    /// No read has found the socket empty since its last event.
    readable: bool,
    /// The last read filled its buffers, so the next one is offered many.
    in_bulk: bool,
    /// The host will add nothing to what is in the socket.
    host_is_done: bool,
    read_shut: bool,
    write_shut: bool,
}

impl Link {
    pub fn new(connection: Connection, socket: Watched<Socket>, ticket: Ticket) -> Self {
        socket.set_queue_size(connection.window());
        Self {
            connection,
            socket,
            ticket,
            made: Instant::now(),
            answer: Line::default(),
            backlog: Backlog::default(),
            wants_room: false,
            staged: io::Cursor::default(),
            readable: true,
            in_bulk: false,
            host_is_done: false,
            read_shut: false,
            write_shut: false,
        }
    }

    pub fn socket(&self) -> &Socket {
        &self.socket
    }

    pub fn on_event(&mut self, event: Event) {
        self.readable |= event.is_readable();
        self.host_is_done |= event.is_peer_shutdown();
        if self.connection.is_awaiting_host() {
            match self.answer.read(&self.socket, self.connection.kind()) {
                Ok(None) => return,
                Ok(Some(line)) if greeting::is_acceptance(&line) => self.connection.host_accepted(),
                _ => self.connection.reset(),
            }
        }
        if event.is_closed() {
            self.on_close();
        } else if event.is_writable() {
            if !std::mem::take(&mut self.wants_room) {
                // Left on until now, as a busy connection soon wants room again.
                self.watch(interest());
            }
            self.flush();
        }
    }

    /// The guest may be hung, so nothing that it does must be needed to free the place.
    fn on_close(&mut self) {
        self.discard();
        if !self.has_staged() && self.socket.is_drained() {
            self.connection.host_left();
        }
        if !self.connection.is_over() {
            self.ticket.depart();
        }
    }

    /// Whether this is a call between guests that its caller has probably given up. Linux tells
    /// nobody when it does.
    pub fn is_overdue(&self, now: Instant) -> bool {
        self.connection.is_unanswered()
            && self.connection.route().far.cid != HOST_CID
            && now - self.made >= CONNECT_TIMEOUT
    }

    /// Sends a line of the handshake, for which a socket always has room.
    pub fn say(&mut self, line: &str) {
        if self.socket.send(line.as_bytes()).is_err() {
            self.discard();
        }
    }

    /// Brings the socket in step with the connection. Call it after every change.
    pub fn settle(&mut self) {
        if self.connection.is_credit_due() && !self.wants_room {
            // Credit is held back until the socket can take all that it allows. A slow host then
            // slows the guest down, and costs us neither a copy nor memory.
            if self.connection.kind() == Kind::Seqpacket || self.socket.has_room() {
                self.connection.renew_credit();
            } else {
                self.wants_room = true;
            }
        }
        if self.wants_room {
            self.watch(interest() | Interest::WRITE);
        }
        if !self.connection.expects_data() && !self.backlog.is_empty() && !self.has_backlog() {
            // A message that will never end.
            self.connection.delivered(self.backlog.len());
            self.backlog = Backlog::default();
        }
        self.ticket.set_buffered(self.backlog.len());
        if self.is_finished() {
            return;
        }
        if self.connection.has_sent_all() && !std::mem::replace(&mut self.write_shut, true) {
            self.socket.shut(Shutdown::Write);
        }
        if !self.connection.takes_data() && !std::mem::replace(&mut self.read_shut, true) {
            self.socket.shut(Shutdown::Read);
            self.staged = io::Cursor::default();
        }
    }

    fn watch(&mut self, interest: Interest) {
        if let Err(error) = self.socket.set_interest(interest) {
            tracing::warn!("cannot watch a connection: {error}");
            self.connection.reset();
            self.discard();
        }
    }

    fn has_backlog(&self) -> bool {
        self.backlog.front(self.connection.kind()).is_some()
    }

    /// Whether there is nothing left to do but close the socket.
    pub fn is_finished(&self) -> bool {
        self.connection.is_over() && !self.has_backlog()
    }

    /// Cuts the link off from the guest and the worker. Only [`Self::flush_orphan`] may follow.
    pub fn orphan(&mut self) {
        self.connection.abandon();
        self.watch(Interest::NONE);
        if self.has_backlog() {
            self.socket.shut(Shutdown::Read);
            // What the kernel holds outlives even this process.
            self.socket.set_queue_size(usize::MAX);
            self.flush_orphan();
        }
    }

    /// Gives the socket what it takes, and tells the ledger, by which an exit sees progress.
    pub fn flush_orphan(&mut self) {
        self.flush();
        self.ticket.set_buffered(self.backlog.len());
    }
}
