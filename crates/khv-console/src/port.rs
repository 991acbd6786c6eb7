//! The bytes on their way between a guest and whoever is attached.

use std::collections::VecDeque;
use std::io::{self, Read};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Mutex, MutexGuard, PoisonError};

use khv_transport::{Reader, Signal};

/// Input beyond this stays with its sender until the guest has taken some.
const INPUT_CAPACITY: usize = 16 << 10;

/// One two-way stream of a [`Console`](crate::Console) or a [`Uart`](crate::Uart).
///
/// The guest's output is always taken, and the latest of it kept. Each reader has a position of its
/// own, counted from the first byte ever written, so a slow one holds nobody up.
#[derive(Debug)]
pub struct Port {
    backlog: usize,
    buffers: Mutex<Buffers>,
    for_host: Signal,
    /// Raised when the device has something new to do.
    pub(crate) for_guest: Signal,
}

#[derive(Debug, Default)]
struct Buffers {
    output: VecDeque<u8>,
    input: VecDeque<u8>,
    totals: Totals,
    /// Saves a system call for each byte while the host has yet to look.
    host_told: bool,
}

/// Bytes that have passed through a [`Port`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Totals {
    /// Written by the guest. This is also the position of the next.
    pub output: u64,
    /// Given to the guest.
    pub input: u64,
}

impl Port {
    /// A port that keeps the last `backlog` bytes of output.
    pub fn new(backlog: usize) -> io::Result<Self> {
        Ok(Self {
            backlog,
            buffers: Mutex::default(),
            for_host: Signal::new()?,
            for_guest: Signal::new()?,
        })
    }

    /// Becomes readable when there is new output, or new room for input.
    pub fn changed(&self) -> BorrowedFd<'_> {
        self.for_host.as_fd()
    }

    /// Quiets [`changed`](Self::changed). Call it before looking at the port.
    pub fn acknowledge(&self) {
        self.for_host.take();
        self.lock().host_told = false;
    }

    /// Appends up to `most` bytes of output to `bytes`, from `position` or else from the oldest
    /// that is kept. Returns the position of the first of them.
    pub fn read_output(&self, position: u64, most: usize, bytes: &mut Vec<u8>) -> u64 {
        let buffers = self.lock();
        let oldest = buffers.totals.output - buffers.output.len() as u64;
        let start = position.clamp(oldest, buffers.totals.output);
        bytes.extend(buffers.output.range((start - oldest) as usize..).take(most));
        start
    }

    /// How much [`write_input`](Self::write_input) would take.
    pub fn input_room(&self) -> usize {
        INPUT_CAPACITY - self.lock().input.len()
    }

    /// Queues input for the guest, and returns how much of it there was room for.
    pub fn write_input(&self, bytes: &[u8]) -> usize {
        let mut buffers = self.lock();
        let count = bytes.len().min(INPUT_CAPACITY - buffers.input.len());
        buffers.input.extend(&bytes[..count]);
        drop(buffers);
        self.for_guest.raise();
        count
    }

    /// The counters.
    pub fn totals(&self) -> Totals {
        self.lock().totals
    }

    /// Takes all of `reader` as output, without reading what would not be kept.
    pub(crate) fn consume(&self, reader: Reader<'_>) -> io::Result<()> {
        let excess = reader.len().saturating_sub(self.backlog);
        if excess > 0 {
            let mut buffers = self.lock();
            buffers.output.clear();
            buffers.totals.output += excess as u64;
        }
        let (mut reader, mut chunk) = (reader.skip(excess), [0; 4096]);
        while !reader.is_empty() {
            let count = reader.read(&mut chunk)?;
            self.push_output(&chunk[..count]);
        }
        Ok(())
    }

    /// Takes output from the guest, in place of the oldest if need be.
    pub(crate) fn push_output(&self, bytes: &[u8]) {
        let mut buffers = self.lock();
        let kept = &bytes[bytes.len().saturating_sub(self.backlog)..];
        let excess = (buffers.output.len() + kept.len()).saturating_sub(self.backlog);
        buffers.output.drain(..excess);
        buffers.output.extend(kept);
        buffers.totals.output += bytes.len() as u64;
        self.tell_host(buffers);
    }

    pub(crate) fn has_input(&self) -> bool {
        !self.lock().input.is_empty()
    }

    /// Shows `deliver` the waiting input. It returns how much the guest took.
    pub(crate) fn pop_input(&self, deliver: impl FnOnce(&[u8]) -> usize) -> usize {
        let mut buffers = self.lock();
        let was_full = buffers.input.len() == INPUT_CAPACITY;
        let count = deliver(buffers.input.make_contiguous());
        buffers.input.drain(..count);
        buffers.totals.input += count as u64;
        if was_full && count > 0 {
            self.tell_host(buffers);
        }
        count
    }

    fn tell_host(&self, mut buffers: MutexGuard<'_, Buffers>) {
        if !std::mem::replace(&mut buffers.host_told, true) {
            drop(buffers);
            self.for_host.raise();
        }
    }

    fn lock(&self) -> MutexGuard<'_, Buffers> {
        self.buffers.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
