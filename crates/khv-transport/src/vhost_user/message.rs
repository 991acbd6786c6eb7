//! vhost-user messages as bytes and descriptors, which the `vhost` crate does not expose.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::io::{Errno, retry_on_intr};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};
use vhost::vhost_user::message::{MAX_ATTACHED_FD_ENTRIES, MAX_MSG_SIZE};

use crate::error::Doing;
use crate::{Error, Result};

pub const HEADER: usize = 12;
pub const VERSION: u32 = 1;
pub const REPLY: u32 = 4;
pub const NEED_REPLY: u32 = 8;

const FD_SPACE: usize = rustix::cmsg_space!(ScmRights(MAX_ATTACHED_FD_ENTRIES));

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
    let files: Vec<_> = files.iter().map(AsFd::as_fd).collect();
    let mut space = [MaybeUninit::uninit(); FD_SPACE];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if !files.is_empty() && !control.push(SendAncillaryMessage::ScmRights(&files)) {
        return Err(Errno::TOOMANYREFS.into());
    }
    let flags = SendFlags::NOSIGNAL | SendFlags::DONTWAIT;
    let sent = retry_on_intr(|| sendmsg(&socket, &[IoSlice::new(bytes)], &mut control, flags))?;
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
                Ok(0) | Err(Errno::CONNRESET) => return Ok(Mail::Closed),
                Err(Errno::AGAIN | Errno::INTR) => return Ok(Mail::Pending),
                read => read.doing("read a vhost-user message")?,
            };
            if self.files.len() > MAX_ATTACHED_FD_ENTRIES {
                let reason = format!("a message has over {MAX_ATTACHED_FD_ENTRIES} descriptors");
                return Err(Error::Protocol(reason));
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
            return Err(Error::Protocol(format!(
                "request {request}, with flags {flags:#x} and {size} bytes, is not of version 1; \
                 is the other end a vhost-user program?"
            )));
        }
        Ok(Some([request, flags, size]))
    }

    fn read(&mut self, socket: BorrowedFd, most: usize) -> rustix::io::Result<usize> {
        let (mut buffer, mut space) = (vec![0; most], [MaybeUninit::uninit(); FD_SPACE]);
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
        let slices = &mut [IoSliceMut::new(&mut buffer)];
        let count = recvmsg(socket, slices, &mut control, flags)?.bytes;
        self.bytes.extend(&buffer[..count]);
        for message in control.drain() {
            if let RecvAncillaryMessage::ScmRights(received) = message {
                self.files.extend(received);
            }
        }
        Ok(count)
    }
}
