//! Learning that a client has read what it was sent, which `poll` does not tell.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use khv_client::sys;
use nix::libc;
use nix::poll::PollFlags;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use nix::sys::socket::{getsockopt, sockopt};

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
    match getsockopt(&socket, sockopt::SocketError)? {
        0 => Ok(queued < LESS_THAN_A_BUFFER),
        error => Err(io::Error::from_raw_os_error(error)),
    }
}

/// Whether nothing waits to be read at the user's end of a pseudo-terminal. Unlike `FIONREAD`,
/// `poll` waits for bytes that are still on their way there.
pub fn terminal_is_empty(terminal: &OwnedFd) -> bool {
    sys::poll_one(terminal, PollFlags::POLLIN, Some(std::time::Duration::ZERO)).is_empty()
}

/// Becomes readable when a client reads. The kernel wakes a writer each time, even one that had
/// room already, and an edge-triggered epoll set passes that on.
pub struct Receipts(Epoll);

impl Receipts {
    pub fn new() -> io::Result<Self> {
        Ok(Self(Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?))
    }

    /// Watches `end` until it is closed.
    pub fn watch(&self, end: BorrowedFd<'_>) -> io::Result<()> {
        let edges = EpollFlags::EPOLLOUT | EpollFlags::EPOLLET;
        Ok(self.0.add(end, EpollEvent::new(edges, 0))?)
    }

    /// Quiets it. Call this before looking at the clients.
    pub fn acknowledge(&self) {
        // After an error it is still readable, and this is called again.
        let _ = self
            .0
            .wait(&mut [EpollEvent::empty(); 32], EpollTimeout::ZERO);
    }
}

impl AsFd for Receipts {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.0.as_fd()
    }
}
