//! One reader and writer of a port: a connection, or the pseudo-terminal.

use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use khv_console::Port;
use nix::poll::{PollFd, PollFlags};
use nix::sys::socket::{Shutdown, setsockopt, shutdown, sockopt};

use crate::receipt;

/// Also the most that is repeated after a client has left in the middle.
const CHUNK: usize = 16 << 10;
/// A terminal would answer this again on replay, and the answer would reach the guest as typing.
const CURSOR_QUERY: &[u8] = b"\x1b[6n";

pub struct Client {
    file: File,
    /// Of a pseudo-terminal, the user's end.
    terminal: Option<OwnedFd>,
    /// The position in the port's output of what follows `unsent`.
    position: u64,
    unsent: Vec<u8>,
    /// Output before this position is history, for a terminal.
    history_end: u64,
    /// The position up to which it is known to have read.
    read: u64,
    /// Whether each chunk waits until the last has been read. What a client leaves unread is gone
    /// from the kernel, which does not say how much it was, so it must be one known chunk.
    paced: bool,
    /// Whether it may send more. One that has finished can still watch the answer.
    sends: bool,
    /// Whether it can take more. One that cannot may still send.
    receives: bool,
    /// Whether it closed its socket with output unread.
    left_unread: bool,
}

impl Client {
    /// `file` must not block.
    pub fn new(file: File, terminal: Option<OwnedFd>, port: &Port, position: u64) -> Self {
        // A person wants to see what was on the screen. A program must not get the same data twice.
        let (wanted, history_end) = match port.is_lossless() {
            true => (position, 0),
            false => (0, port.totals().output),
        };
        let position = port.read_output(wanted, 0, &mut Vec::new());
        Self {
            file,
            terminal,
            position,
            unsent: Vec::new(),
            history_end,
            read: position,
            paced: port.is_lossless(),
            sends: true,
            receives: true,
            left_unread: false,
        }
    }

    pub fn is_gone(&self) -> bool {
        !self.sends && !self.receives
    }

    pub fn receives(&self) -> bool {
        self.receives
    }

    /// The position up to which it had read at the last [`check_receipt`](Self::check_receipt).
    pub fn has_read(&self) -> u64 {
        self.read
    }

    /// The descriptors whose wake-ups may mean that it has read.
    pub fn ends(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        // A user who flushes the terminal while changing its modes wakes only that end.
        let terminal = self.terminal.as_ref().map(AsFd::as_fd);
        [self.file.as_fd()].into_iter().chain(terminal)
    }

    /// Finds out whether it has read what it was sent.
    pub fn check_receipt(&mut self) {
        let sent = self.position - self.unsent.len() as u64;
        if self.read == sent || self.left_unread || (self.paced && !self.unsent.is_empty()) {
            return;
        }
        let is_read = match &self.terminal {
            Some(terminal) => Ok(receipt::terminal_is_empty(terminal)),
            None if self.paced => receipt::socket_is_empty(&self.file),
            None => Ok(true),
        };
        match is_read {
            Ok(true) => self.read = sent,
            Ok(false) => {}
            Err(_) => self.left_unread = true,
        }
    }

    /// What to wait for. A hang-up is reported unasked.
    pub fn interest(&self, port: &Port) -> PollFd<'_> {
        let mut flags = PollFlags::empty();
        flags.set(PollFlags::POLLIN, self.sends && port.input_room() > 0);
        flags.set(PollFlags::POLLOUT, self.is_due(port));
        PollFd::new(self.file.as_fd(), flags)
    }

    /// Whether there is output to write to it.
    fn is_due(&self, port: &Port) -> bool {
        let may_refill = !self.paced || self.read == self.position;
        let has_more = may_refill && self.position < port.totals().output;
        self.receives && (has_more || !self.unsent.is_empty())
    }

    /// Moves one chunk each way. Returns how much output the client was too slow for.
    pub fn advance(&mut self, port: &Port, events: PollFlags) -> u64 {
        if events.intersects(PollFlags::POLLHUP | PollFlags::POLLERR) {
            self.receives = false;
            self.take_last_input(port);
        } else if events.contains(PollFlags::POLLIN) {
            let mut chunk = [0; CHUNK];
            if let room @ 1.. = port.input_room().min(CHUNK) {
                let count = self.read(&mut chunk[..room]);
                port.write_input(&chunk[..count]);
            }
        }
        match events.contains(PollFlags::POLLOUT) && self.receives {
            true => self.write(port),
            false => 0,
        }
    }

    /// For the daemon's exit: takes what it has sent, and no more.
    pub fn wind_up(&mut self, port: &Port) {
        if self.terminal.is_none() {
            // This fails only for a client that has left, and then it is moot.
            let _ = shutdown(self.file.as_raw_fd(), Shutdown::Read);
        }
        self.take_last_input(port);
    }

    /// Lets the kernel, which outlives the daemon, hold as much for it as it can. That counts as
    /// read, so it is only for a client that has shown that it stays.
    pub fn hand_over(&mut self) {
        if self.terminal.is_none() {
            let _ = setsockopt(&self.file, sockopt::SndBuf, &(i32::MAX as usize));
            self.paced = false;
        }
    }

    /// Writes until the kernel takes no more, which is later than `poll` says.
    pub fn fill(&mut self, port: &Port) {
        while self.is_due(port) {
            self.write(port);
            if !self.unsent.is_empty() {
                break;
            }
        }
    }

    /// Moves all of its input to the port, so that it need not be kept for the guest's sake.
    fn take_last_input(&mut self, port: &Port) {
        let mut chunk = [0; CHUNK];
        while let count @ 1.. = self.read(&mut chunk) {
            if port.write_last_input(&chunk[..count]) < count {
                tracing::warn!(
                    "dropped the last input of a client, as the guest has {} bytes yet to take",
                    port.waiting().input
                );
                break;
            }
        }
        self.sends = false;
    }

    fn read(&mut self, chunk: &mut [u8]) -> usize {
        let result = self.file.read(chunk);
        let survives = self.survives(&result);
        self.sends &= survives && !matches!(result, Ok(0));
        result.unwrap_or(0)
    }

    fn write(&mut self, port: &Port) -> u64 {
        let missed = if self.unsent.is_empty() {
            self.refill(port)
        } else {
            0
        };
        let result = self.file.write(&self.unsent);
        self.receives = self.survives(&result);
        self.unsent.drain(..result.unwrap_or(0));
        missed
    }

    /// Whether a direction still works after `result`. The kernel reports a reset only once.
    fn survives(&mut self, result: &io::Result<usize>) -> bool {
        let kind = result.as_ref().err().map(io::Error::kind);
        self.left_unread |= kind == Some(ErrorKind::ConnectionReset);
        kind.is_none_or(|kind| kind == ErrorKind::WouldBlock)
    }

    fn refill(&mut self, port: &Port) -> u64 {
        let start = port.read_output(self.position, CHUNK, &mut self.unsent);
        let missed = start - self.position;
        let history = self
            .history_end
            .saturating_sub(start)
            .min(self.unsent.len() as u64) as usize;
        if history == CHUNK {
            // Leave a query that may be cut in two for the next chunk.
            let tail = CHUNK + 1 - CURSOR_QUERY.len();
            let escape = self.unsent[tail..]
                .iter()
                .position(|&byte| byte == CURSOR_QUERY[0]);
            self.unsent.truncate(escape.map_or(CHUNK, |at| tail + at));
        }
        self.position = start + self.unsent.len() as u64;
        if history == 0 {
            return missed;
        }

        let live = self.unsent.split_off(history.min(self.unsent.len()));
        for byte in std::mem::take(&mut self.unsent) {
            self.unsent.push(byte);
            if self.unsent.ends_with(CURSOR_QUERY) {
                self.unsent.truncate(self.unsent.len() - CURSOR_QUERY.len());
            }
        }
        self.unsent.extend(live);
        missed
    }
}
