//! The host's end of a connection. Nothing here blocks or raises SIGPIPE.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::path::Path;
use std::sync::Arc;
use std::{fmt, io};

use khv_transport::{MAX_SEGMENTS, Reader, Writer};
use libc::{iovec, msghdr};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, Result};
use rustix::net::{
    self, AddressFamily, RecvFlags, SendFlags, Shutdown, SocketAddrUnix, SocketFlags, SocketType,
};

use crate::packet::Kind;

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

#[derive(Debug)]
pub struct Socket(OwnedFd);

/// Room for the array of a vectored call, kept so that it is allocated once.
#[derive(Debug, Default)]
pub struct Vectors(Vec<iovec>);

type Connect = dyn Fn(BorrowedFd<'_>, &Path) -> io::Result<()> + Send + Sync;

/// What connects a socket to a path.
#[derive(Clone)]
pub struct Connector(pub Arc<Connect>);

impl Default for Connector {
    fn default() -> Self {
        Self(Arc::new(|socket, path| {
            Ok(net::connect(socket, &SocketAddrUnix::new(path)?)?)
        }))
    }
}

impl fmt::Debug for Connector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Connector").finish_non_exhaustive()
    }
}

impl Socket {
    /// Fails at once if the listener's queue is full.
    pub fn connect(connector: &Connector, path: &Path, kind: Kind) -> io::Result<Self> {
        let kind = match kind {
            Kind::Stream => SocketType::STREAM,
            Kind::Seqpacket => SocketType::SEQPACKET,
        };
        let socket = net::socket_with(AddressFamily::UNIX, kind, FLAGS, None)?;
        connector.0(socket.as_fd(), path)?;
        Ok(Self(socket))
    }

    pub fn accept(listener: impl AsFd) -> Result<Self> {
        net::accept_with(listener, FLAGS).map(Self)
    }

    /// Asks the kernel to queue twice `bytes` for the host. It goes as far as `wmem_max` allows.
    pub fn set_queue_size(&self, bytes: usize) {
        let _ = net::sockopt::set_socket_send_buffer_size(self, bytes.min(i32::MAX as usize));
    }

    /// Whether three quarters of the kernel's queue are free, which is what writable means for a
    /// Unix socket.
    pub fn has_room(&self) -> bool {
        let mut fds = [PollFd::new(self, PollFlags::OUT)];
        poll(&mut fds, Some(&Timespec::default())) != Ok(0)
    }

    /// Whether the host has closed its end, as opposed to shutting down one direction.
    pub fn is_closed(&self) -> bool {
        let mut fds = [PollFd::new(self, PollFlags::empty())];
        poll(&mut fds, Some(&Timespec::default())) == Ok(1)
    }

    pub fn shut(&self, how: Shutdown) {
        // A Unix socket refuses this only if it is not connected, and then it is moot.
        let _ = net::shutdown(self, how);
    }

    pub fn send(&self, bytes: &[u8]) -> Result<usize> {
        net::send(self, bytes, SendFlags::NOSIGNAL)
    }

    /// Sends from guest memory. Says `TOOBIG`, and sends nothing, if there are too many pieces.
    pub fn send_from<'a>(
        &self,
        payloads: impl Iterator<Item = Reader<'a>>,
        vectors: &mut Vectors,
    ) -> Result<usize> {
        vectors.fill(payloads.flat_map(|payload| payload.iovecs()));
        if vectors.0.len() > MAX_SEGMENTS {
            return Err(Errno::TOOBIG);
        }
        let fd = self.0.as_raw_fd();
        // SAFETY: the array describes guest memory, which stays mapped for `'a`.
        outcome(unsafe { libc::sendmsg(fd, &vectors.message(), libc::MSG_NOSIGNAL) })
    }

    /// Receives into guest memory, in at most [`MAX_SEGMENTS`] pieces.
    pub fn receive_into<'a>(
        &self,
        buffers: impl Iterator<Item = Writer<'a>>,
        vectors: &mut Vectors,
    ) -> Result<usize> {
        vectors.fill(buffers.flat_map(|buffer| buffer.iovecs()));
        past_reset(|| {
            // SAFETY: as in `send_from`, and the guest offered that memory for writing.
            outcome(unsafe { libc::recvmsg(self.0.as_raw_fd(), &mut vectors.message(), 0) })
        })
    }

    /// Returns how many bytes were taken: for a message, its whole length, even if `buffer` is short.
    pub fn receive(&self, buffer: &mut [u8]) -> Result<usize> {
        past_reset(|| Ok(net::recv(self, &mut *buffer, RecvFlags::TRUNC)?.1))
    }

    /// Like [`receive`](Self::receive), but leaves the bytes where they are.
    pub fn peek(&self, buffer: &mut [u8]) -> Result<usize> {
        past_reset(|| Ok(net::recv(self, &mut *buffer, RecvFlags::TRUNC | RecvFlags::PEEK)?.1))
    }

    /// Whether no byte is waiting to be received.
    pub fn is_drained(&self) -> bool {
        rustix::io::ioctl_fionread(self).unwrap_or(0) == 0
    }
}

/// A peer that closed with bytes unread is reported once, even ahead of messages that it sent.
fn past_reset(mut receive: impl FnMut() -> Result<usize>) -> Result<usize> {
    match receive() {
        Err(Errno::CONNRESET) => receive(),
        result => result,
    }
}

fn outcome(returned: isize) -> Result<usize> {
    let errno = |_| Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::IO);
    usize::try_from(returned).map_err(errno)
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Vectors {
    fn fill(&mut self, pieces: impl Iterator<Item = iovec>) {
        self.0.clear();
        self.0.extend(pieces.take(MAX_SEGMENTS + 1));
    }

    fn message(&mut self) -> msghdr {
        // SAFETY: zeros are a message with no address, data or control information.
        let mut message: msghdr = unsafe { std::mem::zeroed() };
        message.msg_iov = self.0.as_mut_ptr();
        message.msg_iovlen = self.0.len() as _;
        message
    }
}
