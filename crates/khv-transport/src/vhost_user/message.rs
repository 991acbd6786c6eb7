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
use crate::signal::wait_for;
use crate::{Ended, Error, Result, Signal};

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

    /// Reads one message from a stream, unless that ends or `stop` is raised first.
    pub fn receive(socket: impl AsFd, stop: &Signal) -> Result<Result<Self, Ended>> {
        let (mut header, mut files) = ([0; HEADER], Vec::new());
        if let Some(ended) = fill(socket.as_fd(), &mut header, &mut files, stop)? {
            return Ok(Err(ended));
        }
        let (words, _) = header.as_chunks();
        let [request, flags, size] = [0, 1, 2].map(|word| u32::from_ne_bytes(words[word]));
        if flags & !NEED_REPLY != VERSION || size as usize > MAX_MSG_SIZE {
            return Err(Error::Protocol(format!(
                "request {request}, with flags {flags:#x} and {size} bytes, is not of version 1; \
                 is the other end a vhost-user program?"
            )));
        }
        let mut body = vec![0; size as usize];
        Ok(match fill(socket.as_fd(), &mut body, &mut files, stop)? {
            Some(ended) => Err(ended),
            None => Ok(Self {
                request,
                flags,
                body,
                files,
            }),
        })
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

fn fill(
    socket: BorrowedFd,
    mut buffer: &mut [u8],
    files: &mut Vec<OwnedFd>,
    stop: &Signal,
) -> Result<Option<Ended>> {
    while !buffer.is_empty() {
        let mut space = [MaybeUninit::uninit(); FD_SPACE];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
        match recvmsg(socket, &mut [IoSliceMut::new(buffer)], &mut control, flags) {
            Ok(received) if received.bytes != 0 => buffer = &mut buffer[received.bytes..],
            Ok(_) | Err(Errno::CONNRESET) => return Ok(Some(Ended::Disconnected)),
            Err(Errno::AGAIN | Errno::INTR) => {
                let ready = wait_for([Some(stop.as_fd()), Some(socket)], None);
                if ready.doing("wait for a vhost-user message")?[0] {
                    return Ok(Some(Ended::Stopped));
                }
            }
            Err(error) => return Err(error).doing("read a vhost-user message"),
        }
        for message in control.drain() {
            if let RecvAncillaryMessage::ScmRights(received) = message {
                files.extend(received);
            }
        }
        if files.len() > MAX_ATTACHED_FD_ENTRIES {
            let reason = format!("a message has over {MAX_ATTACHED_FD_ENTRIES} descriptors");
            return Err(Error::Protocol(reason));
        }
    }
    Ok(None)
}
