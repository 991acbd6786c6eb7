//! From the wire to the guest's receive queue.
//!
//! A tap tells a frame's length only by handing it over, and cuts off what finds no room. So each
//! read is given enough of the guest's buffers for the longest frame that is likely, and behind
//! them a spill area of ours. A frame reaches that only when the guest is short of buffers; its
//! tail then waits there for more, for as long as [`Shortage`] allows. Buffers are always completed
//! in order.

use std::io::{self, ErrorKind};
use std::time::Instant;

use khv_transport::{Interest, Queue, Wake};
use nix::libc;
use virtio_bindings::virtio_net::VIRTIO_NET_F_MRG_RXBUF;

use crate::header::{FRAMING, MAX_FRAME, bit, header_len};
use crate::shortage::Shortage;
use crate::state::State;
use crate::traffic::Batch;
use crate::window::{Shape, Window};
use crate::wire::{Frame, Inlet, Source};

pub(crate) struct Receiver {
    shape: Shape,
    /// The longest frame to expect without segmentation offload.
    usual: usize,
    window: Window,
    inlet: Inlet,
    /// A frame whose head is in the queue's next buffers and whose tail is in the spill area.
    waiting: Option<Frame>,
    shortage: Shortage,
    /// The wire may have frames. Only a read that finds none clears this.
    backlog: bool,
    /// The wire has ended for good, or has no queue for this pair.
    closed: bool,
}

impl Receiver {
    pub fn new(state: &State, pair: usize, features: u64) -> Self {
        let framed = |mtu| usize::from(mtu) + FRAMING;
        Self {
            shape: Shape {
                header_len: header_len(features),
                mergeable: features & bit(VIRTIO_NET_F_MRG_RXBUF) != 0,
                longest: state.enforced_mtu(features).map_or(MAX_FRAME, framed),
            },
            usual: framed(state.mtu().unwrap_or(1500)),
            window: Window::default(),
            inlet: Inlet::new(),
            waiting: None,
            shortage: Shortage::default(),
            backlog: true,
            closed: pair >= state.wire.pairs().into(),
        }
    }

    pub fn shape(&self) -> Shape {
        self.shape
    }

    /// Whether it holds a frame that waits for buffers.
    pub fn is_waiting(&self) -> bool {
        self.waiting.is_some()
    }

    /// The queue has stopped, and with it go the buffers that hold the head of a waiting frame.
    pub fn abandon(&mut self, state: &State) {
        if self.waiting.take().is_some() {
            state.received.count_dropped(1);
        }
    }

    /// Delivers a batch, and says what it needs of the wire to go on.
    pub fn run(
        &mut self,
        state: &State,
        port: &mut impl Source,
        ready: bool,
        queue: &mut Queue,
        wake: &mut Wake,
    ) -> io::Result<Interest> {
        self.backlog |= ready;
        if self.closed {
            return Ok(Interest::NONE);
        }
        if !self.backlog {
            return Ok(Interest::READ);
        }
        let interest = self.deliver(state, port, queue, wake);
        self.window.release(queue);
        interest
    }

    fn deliver(
        &mut self,
        state: &State,
        port: &mut impl Source,
        queue: &mut Queue,
        wake: &mut Wake,
    ) -> io::Result<Interest> {
        let likely = if state.offloads().segments() {
            MAX_FRAME
        } else {
            self.usual
        };
        let (header_len, most) = (self.shape.header_len, self.shape.most_buffers(queue));
        let mut batch = Batch::new(&state.received);

        while batch.admits(wake) {
            self.window.grow(queue, header_len + likely, most);
            if self.window.chains.is_empty() {
                break;
            }
            let mut frame = match self.next(port) {
                Ok(frame) => frame,
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    self.backlog = false;
                    return Ok(Interest::READ);
                }
                // The wire has consumed a frame that it could not describe, store or pass on.
                Err(error) if matches!(error.raw_os_error(), Some(libc::EINVAL | libc::EFAULT)) => {
                    batch.dropped();
                    continue;
                }
                Err(error) => {
                    tracing::warn!(
                        "{} is gone ({error}); restart khv-net to get it back",
                        state.wire
                    );
                    self.closed = true;
                    break;
                }
            };
            if !self.accepts(state, &mut frame) {
                batch.dropped();
                continue;
            }
            let len = header_len + frame.len;
            self.window.grow(queue, len, most);
            if self.window.room >= len {
                frame.header.set_buffers(self.window.span(len));
                self.window.write(0, &frame.header.0[..header_len])?;
                self.window
                    .write(header_len + frame.in_place, self.inlet.spilled(&frame))?;
                self.window.complete(queue, len);
                self.shortage.delivered(len);
                batch.passed(frame.len);
                continue;
            }
            if self.window.chains.len() < most
                && let Some(interest) = self.wait_for_buffers(len, port, wake)
            {
                self.waiting = Some(frame);
                return Ok(interest);
            }
            tracing::debug!(
                "dropped a frame of {} bytes: the guest's buffers cannot hold it",
                frame.len
            );
            batch.dropped();
        }
        Ok(Interest::NONE)
    }

    /// What to ask of the wire while `len` bytes wait for room. `None` if they must give way.
    #[cold]
    fn wait_for_buffers(
        &mut self,
        len: usize,
        port: &impl Source,
        wake: &mut Wake,
    ) -> Option<Interest> {
        let room = self.window.room;
        if let Some(deadline) = self.shortage.deadline(len, room, Instant::now()) {
            wake.at(deadline);
            return Some(Interest::NONE);
        }
        // It does no harm until another frame comes.
        if !port.has_frame() {
            return Some(Interest::READ);
        }
        self.shortage.gave_up(room);
        None
    }

    #[inline]
    fn accepts(&self, state: &State, frame: &mut Frame) -> bool {
        if !self.shape.allows(&frame.header, frame.len) {
            tracing::debug!(
                "dropped a frame of {} bytes: it exceeds the guest's MTU",
                frame.len
            );
            return false;
        }
        state.is_plugged() && frame.header.adapt(state.offloads())
    }

    #[inline]
    fn next(&mut self, port: &mut impl Source) -> io::Result<Frame> {
        if let Some(frame) = self.waiting.take() {
            return Ok(frame);
        }
        let header_len = self.shape.header_len;
        port.receive(&mut self.inlet, header_len, self.window.writers(header_len))
    }
}
