//! vhost-user messages as bytes and descriptors, which the `vhost` crate does not expose.

use std::io::{self, IoSlice};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use khv_client::sys;
use nix::errno::Errno;
use nix::sys::socket::{ControlMessage, MsgFlags, sendmsg};
use vhost::vhost_user::message::{MAX_ATTACHED_FD_ENTRIES, MAX_MSG_SIZE};

use crate::{Result, error};
use khv_client::Context;

pub const HEADER: usize = 12;
pub const VERSION: u32 = 1;
pub const REPLY: u32 = 4;
pub const NEED_REPLY: u32 = 8;

/// `VHOST_USER_F_PROTOCOL_FEATURES`
pub const F_PROTOCOL_FEATURES: u64 = 1 << 30;

#[derive(Debug)]
pub struct Message {
    pub request: u32,
    pub flags: u32,
    pub body: Vec<u8>,
    pub files: Vec<OwnedFd>,
}

impl Message {
    pub fn new(request: impl Into<u32>, body: &[u8]) -> Self {
        Self {
            request: request.into(),
            flags: VERSION,
            body: body.to_vec(),
            files: Vec::new(),
        }
    }

    pub fn reply(&self, body: &[u8]) -> Self {
        Self {
            flags: VERSION | REPLY,
            ..Self::new(self.request, body)
        }
    }

    /// The `N` bytes of the body at `offset`.
    pub fn field<const N: usize>(&self, offset: usize) -> Result<[u8; N], String> {
        let field = self.body.get(offset..).and_then(<[u8]>::first_chunk);
        let short = || format!("its body of {} bytes is too short", self.body.len());
        field.copied().ok_or_else(short)
    }

    pub fn take_file(&mut self) -> Result<OwnedFd, String> {
        let count = self.files.len();
        let file = self.files.pop().filter(|_| count == 1);
        file.ok_or_else(|| format!("it carries {count} descriptors in place of one"))
    }

    pub fn header(&self) -> Vec<u8> {
        let words = [self.request, self.flags, self.body.len() as u32];
        words.into_iter().flat_map(u32::to_ne_bytes).collect()
    }

    /// Never blocks: only a peer that has stopped reading can fill its socket.
    pub fn send(&self, socket: impl AsFd) -> io::Result<()> {
        send(
            socket,
            &[self.header(), self.body.clone()].concat(),
            &self.files,
        )
    }
}

pub fn send(socket: impl AsFd, bytes: &[u8], files: &[OwnedFd]) -> io::Result<()> {
    let files: Vec<_> = files.iter().map(AsRawFd::as_raw_fd).collect();
    let control = (!files.is_empty()).then_some(ControlMessage::ScmRights(&files));
    let (socket, flags) = (
        socket.as_fd().as_raw_fd(),
        MsgFlags::MSG_NOSIGNAL | MsgFlags::MSG_DONTWAIT,
    );
    let sent = sys::retry(|| {
        sendmsg::<()>(
            socket,
            &[IoSlice::new(bytes)],
            control.as_slice(),
            flags,
            None,
        )
    })?;
    if sent == bytes.len() {
        Ok(())
    } else {
        Err(io::ErrorKind::WouldBlock.into())
    }
}

/// What a look at a stream has found.
pub enum Mail {
    Message(Message),
    /// Nothing, or only part of a message.
    Pending,
    Closed,
}

/// Collects a stream's next message as it arrives. It never waits, so a peer that sends half a
/// message holds nothing else up.
#[derive(Default)]
pub struct Inbox {
    bytes: Vec<u8>,
    files: Vec<OwnedFd>,
}

impl Inbox {
    pub fn receive(&mut self, socket: impl AsFd) -> Result<Mail> {
        loop {
            let header = self.header()?;
            let missing = HEADER + header.map_or(0, |[.., size]| size as usize) - self.bytes.len();
            if let Some([request, flags, _]) = header.filter(|_| missing == 0) {
                let Self { mut bytes, files } = std::mem::take(self);
                return Ok(Mail::Message(Message {
                    request,
                    flags,
                    body: bytes.split_off(HEADER),
                    files,
                }));
            }
            match self.read(socket.as_fd(), missing) {
                Ok(0) | Err(Errno::ECONNRESET) => return Ok(Mail::Closed),
                Err(Errno::EAGAIN | Errno::EINTR) => return Ok(Mail::Pending),
                read => read.doing("read a vhost-user message")?,
            };
            if self.files.len() > MAX_ATTACHED_FD_ENTRIES {
                let reason = format!("a message has over {MAX_ATTACHED_FD_ENTRIES} descriptors");
                return Err(error::protocol(reason));
            }
        }
    }

    /// The request, the flags and the body's size, once they have arrived.
    fn header(&self) -> Result<Option<[u32; 3]>> {
        let Some(words) = self.bytes.as_chunks().0.first_chunk() else {
            return Ok(None);
        };
        let [request, flags, size] = words.map(u32::from_ne_bytes);
        if flags & !NEED_REPLY != VERSION || size as usize > MAX_MSG_SIZE {
            return Err(error::protocol(format!(
                "request {request}, with flags {flags:#x} and {size} bytes, is not of version 1; \
                 is the other end a vhost-user program?"
            )));
        }
        Ok(Some([request, flags, size]))
    }

    fn read(&mut self, socket: BorrowedFd, most: usize) -> nix::Result<usize> {
        let mut buffer = vec![0; most];
        let count = sys::receive(socket, &mut buffer, &mut self.files)?;
        self.bytes.extend(&buffer[..count]);
        Ok(count)
    }
}
