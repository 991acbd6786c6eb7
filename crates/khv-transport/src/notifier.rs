//! Writing to a frontend's call and error descriptors, which it can make block.
//!
//! A frontend shares a descriptor's flags with us, and some sleep in a blocking read of it, so the
//! flags are not ours to change. A write to a descriptor that is full then sleeps too. Checking
//! first would cost every interrupt a system call, and could still lose a race. So the worker only
//! counts its writes, and the control plane interrupts one that has not ended with a signal.

use std::cell::Cell;
use std::os::unix::thread::JoinHandleExt;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::JoinHandle;
use std::time::Duration;

use nix::errno::Errno;
use nix::fcntl::{F_GETFL, fcntl};
use nix::libc;
use nix::poll::PollFlags;
use nix::sys::pthread::pthread_kill;
use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction};

use crate::EventFd;
use crate::signal::{borrow, wait_until_ready};

/// Counts the starts and the ends of one worker's writes, so it is odd during one.
#[derive(Clone, Debug, Default)]
pub(crate) struct Writes(Arc<AtomicU64>);

impl Writes {
    /// Interrupts `worker` if it is in the same write as at the last look, whose count is `seen`.
    pub fn rescue(&self, worker: &JoinHandle<()>, seen: &Cell<u64>) {
        extern "C" fn ignore(_: libc::c_int) {}

        let count = self.0.load(Relaxed);
        if seen.replace(count) != count || count.is_multiple_of(2) {
            return;
        }
        // Nothing else has a use for SIGURG, and without SA_RESTART it ends the write.
        let action = SigAction::new(
            SigHandler::Handler(ignore),
            SaFlags::empty(),
            SigSet::empty(),
        );
        // SAFETY: the handler does nothing.
        let _ = unsafe { sigaction(Signal::SIGURG, &action) };
        let _ = pthread_kill(worker.as_pthread_t(), Signal::SIGURG);
    }
}

/// Whether a write to `fd` would wait while it is full.
pub(crate) fn blocks(fd: &EventFd) -> bool {
    fcntl(borrow(fd), F_GETFL).is_ok_and(|flags| flags & libc::O_NONBLOCK == 0)
}

/// A descriptor that a worker signals.
#[derive(Debug)]
pub(crate) struct Notifier {
    fd: EventFd,
    writes: Writes,
    /// A write has had to be interrupted.
    suspect: Cell<bool>,
    /// It came without `O_NONBLOCK`.
    blocking: bool,
}

impl Notifier {
    pub fn new(fd: EventFd, writes: &Writes) -> Self {
        Self {
            blocking: blocks(&fd),
            fd,
            writes: writes.clone(),
            suspect: Cell::new(false),
        }
    }

    /// Whether a write could wait, as far as is known.
    pub fn may_block(&self) -> bool {
        self.blocking || self.suspect.get()
    }

    /// Nothing is lost at a descriptor that is full: it has been signalled already.
    #[inline]
    pub fn notify(&self) {
        if self.suspect.get() && !self.has_room() {
            return;
        }
        let count = self.writes.0.load(Relaxed);
        self.writes.0.store(count + 1, Relaxed);
        let written = nix::unistd::write(borrow(&self.fd), &1u64.to_ne_bytes());
        self.writes.0.store(count + 2, Relaxed);
        if written == Err(Errno::EINTR) {
            self.suspect.set(true);
        }
    }

    #[cold]
    fn has_room(&self) -> bool {
        let fds = [Some((borrow(&self.fd), PollFlags::POLLOUT))];
        wait_until_ready(fds, Some(Duration::ZERO)).is_ok_and(|[room]| room)
    }
}
