//! Bytes that credit promised to take, and that the host's socket has not taken yet.

use std::collections::VecDeque;
use std::io::{self, Read};

use crate::packet::Kind;

/// It has no memory while it is empty.
#[derive(Debug, Default)]
pub struct Backlog {
    bytes: Vec<u8>,
    start: usize,
    /// The length of each whole message.
    messages: VecDeque<u32>,
    /// The length of the message that follows those, and has not ended.
    unfinished: usize,
}

impl Backlog {
    pub fn len(&self) -> usize {
        self.bytes.len() - self.start
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    pub fn unfinished(&self) -> usize {
        self.unfinished
    }

    /// Appends `len` bytes of `source`. The memory grows no further than to `window`, which
    /// credit keeps the contents within.
    pub fn push(&mut self, mut source: impl Read, len: usize, window: usize) -> io::Result<()> {
        if self.bytes.len() + len > self.bytes.capacity() {
            self.bytes.drain(..std::mem::take(&mut self.start));
            let needed = self.bytes.len() + len;
            let capacity = needed.next_power_of_two().min(window).max(needed);
            self.bytes.reserve_exact(capacity - self.bytes.len());
        }
        let end = self.bytes.len();
        self.bytes.resize(end + len, 0);
        let read = source.read_exact(&mut self.bytes[end..]);
        match read {
            Ok(()) => self.unfinished += len,
            Err(_) => self.bytes.truncate(end),
        }
        read
    }

    /// An empty message is dropped: it costs no credit, and the host would take it for the end.
    pub fn end_message(&mut self) {
        if self.unfinished != 0 {
            let len = std::mem::take(&mut self.unfinished);
            self.messages.push_back(len as u32);
        }
    }

    /// What to send next, if anything.
    pub fn front(&self, kind: Kind) -> Option<&[u8]> {
        let len = match kind {
            Kind::Stream => self.len(),
            Kind::Seqpacket => *self.messages.front()? as usize,
        };
        (len != 0).then(|| &self.bytes[self.start..][..len])
    }

    /// Removes the first message, or the first `len` bytes of a stream.
    pub fn consume(&mut self, len: usize) {
        if self.messages.pop_front().is_none() {
            self.unfinished -= len;
        }
        self.start += len;
        if self.is_empty() {
            *self = Self::default();
        }
    }
}
