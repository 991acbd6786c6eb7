//! Where senders put the frames for one receive queue.

use std::collections::VecDeque;
use std::io::Write;
use std::sync::{Mutex, MutexGuard};

use khv_transport::{Lent, Queue, Waker};

use super::packet::{ADDRESSES, Bytes, Packet};
use crate::header::{HEADER, Header, Offloads};
use crate::lock::lock;
use crate::window::{Shape, Window};

/// The most that waits for one queue. As many frames wait in a tap.
const BACKLOG_FRAMES: usize = 1000;
const BACKLOG_BYTES: usize = 4 << 20;

/// Senders hold its lock only to copy, and never wait for its guest.
#[derive(Debug, Default)]
pub(crate) struct Outlet(Mutex<Inside>);

#[derive(Debug, Default)]
pub(super) struct Inside {
    /// The queue, while its own worker has nothing to deliver.
    loan: Option<Loan>,
    backlog: VecDeque<(Header, Vec<u8>)>,
    backlog_bytes: usize,
    /// The queue's worker, while the queue runs.
    worker: Option<Waker>,
}

/// A receive queue that senders fill themselves.
#[derive(Debug)]
pub(crate) struct Loan {
    queue: Lent,
    shape: Shape,
    window: Window,
}

impl Loan {
    pub fn new(queue: &mut Queue, shape: Shape) -> Option<Self> {
        Some(Self {
            queue: queue.lend()?,
            shape,
            window: Window::default(),
        })
    }

    /// Whether the frame went in. `coming` frames are likely to follow it.
    #[inline(always)]
    fn put<B: Bytes>(&mut self, packet: Packet<B>, offloads: Offloads, coming: usize) -> bool {
        /// The header of a frame that has no offload, and is in one buffer.
        const PLAIN: [u8; HEADER] = [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 0];

        if self.window.chains.is_empty() {
            self.window.look_ahead(&mut self.queue, 1 + coming);
        }
        let len = packet.len();
        match self.window.chains.front().map(|chain| chain.writer()) {
            // Where frames come fastest, they are like this.
            Some(mut writer)
                if packet.is_plain()
                    && self.shape.header_len == HEADER
                    && len <= self.shape.longest
                    && HEADER + len <= writer.len() =>
            {
                let _ = writer.write(&PLAIN);
                let _ = writer.write(&packet.addresses.bytes());
                packet.copy_rest(0, writer);
                self.window.complete(&mut self.queue, HEADER + len);
                true
            }
            _ => self.spread(packet, offloads),
        }
    }

    /// Writes any frame over as many buffers as it needs, if the guest takes it and has them.
    #[inline(never)]
    fn spread<B: Bytes>(&mut self, packet: Packet<B>, offloads: Offloads) -> bool {
        let (shape, queue, window) = (self.shape, &mut self.queue, &mut self.window);
        let (mut header, len) = (packet.header(), shape.header_len + packet.len());
        if !header.adapt(offloads) || !shape.allows(&header, packet.len()) {
            return false;
        }
        let most = shape.most_buffers(queue);
        if window.room < len {
            queue.refresh();
            window.grow(queue, len, most);
        }
        if window.room < len || window.span(len) > most {
            return false;
        }
        let buffers = window.span(len);
        header.set_buffers(buffers);
        let _ = window.write(0, &header.0[..shape.header_len]);
        let _ = window.write(shape.header_len, &packet.addresses.bytes());
        let mut copied = 0;
        for writer in window.writers(shape.header_len + ADDRESSES).take(buffers) {
            packet.copy_rest(copied, writer);
            copied += writer.len();
        }
        window.complete(queue, len);
        true
    }

    fn publish(&mut self) {
        self.window.release(&mut self.queue);
        self.queue.publish();
    }
}

impl Inside {
    /// Copies a frame into the ring, unless it must wait. The guest sees it at [`Outlet::publish`].
    #[inline(always)]
    pub fn put<B: Bytes>(&mut self, packet: Packet<B>, offloads: Offloads, coming: usize) -> bool {
        match &mut self.loan {
            Some(loan) if self.backlog.is_empty() => loan.put(packet, offloads, coming),
            _ => false,
        }
    }

    /// Leaves a frame for the queue's worker. False if there is no room, or no worker.
    #[inline(never)]
    pub fn leave<B: Bytes>(&mut self, packet: Packet<B>) -> bool {
        let bytes = self.backlog_bytes + packet.len();
        let has_room = self.backlog.len() < BACKLOG_FRAMES && bytes <= BACKLOG_BYTES;
        let Some(worker) = self.worker.as_ref().filter(|_| has_room) else {
            return false;
        };
        // Behind other frames, it is found by a worker that already knows of those.
        if self.backlog.is_empty() {
            worker.wake();
        }
        let mut frame = Vec::new();
        packet.append_to(&mut frame);
        self.backlog.push_back((packet.header(), frame));
        self.backlog_bytes = bytes;
        true
    }
}

impl Outlet {
    #[inline]
    pub(super) fn enter(&self) -> MutexGuard<'_, Inside> {
        lock(&self.0)
    }

    /// Shows the guest what has been put. A worker that has taken its queue back has done that.
    pub(super) fn publish(&self) {
        let inside = &mut *self.enter();
        let Some(loan) = &mut inside.loan else { return };
        loan.publish();
        // A worker that is woken takes its queue back, and does not lend such a one again.
        if loan.queue.has_blocked() {
            inside.worker.iter().for_each(Waker::wake);
        }
    }

    /// Frames are left only while there is a `worker`.
    pub fn set_worker(&self, worker: Option<Waker>) {
        self.enter().worker = worker;
    }

    /// Lets senders fill the queue that `loan` gives, unless frames wait that they would overtake.
    pub fn lend(&self, loan: impl FnOnce() -> Option<Loan>) -> bool {
        let mut inside = self.enter();
        if inside.backlog.is_empty() {
            inside.loan = loan();
        }
        inside.loan.is_some()
    }

    pub fn reclaim(&self, queue: &mut Queue) {
        let loan = self.enter().loan.take();
        if let Some(mut loan) = loan {
            loan.window.release(&mut loan.queue);
            queue.take_back(loan.queue);
        }
    }

    /// The frame that has waited longest.
    pub fn take(&self) -> Option<(Header, Vec<u8>)> {
        let mut inside = self.enter();
        let (header, frame) = inside.backlog.pop_front()?;
        inside.backlog_bytes -= frame.len();
        Some((header, frame))
    }

    pub fn has_frame(&self) -> bool {
        !self.enter().backlog.is_empty()
    }

    /// Drops the frames that wait, and says how many they were.
    pub fn discard(&self) -> u64 {
        let mut inside = self.enter();
        inside.backlog_bytes = 0;
        std::mem::take(&mut inside.backlog).len() as u64
    }
}
