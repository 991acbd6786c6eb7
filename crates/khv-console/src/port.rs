//! The bytes on their way between a guest and whoever is attached.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Mutex, MutexGuard, PoisonError};

use khv_transport::{Reader, Signal};

use crate::spool::Spool;
use crate::store::Store;

/// Input beyond this stays with its sender until the guest has taken some.
const INPUT_CAPACITY: usize = 16 << 10;
/// The most that Linux writes at once.
const CHUNK: usize = 32 << 10;

/// One two-way stream of a [`Console`](crate::Console) or a [`Uart`](crate::Uart).
///
/// Each reader of its output has a position of its own, counted from the first byte ever written.
#[derive(Debug)]
pub struct Port {
    backlog: usize,
    lossless: bool,
    buffers: Mutex<Buffers>,
    for_host: Signal,
    /// Raised when the device has something new to do.
    pub(crate) for_guest: Signal,
}

#[derive(Debug, Default)]
struct Buffers {
    output: Store,
    input: Store,
    input_given: u64,
    /// The end of the input that was meant for a frontend that has left.
    stale_input: u64,
    /// The input that is on its way to the guest, kept so that it is allocated once.
    offered: Vec<u8>,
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

/// What waits in a [`Port`], in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Waiting {
    /// Output that is kept for readers.
    pub output: usize,
    /// Input that the guest has yet to take.
    pub input: usize,
}

impl Port {
    /// How much more than usual a port keeps in each direction, for a sender that has stopped and
    /// so cannot be made to wait. One buffer of a lossless port's output can have this much.
    pub const RESERVE: usize = 16 << 20;

    /// A port for a terminal. It always takes the guest's output and keeps the last `backlog`
    /// bytes, so a slow reader holds nobody up.
    pub fn new(backlog: usize) -> io::Result<Self> {
        Ok(Self {
            backlog,
            lossless: false,
            buffers: Mutex::default(),
            for_host: Signal::new()?,
            for_guest: Signal::new()?,
        })
    }

    /// A port for data. It keeps output until [`release_output`](Self::release_output), and the
    /// guest waits while that is `backlog` bytes or more.
    ///
    /// Use it only as a named port. Linux spins while a console makes it wait, and a UART cannot.
    pub fn lossless(backlog: usize) -> io::Result<Self> {
        Ok(Self {
            lossless: true,
            ..Self::new(backlog)?
        })
    }

    /// Keeps the output in `file`, starting with what a predecessor left there. Call it before the
    /// port is used. The file is empty whenever nothing waits, and other contents are refused.
    pub fn spool_output(&self, file: File) -> io::Result<()> {
        self.lock().output = Store::spooled(Spool::open(file)?);
        Ok(())
    }

    /// Like [`spool_output`](Self::spool_output), for the input.
    pub fn spool_input(&self, file: File) -> io::Result<()> {
        self.lock().input = Store::spooled(Spool::open(file)?);
        Ok(())
    }

    /// Whether it was made by [`lossless`](Self::lossless).
    pub fn is_lossless(&self) -> bool {
        self.lossless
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
        self.lock().output.read(position, most, bytes)
    }

    /// Forgets the output before `position`, which makes room for more.
    pub fn release_output(&self, position: u64) {
        let mut buffers = self.lock();
        let was_full = buffers.output.len() >= self.backlog;
        buffers.output.release(position);
        buffers.output.shrink(CHUNK);
        if was_full && buffers.output.len() < self.backlog {
            drop(buffers);
            self.for_guest.raise();
        }
    }

    /// How much [`write_input`](Self::write_input) would take.
    pub fn input_room(&self) -> usize {
        INPUT_CAPACITY.saturating_sub(self.lock().input.len())
    }

    /// Queues input for the guest, and returns how much of it there was room for.
    pub fn write_input(&self, bytes: &[u8]) -> usize {
        self.push_input(bytes, INPUT_CAPACITY)
    }

    /// Like [`write_input`](Self::write_input), and may use the [reserve](Self::RESERVE). It is
    /// for what a sender leaves behind.
    pub fn write_last_input(&self, bytes: &[u8]) -> usize {
        self.push_input(bytes, INPUT_CAPACITY + Self::RESERVE)
    }

    fn push_input(&self, bytes: &[u8], limit: usize) -> usize {
        let mut buffers = self.lock();
        let count = bytes.len().min(limit.saturating_sub(buffers.input.len()));
        if count != 0 {
            buffers.input.push(&bytes[..count]);
            drop(buffers);
            self.for_guest.raise();
        }
        count
    }

    /// The counters.
    pub fn totals(&self) -> Totals {
        let buffers = self.lock();
        Totals {
            output: buffers.output.end(),
            input: buffers.input_given,
        }
    }

    /// What it holds now.
    pub fn waiting(&self) -> Waiting {
        let buffers = self.lock();
        Waiting {
            output: buffers.output.len(),
            input: buffers.input.len(),
        }
    }

    /// Whether the guest's next buffer is to be taken. If not, `for_guest` is raised when it is.
    pub(crate) fn wants_output(&self) -> bool {
        !self.lossless || self.lock().output.len() < self.backlog
    }

    /// Whether `count` more bytes of output fit, with the reserve.
    pub(crate) fn can_keep(&self, count: usize) -> bool {
        let limit = self.backlog.saturating_add(Self::RESERVE);
        !self.lossless || count <= Self::RESERVE.min(limit.saturating_sub(self.waiting().output))
    }

    /// Takes all of `reader` as output, without reading what would not be kept.
    pub(crate) fn consume(&self, mut reader: Reader<'_>) -> io::Result<()> {
        let excess = reader.len().saturating_sub(self.backlog);
        if excess > 0 && !self.lossless {
            self.lock().output.skip(excess);
            reader = reader.skip(excess);
        }
        let mut chunk = vec![0; reader.len().min(CHUNK)];
        while !reader.is_empty() {
            let count = reader.read(&mut chunk)?;
            self.push_output(&chunk[..count]);
        }
        Ok(())
    }

    /// Takes output from the guest. Unless the port is lossless, that may displace the oldest.
    pub(crate) fn push_output(&self, mut bytes: &[u8]) {
        let mut buffers = self.lock();
        if !self.lossless {
            let excess = bytes.len().saturating_sub(self.backlog);
            if excess > 0 {
                buffers.output.skip(excess);
                bytes = &bytes[excess..];
            }
            let end = buffers.output.end() + bytes.len() as u64;
            let oldest = end.saturating_sub(self.backlog as u64);
            buffers.output.release(oldest);
        }
        buffers.output.push(bytes);
        self.tell_host(buffers);
    }

    pub(crate) fn has_input(&self) -> bool {
        self.lock().input.len() != 0
    }

    /// Shows `deliver` up to `most` bytes of the waiting input. It returns how many the guest took.
    pub(crate) fn pop_input(&self, most: usize, deliver: impl FnOnce(&[u8]) -> usize) {
        let mut buffers = self.lock();
        let Buffers { input, offered, .. } = &mut *buffers;
        let was_full = input.len() >= INPUT_CAPACITY;
        offered.clear();
        input.read(0, most.min(INPUT_CAPACITY), offered);
        let count = deliver(offered) as u64;
        input.release(input.start() + count);
        input.shrink(INPUT_CAPACITY);
        buffers.input_given += count;
        if was_full && buffers.input.len() < INPUT_CAPACITY {
            self.tell_host(buffers);
        }
    }

    /// Keeps one frontend's input, which may be a password, from the next.
    ///
    /// It is dropped only when the next one comes: a daemon that exits sees its frontend leave too,
    /// and its successor serves the same guest.
    pub(crate) fn frontend_changed(&self, present: bool) {
        let mut buffers = self.lock();
        let (start, stale) = (buffers.input.start(), buffers.stale_input);
        if !present {
            buffers.stale_input = buffers.input.end();
        } else if stale > start {
            buffers.input.release(stale);
            self.tell_host(buffers);
            let count = stale - start;
            tracing::warn!("dropped {count} bytes of input that the last frontend did not take");
        }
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
