//! The data path's view of a wire: sending and receiving one frame.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use khv_transport::{Reader, Writer};
use nix::errno::Errno;
use nix::poll::PollFlags;

use super::frame::{Frame, Inlet, Source};
use super::passt::Passt;
use super::ready::is_ready;
use super::tap::Tap;
use crate::header::Header;

#[derive(Debug)]
pub(super) enum Kind {
    Tap(Tap),
    Passt(Passt),
}

/// One queue pair's part of a wire. Nothing here blocks.
pub(crate) struct Port {
    pub(super) wire: Arc<Kind>,
    pub(super) pair: usize,
}

impl Port {
    /// Sends a header and its frame, whole or not at all.
    #[inline]
    pub fn send(&self, bytes: Reader, header_len: usize) -> io::Result<()> {
        match &*self.wire {
            Kind::Tap(tap) => tap.send(self.pair, bytes),
            Kind::Passt(passt) => passt.send(bytes.skip(header_len)),
        }
    }

    /// Whether all that was sent has left. If not, call this again when the port is writable.
    #[inline]
    pub fn flush(&self) -> bool {
        match &*self.wire {
            Kind::Tap(_) => true,
            Kind::Passt(passt) => passt.flush(),
        }
    }
}

impl Source for Port {
    fn has_frame(&self) -> bool {
        match &*self.wire {
            Kind::Tap(_) => is_ready(self, PollFlags::POLLIN, Duration::ZERO),
            Kind::Passt(passt) => passt.has_frame(),
        }
    }

    #[inline]
    fn receive<'a>(
        &mut self,
        inlet: &mut Inlet,
        header_len: usize,
        room: impl Iterator<Item = Writer<'a>>,
    ) -> io::Result<Frame> {
        match &*self.wire {
            Kind::Tap(tap) => tap.receive(self.pair, inlet, header_len, room),
            Kind::Passt(passt) => {
                let len = passt.receive(&mut inlet.spill)?.ok_or(Errno::EINVAL)?;
                Ok(Frame {
                    header: Header::default(),
                    len,
                    in_place: 0,
                })
            }
        }
    }
}

impl AsFd for Port {
    fn as_fd(&self) -> BorrowedFd<'_> {
        match &*self.wire {
            Kind::Tap(tap) => tap.queues[self.pair].as_fd(),
            Kind::Passt(passt) => passt.as_fd(),
        }
    }
}
