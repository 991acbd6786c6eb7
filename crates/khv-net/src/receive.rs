//! From the wire to the guest's receive queue.
//!
//! A tap tells a frame's length only by handing it over, and cuts off what finds no room. So each
//! read is given enough of the guest's buffers for the longest frame that is likely, and behind
//! them a spill area of ours. A frame reaches that only when the guest is short of buffers; its
//! tail then waits there for more, for as long as [`Shortage`] allows. Buffers are always completed
//! in order.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, Write};
use std::time::Instant;

use khv_transport::{Chain, Interest, Queue, Wake};
use nix::libc;
use virtio_bindings::virtio_net::VIRTIO_NET_F_MRG_RXBUF;

use crate::header::{FRAMING, MAX_FRAME, bit, header_len};
use crate::shortage::Shortage;
use crate::state::State;
use crate::traffic::Batch;
use crate::wire::{Frame, Inlet, Port};

pub(crate) struct Receiver {
    header_len: usize,
    mergeable: bool,
    /// The longest frame to expect without segmentation offload.
    usual: usize,
    /// The longest that the guest may be given, unless it is still to be segmented.
    longest: usize,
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

/// The guest's next buffers, as one run of bytes. They are held only for the length of a batch.
#[derive(Default)]
struct Window {
    chains: VecDeque<Chain>,
    room: usize,
}

impl Window {
    /// Takes buffers until it has `room` bytes or `most` chains, or the queue has no more.
    #[inline]
    fn grow(&mut self, queue: &mut Queue, room: usize, most: usize) {
        while self.room < room && self.chains.len() < most {
            let Some(chain) = queue.pop() else { break };
            self.room += chain.writer().len();
            self.chains.push_back(chain);
        }
    }

    /// How many chains `len` bytes take up.
    #[inline]
    fn span(&self, len: usize) -> usize {
        let mut room = 0;
        let short = self.chains.iter().take_while(|chain| {
            room += chain.writer().len();
            room < len
        });
        short.count() + 1
    }

    #[inline]
    fn write(&self, mut offset: usize, mut bytes: &[u8]) -> io::Result<()> {
        for chain in &self.chains {
            if bytes.is_empty() {
                break;
            }
            let writer = chain.writer();
            bytes = &bytes[writer.skip(offset).write(bytes)?..];
            offset = offset.saturating_sub(writer.len());
        }
        Ok(())
    }

    /// Completes the chains that hold the first `len` bytes.
    #[inline]
    fn complete(&mut self, queue: &mut Queue, mut len: usize) {
        while len != 0
            && let Some(chain) = self.chains.pop_front()
        {
            let room = chain.writer().len();
            queue.complete(chain, room.min(len) as u32);
            (self.room, len) = (self.room - room, len.saturating_sub(room));
        }
    }

    fn release(&mut self, queue: &mut Queue) {
        self.chains
            .drain(..)
            .rev()
            .for_each(|chain| queue.unpop(chain));
        self.room = 0;
    }
}

impl Receiver {
    pub fn new(state: &State, pair: usize, features: u64) -> Self {
        let framed = |mtu| usize::from(mtu) + FRAMING;
        Self {
            header_len: header_len(features),
            mergeable: features & bit(VIRTIO_NET_F_MRG_RXBUF) != 0,
            usual: framed(state.mtu().unwrap_or(1500)),
            longest: state.enforced_mtu(features).map_or(MAX_FRAME, framed),
            window: Window::default(),
            inlet: Inlet::new(),
            waiting: None,
            shortage: Shortage::default(),
            backlog: true,
            closed: pair >= state.wire.pairs().into(),
        }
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
        port: &Port,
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
        port: &Port,
        queue: &mut Queue,
        wake: &mut Wake,
    ) -> io::Result<Interest> {
        let likely = if state.offloads().segments() {
            MAX_FRAME
        } else {
            self.usual
        };
        let most = if self.mergeable {
            queue.size().into()
        } else {
            1
        };
        let mut batch = Batch::new(&state.received);

        while batch.admits(wake) {
            self.window.grow(queue, self.header_len + likely, most);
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
            let len = self.header_len + frame.len;
            self.window.grow(queue, len, most);
            if self.window.room >= len {
                frame.header.set_buffers(self.window.span(len));
                self.window.write(0, &frame.header.0[..self.header_len])?;
                self.window
                    .write(self.header_len + frame.in_place, self.inlet.spilled(&frame))?;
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
    fn wait_for_buffers(&mut self, len: usize, port: &Port, wake: &mut Wake) -> Option<Interest> {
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
        let longest = match frame.header.is_segmented() {
            true => MAX_FRAME,
            false => self.longest,
        };
        if frame.len > longest {
            tracing::debug!(
                "dropped a frame of {} bytes: it exceeds the guest's MTU",
                frame.len
            );
            return false;
        }
        state.is_plugged() && frame.header.adapt(state.offloads())
    }

    #[inline]
    fn next(&mut self, port: &Port) -> io::Result<Frame> {
        if let Some(frame) = self.waiting.take() {
            return Ok(frame);
        }
        let mut header = self.header_len;
        let room = self.window.chains.iter().map(|chain| {
            let writer = chain.writer();
            let room = writer.skip(header);
            header = header.saturating_sub(writer.len());
            room
        });
        port.receive(&mut self.inlet, self.header_len, room)
    }
}
