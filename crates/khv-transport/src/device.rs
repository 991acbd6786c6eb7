//! What a device implements: [`Device`] for the control plane, [`Handler`] for the data path.

use std::io;
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Instant;

use virtio_bindings::{virtio_config, virtio_ring};

use crate::mailbox::Mailbox;
use crate::{Event, History, Notes, Poller, Queue, Signal};

pub(crate) const F_INDIRECT_DESC: u64 = 1 << virtio_ring::VIRTIO_RING_F_INDIRECT_DESC;
pub(crate) const F_EVENT_IDX: u64 = 1 << virtio_ring::VIRTIO_RING_F_EVENT_IDX;
pub(crate) const F_VERSION_1: u64 = 1 << virtio_config::VIRTIO_F_VERSION_1;
/// The features that this crate implements for every device.
pub(crate) const RING_FEATURES: u64 = F_INDIRECT_DESC | F_EVENT_IDX | F_VERSION_1;

/// A virtio device's control plane, shared by all threads.
pub trait Device: Send + Sync + 'static {
    /// The virtio device ID.
    fn id(&self) -> u32;

    /// The device's own feature bits. VERSION_1, INDIRECT_DESC and EVENT_IDX are added to them.
    fn features(&self) -> u64 {
        0
    }

    /// Bits that are not offered, and are passed over if a vhost-user frontend sets them. A guest
    /// may have accepted them from the backend that this one replaces.
    fn ignored_features(&self) -> u64 {
        0
    }

    /// How many queues the device has. The driver may use only some.
    fn queue_count(&self) -> u16 {
        1
    }

    /// The ring size offered where the device has a say, as on virtio-mmio: a power of two.
    /// A vhost-user frontend picks its own, up to [`MAX_QUEUE_SIZE`](crate::MAX_QUEUE_SIZE).
    fn queue_size(&self) -> u16 {
        256
    }

    /// How many consecutive queues share one worker thread and one handler. By default, all.
    fn queues_per_worker(&self) -> u16 {
        self.queue_count()
    }

    /// What to tell the operator when a frontend wants `wanted` queues or more, and the device has
    /// fewer: the mismatch in the device's own terms, and the remedy.
    fn queue_shortage(&self, wanted: u16) -> Option<String> {
        let _ = wanted;
        None
    }

    /// Whether `queue` goes on running after a vhost-user frontend has disabled it, as a network
    /// card's transmit queue must, to drop its frames. See [`Queue::is_enabled`].
    fn serves_disabled(&self, queue: u16) -> bool {
        let _ = queue;
        false
    }

    /// The configuration space as it is now. What lies past its end reads as zeros.
    fn config(&self) -> Vec<u8> {
        Vec::new()
    }

    /// A vhost-user frontend is about to be given these `bytes` of the configuration space. QEMU
    /// asks once, and keeps its copy when it reconnects or takes over a migrated guest.
    fn config_requested(&self, bytes: Range<usize>) {
        let _ = bytes;
    }

    /// The driver wrote to the configuration space. Neither offset nor length has been checked.
    ///
    /// After a crash, the last value written to each byte is given to the successor again.
    fn write_config(&self, offset: usize, data: &[u8]) {
        let _ = (offset, data);
    }

    /// A signal that the device raises, at any time, after it has changed its configuration space.
    fn config_changed(&self) -> Option<&Signal> {
        None
    }

    /// Gives the device the notes that outlive this process, to read and to keep.
    ///
    /// In a KHV slot it is called once, before any queue resumes. Over vhost-user it is called
    /// each time that a frontend hands over an in-flight area, which some never do. An error
    /// refuses the guest or the frontend.
    fn recall(&self, notes: &Notes, history: History) -> io::Result<()> {
        let _ = (notes, history);
        Ok(())
    }

    /// A vhost-user frontend has connected, or has left and the device has been reset.
    fn frontend_changed(&self, present: bool) {
        let _ = present;
    }

    /// The driver accepted `features`. Comes before any handler is made for them.
    fn negotiated(&self, features: u64) {
        let _ = features;
    }

    /// The driver reset the device, or left. Every handler has been drained and dropped.
    fn reset(&self) {}

    /// Makes one worker's handler, on that worker's thread, when the first of its queues starts.
    ///
    /// The handler lives until the device is reset, the features change, or a ring is restarted
    /// from another position than where it stopped. An error fails every queue of the group.
    fn handler(&self, activation: &Activation) -> io::Result<Box<dyn Handler>>;
}

/// A device's data path for one group of queues. One thread owns it, so it needs no locks.
///
/// `queues` is always the whole group, in order. Queues start and stop one by one, and one that
/// does not run simply has no buffers.
pub trait Handler {
    /// Does whatever can be done without blocking. What it completes is published on return.
    ///
    /// It is called when a queue starts; when buffers arrive in a queue that was empty or whose
    /// [`Queue::pop`] returned `None`; again if it made progress and left buffers behind; and for
    /// a watched descriptor, a deadline, a [`Waker`] or [`has_work`](Self::has_work). A queue in
    /// which it leaves buffers unasked, such as a receive queue, costs the driver no kicks.
    ///
    /// An error fails every queue of the group until the driver restarts it. For what one queue's
    /// driver did wrong, there is [`Queue::fail`].
    fn process(&mut self, queues: &mut [Queue], wake: &mut Wake) -> io::Result<()>;

    /// Whether `process` should be called. It is asked in the polling loop and before sleeping,
    /// so it should only look at memory, such as an io_uring's completion queue.
    fn has_work(&mut self) -> bool {
        false
    }

    /// Waits for all I/O on guest memory, and completes or un-pops the chains that it holds.
    ///
    /// Called before a queue stops, before the memory table changes, and before the handler is
    /// dropped. `process` may follow. A chain that is still held when its queue stops can no
    /// longer be completed; it is popped again if the ring resumes.
    fn drain(&mut self, queues: &mut [Queue]) {
        let _ = queues;
    }

    /// The moment to [lend](Queue::lend) a queue to other threads. It follows `process`.
    fn lend(&mut self, queues: &mut [Queue]) {
        let _ = queues;
    }

    /// Takes back every queue that is lent. It is called after a [`Waker`], and before anything
    /// about a queue changes.
    fn reclaim(&mut self, queues: &mut [Queue]) {
        let _ = queues;
    }

    /// A queue of the group has started or stopped, or has been enabled or disabled.
    fn queues_changed(&mut self, queues: &mut [Queue]) {
        let _ = queues;
    }
}

/// What a new [`Handler`] is for.
#[derive(Debug)]
#[non_exhaustive]
pub struct Activation<'a> {
    /// The worker's number, from 0.
    pub worker: usize,
    /// The device's numbers for the worker's queues.
    pub queues: Range<u16>,
    /// The features that the driver accepted.
    pub features: u64,
    /// The driver has used the ring before, with a predecessor whose own state is gone.
    pub resumed: bool,
    /// A KHV slot's descriptor. An io_uring that keeps it among its fixed files holds off a
    /// successor until the ring's last request has ended, even after `kill -9`.
    pub slot: Option<BorrowedFd<'a>>,
    /// Wakes the handler for descriptors of its own.
    pub poller: Poller,
    /// Wakes the handler from another thread.
    pub waker: Waker,
}

/// Why [`Handler::process`] was called, and when it wants to be called next.
#[derive(Debug, Default)]
pub struct Wake {
    pub(crate) events: Vec<Event>,
    pub(crate) deadline: Option<Instant>,
    pub(crate) again: bool,
}

impl Wake {
    /// The watched descriptors that are ready.
    pub fn events(&self) -> &[Event] {
        &self.events
    }

    /// Whether the descriptor watched under `token` is ready.
    pub fn is_ready(&self, token: u32) -> bool {
        self.events.iter().any(|event| event.token == token)
    }

    /// Asks for a call at `deadline`, or up to a millisecond later. The earliest one counts, and
    /// every call of `process` starts with none.
    pub fn at(&mut self, deadline: Instant) {
        self.deadline = Some(self.deadline.map_or(deadline, |set| set.min(deadline)));
    }

    /// Asks for another call as soon as this one's completions are published.
    pub fn again(&mut self) {
        self.again = true;
    }
}

/// Has [`Handler::process`] called soon.
#[derive(Clone, Debug)]
pub struct Waker(pub(crate) Arc<Mailbox>);

impl Waker {
    /// Wakes the handler, if it still exists.
    pub fn wake(&self) {
        self.0.ring();
    }
}

/// Fills `data` from `config` at `offset`, and with zeros past its end.
pub(crate) fn read_config(config: &[u8], offset: usize, data: &mut [u8]) {
    let rest = config.get(offset..).unwrap_or_default();
    let known = rest.len().min(data.len());
    data[..known].copy_from_slice(&rest[..known]);
    data[known..].fill(0);
}
