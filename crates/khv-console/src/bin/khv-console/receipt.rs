//! Learning that a client has read what it was sent, which `poll` does not tell.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

/// `SIOCOUTQ` counts the kernel's bookkeeping, so one unread byte shows as hundreds. A buffer that
/// is being freed still shows as 1 while it wakes its sender.
const LESS_THAN_A_BUFFER: libc::c_int = 64;

/// Whether the peer has read all that was sent. Fails if it has closed its end before it had.
pub fn socket_is_empty(socket: impl AsFd) -> io::Result<bool> {
    let mut queued: libc::c_int = 0;
    // SAFETY: `SIOCOUTQ`, which has this number, writes one `int`.
    if unsafe { libc::ioctl(socket.as_fd().as_raw_fd(), libc::TIOCOUTQ, &raw mut queued) } != 0 {
        return Err(io::Error::last_os_error());
    }
    // In this order, since a close sets the error first and then empties the queue.
    rustix::net::sockopt::socket_error(socket)??;
    Ok(queued < LESS_THAN_A_BUFFER)
}

/// Whether nothing waits to be read at the user's end of a pseudo-terminal. Unlike `FIONREAD`,
/// `poll` waits for bytes that are still on their way there.
pub fn terminal_is_empty(terminal: &OwnedFd) -> bool {
    let mut fds = [PollFd::new(terminal, PollFlags::IN)];
    poll(&mut fds, Some(&Timespec::default())) == Ok(0)
}

/// Becomes readable when a client reads. The kernel wakes a writer each time, even one that had
/// room already, and an edge-triggered epoll set passes that on.
pub struct Receipts(OwnedFd);

impl Receipts {
    pub fn new() -> io::Result<Self> {
        Ok(Self(epoll::create(CreateFlags::CLOEXEC)?))
    }

    /// Watches `end` until it is closed.
    pub fn watch(&self, end: BorrowedFd<'_>) -> io::Result<()> {
        let edges = EventFlags::OUT | EventFlags::ET;
        Ok(epoll::add(&self.0, end, EventData::new_u64(0), edges)?)
    }

    /// Quiets it. Call this before looking at the clients.
    pub fn acknowledge(&self) {
        let mut events = [const { MaybeUninit::uninit() }; 32];
        // After an error it is still readable, and this is called again.
        let _ = epoll::wait(&self.0, &mut events, Some(&Timespec::default()));
    }
}

impl AsFd for Receipts {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
