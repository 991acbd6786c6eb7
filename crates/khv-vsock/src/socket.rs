//! The host's end of a connection. Nothing here blocks or raises SIGPIPE.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use khv_client::sys;
use khv_transport::{MAX_SEGMENTS, Reader, Writer};
use nix::Result;
use nix::errno::Errno;
use nix::libc;
use nix::libc::{iovec, msghdr};
use nix::poll::PollFlags;
use nix::sys::socket::{
    self as net, AddressFamily, MsgFlags, Shutdown, SockFlag, SockType, UnixAddr, sockopt,
};

use crate::packet::Kind;

const FLAGS: SockFlag = SockFlag::SOCK_CLOEXEC.union(SockFlag::SOCK_NONBLOCK);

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
            Ok(net::connect(socket.as_raw_fd(), &UnixAddr::new(path)?)?)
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
            Kind::Stream => SockType::Stream,
            Kind::Seqpacket => SockType::SeqPacket,
        };
        let socket = net::socket(AddressFamily::Unix, kind, FLAGS, None)?;
        connector.0(socket.as_fd(), path)?;
        Ok(Self(socket))
    }

    pub fn accept(listener: impl AsFd) -> Result<Self> {
        let accepted = net::accept4(listener.as_fd().as_raw_fd(), FLAGS)?;
        // SAFETY: the descriptor is new.
        Ok(Self(unsafe { OwnedFd::from_raw_fd(accepted) }))
    }

    /// Asks the kernel to queue twice `bytes` for the host. It goes as far as `wmem_max` allows.
    pub fn set_queue_size(&self, bytes: usize) {
        let _ = net::setsockopt(self, sockopt::SndBuf, &bytes.min(i32::MAX as usize));
    }

    /// Whether three quarters of the kernel's queue are free, which is what writable means for a
    /// Unix socket.
    pub fn has_room(&self) -> bool {
        !sys::poll_one(self, PollFlags::POLLOUT, Some(Duration::ZERO)).is_empty()
    }

    /// Whether the host has closed its end, as opposed to shutting down one direction.
    pub fn is_closed(&self) -> bool {
        !sys::poll_one(self, PollFlags::empty(), Some(Duration::ZERO)).is_empty()
    }

    pub fn shut(&self, how: Shutdown) {
        // A Unix socket refuses this only if it is not connected, and then it is moot.
        let _ = net::shutdown(self.0.as_raw_fd(), how);
    }

    pub fn send(&self, bytes: &[u8]) -> Result<usize> {
        net::send(self.0.as_raw_fd(), bytes, MsgFlags::MSG_NOSIGNAL)
    }

    /// Sends from guest memory. Says `TOOBIG`, and sends nothing, if there are too many pieces.
    pub fn send_from<'a>(
        &self,
        payloads: impl Iterator<Item = Reader<'a>>,
        vectors: &mut Vectors,
    ) -> Result<usize> {
        vectors.fill(payloads.flat_map(|payload| payload.iovecs()));
        if vectors.0.len() > MAX_SEGMENTS {
            return Err(Errno::E2BIG);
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
        past_reset(|| net::recv(self.0.as_raw_fd(), &mut *buffer, MsgFlags::MSG_TRUNC))
    }

    /// Like [`receive`](Self::receive), but leaves the bytes where they are.
    pub fn peek(&self, buffer: &mut [u8]) -> Result<usize> {
        past_reset(|| {
            net::recv(
                self.0.as_raw_fd(),
                &mut *buffer,
                MsgFlags::MSG_TRUNC | MsgFlags::MSG_PEEK,
            )
        })
    }

    /// Whether no byte is waiting to be received.
    pub fn is_drained(&self) -> bool {
        sys::ioctl_fionread(self).unwrap_or(0) == 0
    }
}

/// A peer that closed with bytes unread is reported once, even ahead of messages that it sent.
fn past_reset(mut receive: impl FnMut() -> Result<usize>) -> Result<usize> {
    match receive() {
        Err(Errno::ECONNRESET) => receive(),
        result => result,
    }
}

fn outcome(returned: isize) -> Result<usize> {
    Errno::result(returned).map(|count| count as usize)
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
