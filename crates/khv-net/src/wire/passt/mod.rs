//! passt, which turns a guest's frames into ordinary sockets and needs no privilege.
//!
//! Each frame crosses a stream socket behind its length, as four bytes in network order.

mod connections;
mod launch;
mod orphans;
mod packet;
mod resolver;

use std::collections::VecDeque;
use std::ffi::OsString;
use std::io::{self, ErrorKind, Read};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use khv_transport::Reader;
use nix::poll::PollFlags;
use nix::sys::socket::{MsgFlags, send};

use super::frame::MOST_DISCARDED;
use super::ready::is_ready;
use crate::Result;
use crate::lock::lock;
use connections::Connections;
use packet::Packet;
use resolver::StandIns;

const PREFIX: usize = 4;
/// The longest frame that passt sends or takes.
const LONGEST: usize = 65535;

/// Whether a guest reaches the services that listen on the host's loopback addresses.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Loopback {
    Closed,
    Open,
}

/// The buffers outlive each handler, as a stream must never be left in the middle of a frame.
#[derive(Debug)]
pub(super) struct Passt {
    socket: UnixStream,
    loopback: Loopback,
    stand_ins: StandIns,
    connections: Mutex<Connections>,
    inbox: Mutex<Inbox>,
    /// What the socket has yet to take of the last frame.
    outbox: Mutex<Vec<u8>>,
}

#[derive(Debug, Default)]
struct Inbox {
    bytes: VecDeque<u8>,
    /// The frame that they begin with is to be discarded, once the rest of it has come.
    unwanted: bool,
}

impl Passt {
    pub fn start(mtu: Option<u16>, loopback: Loopback, arguments: &[OsString]) -> Result<Self> {
        let mut ours = Vec::from_iter(mtu.map(|mtu| format!("--mtu={mtu}")));
        let mut stand_ins = StandIns::default();
        if loopback == Loopback::Closed {
            let resolv_conf = std::fs::read("/etc/resolv.conf").unwrap_or_default();
            stand_ins = StandIns::choose(&String::from_utf8_lossy(&resolv_conf), arguments);
            // Without this, passt shows the host's loopback at the gateway's address.
            ours.push("--no-map-gw".into());
            ours.extend(stand_ins.arguments());
        }
        Ok(Self {
            socket: launch::launch(&ours, arguments)?,
            loopback,
            stand_ins,
            connections: Mutex::default(),
            inbox: Mutex::default(),
            outbox: Mutex::default(),
        })
    }

    pub fn is_running(&self) -> bool {
        !is_ready(
            self,
            PollFlags::from_bits_retain(nix::libc::POLLRDHUP),
            Duration::ZERO,
        )
    }

    pub fn send(&self, mut frame: Reader) -> io::Result<()> {
        if frame.len() > LONGEST {
            return Err(ErrorKind::InvalidInput.into());
        }
        let mut outbox = lock(&self.outbox);
        self.push(&mut outbox)?;
        outbox.extend((frame.len() as u32).to_be_bytes());
        outbox.resize(PREFIX + frame.len(), 0);
        frame
            .read_exact(&mut outbox[PREFIX..])
            .and_then(|()| self.check(&outbox[PREFIX..]))
            .inspect_err(|_| outbox.clear())?;
        match self.push(&mut outbox) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(()),
            result => result,
        }
    }

    /// Looks at our copy of a frame, which the guest cannot change any more.
    fn check(&self, frame: &[u8]) -> io::Result<()> {
        let Some(packet) = Packet::parse(frame) else {
            return Ok(());
        };
        // passt connects to whatever address a guest writes, and refuses only some of these.
        if self.loopback == Loopback::Closed && packet.is_for_loopback() {
            return Err(io::Error::other(format!(
                "{} is the host's loopback, which only --host-loopback opens",
                packet.destination
            )));
        }
        lock(&self.connections).sent(&packet);
        Ok(())
    }

    /// Whether nothing is left to send.
    pub fn flush(&self) -> bool {
        let mut outbox = lock(&self.outbox);
        let _ = self.push(&mut outbox);
        outbox.is_empty()
    }

    fn push(&self, outbox: &mut Vec<u8>) -> io::Result<()> {
        while !outbox.is_empty() {
            let sent = send(self.socket.as_raw_fd(), outbox, MsgFlags::MSG_NOSIGNAL)
                .map_err(io::Error::from)
                .inspect_err(|error| {
                    if error.kind() != ErrorKind::WouldBlock {
                        outbox.clear();
                    }
                })?;
            outbox.drain(..sent);
        }
        Ok(())
    }

    /// Whether another frame has begun to arrive.
    pub fn has_frame(&self) -> bool {
        !lock(&self.inbox).bytes.is_empty() || is_ready(self, PollFlags::POLLIN, Duration::ZERO)
    }

    /// Puts the next frame at the start of `buffer`, which holds any frame, and returns its length.
    /// `None` stands for a frame that was not meant for this guest.
    pub fn receive(&self, buffer: &mut [u8]) -> io::Result<Option<usize>> {
        let mut inbox = lock(&self.inbox);
        let len = self.read_frame(&mut inbox.bytes, buffer)?;
        let wanted = !std::mem::take(&mut inbox.unwanted);
        let Some(packet) = Packet::parse(&buffer[..len]) else {
            return Ok(wanted.then_some(len));
        };
        if !lock(&self.connections).admit(&packet) || !wanted {
            return Ok(None);
        }
        let Some(amended) = self.stand_ins.announce(&buffer[..len], &packet) else {
            return Ok(Some(len));
        };
        buffer[..amended.len()].copy_from_slice(&amended);
        Ok(Some(amended.len()))
    }

    fn read_frame(&self, inbox: &mut VecDeque<u8>, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            if let Some(held) = inbox.len().checked_sub(PREFIX) {
                let len = u32::from_be_bytes(std::array::from_fn(|i| inbox[i])) as usize;
                if len > LONGEST {
                    let _ = self.socket.shutdown(std::net::Shutdown::Both);
                    return Err(io::Error::other(format!(
                        "it announced a frame of {len} bytes"
                    )));
                }
                if held >= len {
                    inbox.drain(..PREFIX);
                    return inbox.read_exact(&mut buffer[..len]).map(|()| len);
                }
            }
            match (&self.socket).read(buffer)? {
                0 => return Err(ErrorKind::UnexpectedEof.into()),
                len => inbox.extend(&buffer[..len]),
            }
        }
    }

    /// Discards the frames that wait, and says how many they were.
    pub fn discard(&self) -> u64 {
        if !self.has_frame() {
            return 0;
        }
        let mut buffer = vec![0; LONGEST];
        let frames = (0..MOST_DISCARDED).take_while(|_| self.receive(&mut buffer).is_ok());
        let count = frames.count() as u64;
        let mut inbox = lock(&self.inbox);
        inbox.unwanted = !inbox.bytes.is_empty();
        count
    }

    /// Discards all that passt has for earlier guests, and says how many frames that was.
    pub fn forget_guest(&self) -> u64 {
        const QUIET: Duration = Duration::from_millis(100);
        const LONGEST_WAIT: Duration = Duration::from_secs(1);

        // A full socket can stop passt in mid-frame. Old datagrams then wait in its own sockets,
        // and follow as soon as there is room.
        let (start, mut count) = (Instant::now(), self.discard());
        while count != 0
            && start.elapsed() < LONGEST_WAIT
            && is_ready(self, PollFlags::POLLIN, QUIET)
            && self.is_running()
        {
            count += self.discard();
        }
        lock(&self.connections).orphan_all();
        count
    }
}

impl AsFd for Passt {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
