//! The ways of getting a request's bytes to and from storage. Each queue has an engine of its own.

mod blocking;
mod mapped;
mod setup;
mod uring;

use std::os::fd::BorrowedFd;
use std::{fmt, io};

pub(crate) use blocking::{Blocking, Store};
pub(crate) use mapped::Mapped;
pub(crate) use setup::Engines;
pub(crate) use uring::Uring;

use crate::buffers::Buffers;

/// How many requests of one queue can be under way. The rest wait in the ring.
pub(crate) const DEPTH: usize = 256;

/// Names a request that is under way. It is below [`DEPTH`].
pub(crate) type Tag = u8;

/// An operation on bytes that lie within the disk.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Command {
    pub action: Action,
    pub offset: u64,
    pub len: u64,
    /// Flush before reporting success.
    pub durable: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Action {
    Read,
    Write,
    Flush,
    Discard,
    Zero { may_free: bool },
}

impl Command {
    pub const FLUSH: Self = Self {
        action: Action::Flush,
        offset: 0,
        len: 0,
        durable: true,
    };
}

impl fmt::Display for Command {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let verb = match self.action {
            Action::Read => "read",
            Action::Write => "write",
            Action::Flush => return f.write_str("flush"),
            Action::Discard => "discard",
            Action::Zero { .. } => "zero",
        };
        write!(f, "{verb} {} bytes at offset {}", self.len, self.offset)
    }
}

pub(crate) trait IoEngine: Send {
    /// Returns the outcome, or `None` if [`Self::poll`] will report it.
    ///
    /// # Safety
    ///
    /// The memory of `data` must stay valid until the outcome is known.
    unsafe fn start(&mut self, tag: Tag, command: Command, data: Buffers)
    -> Option<io::Result<()>>;

    /// Hands what was started to the storage, if that takes no waiting.
    fn submit(&mut self) {}

    /// Hands what was started to the storage, and reports what has finished.
    fn poll(&mut self, finished: &mut dyn FnMut(Tag, io::Result<()>));

    /// Whether `poll` has something to do. It makes no system call.
    fn is_ready(&mut self) -> bool {
        false
    }

    /// Sleeps until `poll` may have something to report. A request must be under way.
    fn wait(&mut self) {}

    /// Becomes readable when `poll` has something to report.
    fn completions(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    /// Keeps `file` open for as long as any request can outlive the process.
    fn hold_open(&mut self, _file: Option<BorrowedFd>) -> io::Result<()> {
        Ok(())
    }
}

/// `io::Error` is not `Clone`, and one flush answers several requests.
fn share(result: &io::Result<()>) -> io::Result<()> {
    match result {
        Ok(()) => Ok(()),
        Err(error) => Err(io::Error::new(error.kind(), error.to_string())),
    }
}
