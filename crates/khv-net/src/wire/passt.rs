//! passt, which turns a guest's frames into ordinary sockets and needs no privilege.
//!
//! Each frame crosses a stream socket behind its length, as four bytes in network order.

use std::collections::VecDeque;
use std::ffi::OsString;
use std::fs::File;
use std::io::{self, ErrorKind, Read, Seek};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::process::{Command, Stdio};
use std::sync::Mutex;

use khv_transport::Reader;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::io::{FdFlags, fcntl_setfd};
use rustix::net::{SendFlags, send};

use crate::state::lock;
use crate::{Error, Result};

const PREFIX: usize = 4;
/// The longest frame that passt sends or takes.
const LONGEST: usize = 65535;

/// The buffers outlive each handler, as a stream must never be left in the middle of a frame.
#[derive(Debug)]
pub(super) struct Passt {
    socket: UnixStream,
    inbox: Mutex<VecDeque<u8>>,
    /// What the socket has yet to take of the last frame.
    outbox: Mutex<Vec<u8>>,
}

impl Passt {
    pub fn start(mtu: Option<u16>, arguments: &[OsString]) -> Result<Self> {
        let cannot = |error| Error::cannot("start passt", error, "install the package passt");
        let (socket, theirs) = UnixStream::pair().map_err(cannot)?;
        socket.set_nonblocking(true).map_err(cannot)?;
        if let Some(complaint) = run(theirs, mtu, arguments).map_err(cannot)? {
            let remedy =
                "passt needs a route to copy and user namespaces; `man passt` lists its arguments";
            return Err(Error::new(format!("passt has failed: {complaint}"), remedy));
        }
        Ok(Self {
            socket,
            inbox: Mutex::default(),
            outbox: Mutex::default(),
        })
    }

    pub fn is_running(&self) -> bool {
        let mut fds = [PollFd::new(self, PollFlags::RDHUP)];
        poll(&mut fds, Some(&Timespec::default())) != Ok(1)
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
            .inspect_err(|_| outbox.clear())?;
        match self.push(&mut outbox) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(()),
            result => result,
        }
    }

    /// Whether nothing is left to send.
    pub fn flush(&self) -> bool {
        let mut outbox = lock(&self.outbox);
        let _ = self.push(&mut outbox);
        outbox.is_empty()
    }

    fn push(&self, outbox: &mut Vec<u8>) -> io::Result<()> {
        while !outbox.is_empty() {
            let sent = send(self, outbox, SendFlags::NOSIGNAL).inspect_err(|error| {
                if error.kind() != ErrorKind::WouldBlock {
                    outbox.clear();
                }
            })?;
            outbox.drain(..sent);
        }
        Ok(())
    }

    /// Puts the next frame at the start of `buffer`, which holds any frame, and returns its length.
    pub fn receive(&self, buffer: &mut [u8]) -> io::Result<usize> {
        let mut inbox = lock(&self.inbox);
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
}

impl AsFd for Passt {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

/// Returns passt's complaint, if it has one. Otherwise it has gone into the background, which it
/// does once it is ready, and it ends when the other end of `socket` is closed.
fn run(socket: UnixStream, mtu: Option<u16>, arguments: &[OsString]) -> io::Result<Option<String>> {
    let mut log = File::from(memfd_create("passt", MemfdFlags::CLOEXEC)?);
    fcntl_setfd(&socket, FdFlags::empty())?;
    let status = Command::new("passt")
        .args([
            "--quiet",
            "--stderr",
            "--fd",
            &socket.as_raw_fd().to_string(),
        ])
        .args(mtu.map(|mtu| format!("--mtu={mtu}")))
        .args(arguments)
        .stdin(Stdio::null())
        .stdout(log.try_clone()?)
        .stderr(log.try_clone()?)
        .status()?;
    if status.success() {
        return Ok(None);
    }
    log.rewind()?;
    let log = io::read_to_string(log)?;
    let lines = log.lines().take_while(|line| !line.starts_with("Usage:"));
    let lines: Vec<_> = lines
        .filter(|line| !line.is_empty() && !line.ends_with("to syslog"))
        .collect();
    Ok(Some(if lines.is_empty() {
        status.to_string()
    } else {
        lines.join("; ")
    }))
}
