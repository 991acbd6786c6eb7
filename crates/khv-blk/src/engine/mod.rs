//! The ways of getting a request's bytes to and from storage.
//!
//! All queues share the `storage`, on which every call blocks. Each queue has a `dispatch`er, which
//! picks the thread or the `uring` that carries a task out.

mod dispatch;
mod flusher;
mod helpers;
mod rings;
mod setup;
mod storage;
mod uring;

use std::io;

pub(crate) use dispatch::{Dispatcher, Started};
pub(crate) use setup::{Engines, Seat};
pub(crate) use storage::{Storage, Store};

use crate::buffers::Buffers;
use crate::command::Command;
use nix::libc;

/// How many requests of one queue can be unfinished. The rest wait in the ring. It is the size of
/// QEMU's largest ring, so that writes which wait cannot keep a read out.
pub(crate) const DEPTH: usize = 1024;

/// Names a task that is under way.
type Tag = usize;

/// A command with its data, for any thread to carry out.
#[derive(Clone, Copy)]
pub(crate) struct Task {
    pub command: Command,
    vectors: *const [libc::iovec],
}

// SAFETY: the vectors point to guest memory, which belongs to no thread.
unsafe impl Send for Task {}

impl Task {
    pub const FLUSH: Self = Self {
        command: Command::FLUSH,
        vectors: &[],
    };

    /// # Safety
    ///
    /// The array, and the memory that it describes, must stay valid while any copy of the task is
    /// used, and until whoever was given one has reported its outcome.
    pub unsafe fn new(command: Command, vectors: &[libc::iovec]) -> Self {
        Self { command, vectors }
    }

    #[inline]
    fn vectors(&self) -> &[libc::iovec] {
        // SAFETY: by the contract of `new`.
        unsafe { &*self.vectors }
    }

    #[inline]
    pub fn data(&self) -> Buffers<'_> {
        // SAFETY: by the contract of `new`.
        unsafe { Buffers::new(self.vectors()) }
    }
}

/// Whether the same call can succeed once someone has made room.
pub(crate) fn is_full(error: &io::Error) -> bool {
    use io::ErrorKind::{FileTooLarge, QuotaExceeded, StorageFull};
    matches!(error.kind(), StorageFull | QuotaExceeded | FileTooLarge)
}
