//! A frame on its way from the wire to the guest.

use std::io;

use khv_transport::Writer;
use nix::libc;

use crate::header::{Header, MAX_FRAME};

/// Discarding a queue's frames ends after this many, or a flood could keep it going for ever.
pub(super) const MOST_DISCARDED: u32 = 1 << 20;

/// A frame that has been taken off the wire.
pub(crate) struct Frame {
    pub header: Header,
    pub len: usize,
    /// How much of it went straight to the guest's buffers. The rest is in the spill area.
    pub in_place: usize,
}

/// Where a receive queue's frames come from. Nothing here blocks.
pub(crate) trait Source {
    /// Whether a frame waits to be received.
    fn has_frame(&self) -> bool;

    /// Takes a frame, into `room` as far as it can be put there. After `EINVAL` or `EFAULT` that
    /// frame is lost, and the next one can be taken.
    fn receive<'a>(
        &mut self,
        inlet: &mut Inlet,
        header_len: usize,
        room: impl Iterator<Item = Writer<'a>>,
    ) -> io::Result<Frame>;
}

/// A receiver's own memory for reading frames.
pub(crate) struct Inlet {
    /// A byte longer than any frame, so that one that was cut off shows as too long.
    pub spill: Vec<u8>,
    pub(super) iovecs: Vec<libc::iovec>,
}

impl Inlet {
    pub fn new() -> Self {
        Self {
            spill: vec![0; MAX_FRAME + 1],
            iovecs: Vec::new(),
        }
    }

    pub fn spilled(&self, frame: &Frame) -> &[u8] {
        &self.spill[..frame.len - frame.in_place]
    }
}
