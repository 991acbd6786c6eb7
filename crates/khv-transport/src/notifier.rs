//! Writing to a frontend's call and error descriptors, which it can make block.
//!
//! A frontend shares a descriptor's flags with us, and some sleep in a blocking read of it, so the
//! flags are not ours to change. A write to a descriptor that is full then sleeps too. Checking
//! first would cost every interrupt a system call, and could still lose a race. So a writer only
//! counts its writes, and the control plane interrupts one that has not ended with a signal.

use std::cell::Cell;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicI32, AtomicU64};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::Duration;

use nix::errno::Errno;
use nix::fcntl::{F_GETFL, fcntl};
use nix::libc;
use nix::poll::PollFlags;
use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction};
use nix::unistd::{getpid, gettid};

use crate::EventFd;
use crate::signal::{borrow, wait_until_ready};

/// The writes to the descriptors of one worker's queues.
#[derive(Debug, Default)]
pub(crate) struct Writes(Mutex<Vec<Weak<Progress>>>);

impl Writes {
    fn lock(&self) -> MutexGuard<'_, Vec<Weak<Progress>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn add(&self) -> Arc<Progress> {
        let (mut all, new) = (self.lock(), Arc::default());
        all.retain(|old| old.strong_count() != 0);
        all.push(Arc::downgrade(&new));
        new
    }

    /// Interrupts each thread that is in the same write as at the last call.
    pub fn rescue(&self) {
        (self.lock().iter().filter_map(Weak::upgrade)).for_each(|progress| progress.rescue());
    }
}

/// The writes to one descriptor.
#[derive(Debug, Default)]
struct Progress {
    /// Their starts and ends, so it is odd during one.
    count: AtomicU64,
    /// The count at the last look.
    seen: AtomicU64,
    /// The thread that made the last. It is not the worker's if the queue has been lent.
    thread: AtomicI32,
}

impl Progress {
    fn rescue(&self) {
        extern "C" fn ignore(_: libc::c_int) {}

        let count = self.count.load(Relaxed);
        if self.seen.swap(count, Relaxed) != count || count.is_multiple_of(2) {
            return;
        }
        // Nothing else has a use for SIGURG, and without SA_RESTART it ends the write.
        let action = SigAction::new(
            SigHandler::Handler(ignore),
            SaFlags::empty(),
            SigSet::empty(),
        );
        let (process, thread) = (getpid().as_raw(), self.thread.load(Relaxed));
        // SAFETY: the handler does nothing. Unlike `pthread_kill`, `tgkill` may be given a thread
        // that has ended.
        unsafe {
            let _ = sigaction(Signal::SIGURG, &action);
            libc::syscall(libc::SYS_tgkill, process, thread, libc::SIGURG);
        }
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
    progress: Arc<Progress>,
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
            progress: writes.add(),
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
        thread_local!(static THREAD: i32 = gettid().as_raw());

        if self.suspect.get() && !self.has_room() {
            return;
        }
        let count = self.progress.count.load(Relaxed);
        self.progress.thread.store(THREAD.with(|id| *id), Relaxed);
        self.progress.count.store(count + 1, Relaxed);
        let written = nix::unistd::write(borrow(&self.fd), &1u64.to_ne_bytes());
        self.progress.count.store(count + 2, Relaxed);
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
