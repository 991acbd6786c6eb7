//! One reader and writer of a port: a connection, or the pseudo-terminal.

use std::fs::File;
use std::io::{ErrorKind, Read, Write};

use khv_console::Port;
use rustix::event::{PollFd, PollFlags};

const CHUNK: usize = 16 << 10;
/// A terminal would answer this again on replay, and the answer would reach the guest as typing.
const CURSOR_QUERY: &[u8] = b"\x1b[6n";

pub struct Client {
    file: File,
    /// The position in the port's output of what follows `unsent`.
    position: u64,
    unsent: Vec<u8>,
    /// Output before this position is history, for a terminal.
    history_end: u64,
    /// Whether it may send more. One that has finished can still watch the answer.
    sends: bool,
    /// Whether it can take more. One that has left may still have input waiting.
    receives: bool,
}

impl Client {
    /// `file` must not block.
    pub fn new(file: File, position: u64, history_end: u64) -> Self {
        Self {
            file,
            position,
            unsent: Vec::new(),
            history_end,
            sends: true,
            receives: true,
        }
    }

    pub fn is_gone(&self) -> bool {
        !self.sends && !self.receives
    }

    /// Whether it is kept only for what it may have sent before it left.
    pub fn has_left(&self) -> bool {
        !self.receives
    }

    /// The position up to which it has been sent output.
    pub fn sent(&self) -> u64 {
        self.position - self.unsent.len() as u64
    }

    /// What to wait for, if anything.
    pub fn interest(&self, port: &Port) -> Option<PollFd<'_>> {
        let behind = !self.unsent.is_empty() || self.position < port.totals().output;
        let mut flags = PollFlags::empty();
        flags.set(PollFlags::IN, self.sends && port.input_room() > 0);
        flags.set(PollFlags::OUT, self.receives && behind);
        // A hang-up is reported unasked, and for ever.
        (self.receives || !flags.is_empty()).then(|| PollFd::new(&self.file, flags))
    }

    /// Moves one chunk each way. Returns how much output the client was too slow for.
    pub fn advance(&mut self, port: &Port, events: PollFlags) -> u64 {
        let hung_up = events.intersects(PollFlags::HUP | PollFlags::ERR);
        self.receives &= !hung_up;
        if self.sends && (hung_up || events.contains(PollFlags::IN)) {
            self.read(port);
        }
        if self.receives && events.contains(PollFlags::OUT) {
            self.write(port)
        } else {
            0
        }
    }

    fn read(&mut self, port: &Port) {
        let mut chunk = [0; CHUNK];
        let room = port.input_room().min(CHUNK);
        if room == 0 {
            return;
        }
        match self.file.read(&mut chunk[..room]) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            Ok(0) | Err(_) => self.sends = false,
            Ok(count) => _ = port.write_input(&chunk[..count]),
        }
    }

    fn write(&mut self, port: &Port) -> u64 {
        let missed = if self.unsent.is_empty() {
            self.refill(port)
        } else {
            0
        };
        match self.file.write(&self.unsent) {
            Ok(count) => _ = self.unsent.drain(..count),
            Err(error) => self.receives = error.kind() == ErrorKind::WouldBlock,
        }
        missed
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
