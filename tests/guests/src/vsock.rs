//! The round trip of `channels.rs` over khv-vsock in slot 0, with the least work that virtio allows.

use core::ptr::{read_volatile, write_volatile};
use core::sync::atomic::Ordering::SeqCst;
use core::sync::atomic::fence;

use khv_abi::window::SOURCE_SLOTS;

use crate::attempt::{EXTERNAL_INTERRUPT, await_interrupt};
use crate::cost::marked;
use crate::devices::{AVAILABLE, INTERRUPT_ACK, QUEUE_NOTIFY, RING_SIZE, SLOT_0, USED, Window};
use crate::start::Machine;

const PINGS_CID: u64 = 3;
const PONGS_CID: u64 = 4;
const PORT: u32 = 5000;
const REQUEST: u16 = 1;
const RESPONSE: u16 = 2;
const DATA: u16 = 5;
const BUFFERS: usize = 0x400;
const BUFFER: usize = 0x100;

/// virtio 1.2, section 5.10.6, with its payload.
#[derive(Clone, Copy, Default)]
#[repr(C, packed(4))]
struct Packet {
    cids: [u64; 2],
    ports: [u32; 2],
    length: u32,
    kind: u16,
    operation: u16,
    flags: u32,
    credit: [u32; 2],
    payload: [u64; 8],
}

/// A ring in a page of its own, where entry N is always descriptor N.
struct Queue {
    number: u32,
    page: usize,
    offered: u16,
    taken: u16,
}

fn put<T>(address: usize, value: T) {
    // SAFETY: only the rings' pages are passed, which nothing else uses.
    unsafe { write_volatile(address as *mut T, value) }
}

fn get<T>(address: usize) -> T {
    // SAFETY: as above.
    unsafe { read_volatile(address as *const T) }
}

impl Queue {
    fn new(machine: &Machine, number: u32) -> Self {
        let page = machine.ring + 4096 * number as usize;
        for index in 0..RING_SIZE as usize {
            put(page + 16 * index, page + BUFFERS + BUFFER * index);
            put(page + 16 * index + 12, if number == 0 { 2u32 } else { 0 });
            put(page + AVAILABLE + 4 + 2 * index, index as u16);
        }
        // Sending needs no interrupt.
        put(page + AVAILABLE, number as u16);
        Self {
            number,
            page,
            offered: 0,
            taken: 0,
        }
    }

    fn buffer(&self, index: usize) -> usize {
        self.page + BUFFERS + BUFFER * (index % RING_SIZE as usize)
    }

    fn offer(&mut self, length: usize) {
        put(
            self.page + 16 * (self.offered as usize % RING_SIZE as usize) + 8,
            length as u32,
        );
        self.offered = self.offered.wrapping_add(1);
        fence(SeqCst);
        put(self.page + AVAILABLE + 2, self.offered);
        fence(SeqCst);
        if get::<u16>(self.page + USED) & 1 == 0 {
            Window::Calls.write(SLOT_0 + QUEUE_NOTIFY, self.number);
        }
    }
}

struct Stream {
    receive: Queue,
    transmit: Queue,
    /// The header of what it sends.
    next: Packet,
}

impl Stream {
    fn new(machine: &Machine, cids: [u64; 2]) -> Self {
        let [mut receive, transmit] = [0, 1].map(|number| Queue::new(machine, number));
        Window::Calls.set_up_queues(SLOT_0, &[(0, receive.page), (1, transmit.page)]);
        Window::Calls.listen(SOURCE_SLOTS);
        (0..RING_SIZE).for_each(|_| receive.offer(BUFFER));
        let next = Packet {
            cids,
            ports: [PORT; 2],
            kind: 1,
            credit: [1 << 16, 0],
            ..Packet::default()
        };
        Self {
            receive,
            transmit,
            next,
        }
    }

    fn send(&mut self, operation: u16, payload: [u64; 8]) {
        let length = if operation == DATA { 64 } else { 0 };
        put(
            self.transmit.buffer(self.transmit.offered.into()),
            Packet {
                operation,
                length,
                payload,
                ..self.next
            },
        );
        self.transmit
            .offer(size_of::<Packet>() - 64 + length as usize);
    }

    /// The next packet with this operation.
    fn receive(&mut self, operation: u16) -> Packet {
        loop {
            while get::<u16>(self.receive.page + USED + 2) == self.receive.taken {
                await_interrupt(EXTERNAL_INTERRUPT);
                // That lowers the line, so it needs no claim.
                Window::Calls.write(SLOT_0 + INTERRUPT_ACK, 1);
            }
            fence(SeqCst);
            let packet: Packet = get(self.receive.buffer(self.receive.taken.into()));
            self.receive.taken = self.receive.taken.wrapping_add(1);
            self.receive.offer(BUFFER);
            self.next.credit[1] += packet.length;
            if packet.operation == operation {
                return packet;
            }
        }
    }
}

pub fn ping(machine: &Machine, count: usize) {
    let mut stream = Stream::new(machine, [PINGS_CID, PONGS_CID]);
    stream.send(REQUEST, [0; 8]);
    stream.receive(RESPONSE);
    for turn in 0..count as u64 {
        let mut answer = [0; 8];
        marked(|| {
            stream.send(DATA, [turn; 8]);
            answer = stream.receive(DATA).payload;
        });
        assert_eq!(answer, [!turn; 8]);
    }
    say!("{count} came back");
}

pub fn pong(machine: &Machine) {
    let mut stream = Stream::new(machine, [PONGS_CID, PINGS_CID]);
    say!("listening");
    let request = stream.receive(REQUEST);
    stream.next.cids[1] = request.cids[0];
    stream.next.ports[1] = request.ports[0];
    stream.send(RESPONSE, [0; 8]);
    loop {
        let question = stream.receive(DATA).payload;
        stream.send(DATA, question.map(|it| !it));
    }
}
