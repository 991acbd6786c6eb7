//! A vsock stream that only sends, to one client at a time (virtio 1.2, section 5.10).
//!
//! The socket driver of `virtio-drivers` spins until the device has taken each packet, and panics
//! on some bad answers. This one keeps one packet in flight each way, and drops what cannot go now.
//! Whatever the root does, each call does a bounded amount of work.

use core::sync::atomic::{Ordering, fence};

use khv_guest::virtio::{Dma, Slot};
use khv_guest::virtio_drivers::device::common::Feature;
use khv_guest::virtio_drivers::queue::VirtQueue;
use khv_guest::virtio_drivers::transport::{DeviceType, Transport};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

/// The most that one `send` takes.
pub const PAYLOAD: usize = 192;

const RECEIVE: u16 = 0;
const TRANSMIT: u16 = 1;
const STREAM: u16 = 1;
const REQUEST: u16 = 1;
const RESPONSE: u16 = 2;
const RESET: u16 = 3;
const SHUTDOWN: u16 = 4;
const DATA: u16 = 5;
const CREDIT_UPDATE: u16 = 6;
const CREDIT_REQUEST: u16 = 7;
const RECEIVES_NO_MORE: u32 = 1;

#[derive(Clone, Copy, FromBytes, Immutable, IntoBytes)]
#[repr(C, packed)]
struct Header {
    source: u64,
    destination: u64,
    source_port: u32,
    destination_port: u32,
    length: u32,
    kind: u16,
    operation: u16,
    flags: u32,
    buffer: u32,
    forwarded: u32,
}

impl Header {
    fn route(self) -> (u64, u32, u32) {
        (self.source, self.source_port, self.destination_port)
    }
}

#[derive(FromBytes, Immutable, IntoBytes)]
#[repr(C)]
struct Packet(Header, [u8; PAYLOAD]);

/// Apart from the listener, as they must not move while the device has them.
pub struct Buffers {
    incoming: Packet,
    outgoing: Packet,
}

impl Buffers {
    pub fn new() -> Self {
        Self {
            incoming: Packet::new_zeroed(),
            outgoing: Packet::new_zeroed(),
        }
    }
}

pub struct Listener<'a> {
    /// First, so that the device is reset before its rings are freed.
    slot: Slot,
    receive: VirtQueue<Dma, 2>,
    transmit: VirtQueue<Dma, 2>,
    buffers: &'a mut Buffers,
    /// The tokens of the buffers that the device has.
    receiving: u16,
    sending: Option<u16>,
    port: u32,
    /// The client's latest packet, which has its address and its credit.
    client: Option<Header>,
    sent: u32,
}

impl<'a> Listener<'a> {
    /// `None` if the guest has no vsock device that works.
    pub fn new(port: u32, buffers: &'a mut Buffers) -> Option<Self> {
        let mut slot = Slot::find(DeviceType::Socket)?.polled();
        slot.begin_init(Feature::VERSION_1);
        let mut listener = Self {
            receive: VirtQueue::new(&mut slot, RECEIVE, false, false).ok()?,
            transmit: VirtQueue::new(&mut slot, TRANSMIT, false, false).ok()?,
            slot,
            buffers,
            receiving: 0,
            sending: None,
            port,
            client: None,
            sent: 0,
        };
        listener.slot.finish_init();
        listener.offer();
        Some(listener)
    }

    /// Sends `bytes` whole, or not at all.
    pub fn send(&mut self, bytes: &[u8]) {
        let Some(client) = self.client.filter(|_| self.can_transmit()) else {
            return;
        };
        let unread = self.sent.wrapping_sub(client.forwarded);
        if (client.buffer.saturating_sub(unread) as usize) < bytes.len() {
            // If its daemon has been restarted, the answer is a reset.
            return self.transmit(client, CREDIT_REQUEST, &[]);
        }
        self.sent = self.sent.wrapping_add(bytes.len() as u32);
        self.transmit(client, DATA, bytes);
    }

    /// Deals with at most one packet of the root's.
    pub fn poll(&mut self) {
        if !self.receive.can_pop() || !self.can_transmit() {
            return;
        }
        let buffer = &mut [self.buffers.incoming.as_mut_bytes()];
        // SAFETY: this is the buffer that `offer` added with that token.
        if unsafe { self.receive.pop_used(self.receiving, &[], buffer) }.is_err() {
            return;
        }
        let packet = self.buffers.incoming.0;
        self.offer();
        if let Some(operation) = self.answer(packet) {
            self.transmit(packet, operation, &[]);
        }
    }

    fn answer(&mut self, packet: Header) -> Option<u16> {
        let wanted = packet.destination_port == self.port && packet.kind == STREAM;
        if packet.operation == REQUEST && wanted && self.client.is_none() {
            (self.client, self.sent) = (Some(packet), 0);
            return Some(RESPONSE);
        }
        if self.client.map(Header::route) == Some(packet.route()) {
            self.client = Some(packet);
            match packet.operation {
                CREDIT_REQUEST => return Some(CREDIT_UPDATE),
                CREDIT_UPDATE => return None,
                SHUTDOWN if packet.flags & RECEIVES_NO_MORE == 0 => return None,
                _ => self.client = None,
            }
        }
        (packet.operation != RESET).then_some(RESET)
    }

    fn offer(&mut self) {
        let buffer = &mut [self.buffers.incoming.as_mut_bytes()];
        // SAFETY: the buffer outlives the queue, and is left alone until it is popped.
        self.receiving = unsafe { self.receive.add(&[], buffer) }.expect("the queue is empty");
        notify(&mut self.slot, &self.receive, RECEIVE);
    }

    fn can_transmit(&mut self) -> bool {
        if let Some(token) = self.sending {
            let buffer = &[self.buffers.outgoing.bytes()];
            // SAFETY: this is the buffer that `transmit` added with that token.
            if unsafe { self.transmit.pop_used(token, buffer, &mut []) }.is_ok() {
                self.sending = None;
            }
        }
        self.sending.is_none()
    }

    /// Sends a packet back to where `to` came from. It grants no credit, so no data comes in.
    fn transmit(&mut self, to: Header, operation: u16, payload: &[u8]) {
        let packet = &mut self.buffers.outgoing;
        packet.0 = Header {
            source: to.destination,
            destination: to.source,
            source_port: to.destination_port,
            destination_port: to.source_port,
            length: payload.len() as u32,
            kind: to.kind,
            operation,
            ..Header::new_zeroed()
        };
        packet.1[..payload.len()].copy_from_slice(payload);
        // SAFETY: the buffer outlives the queue, and is left alone until it is popped.
        let token = unsafe { self.transmit.add(&[packet.bytes()], &mut []) };
        self.sending = Some(token.expect("the queue is empty"));
        notify(&mut self.slot, &self.transmit, TRANSMIT);
    }
}

impl Packet {
    fn bytes(&self) -> &[u8] {
        &self.as_bytes()[..size_of::<Header>() + self.0.length as usize]
    }
}

fn notify(slot: &mut Slot, queue: &VirtQueue<Dma, 2>, index: u16) {
    // Pairs with the daemon's barrier between asking for notifies and its last look at the ring.
    fence(Ordering::SeqCst);
    if queue.should_notify() {
        slot.notify(index);
    }
}
