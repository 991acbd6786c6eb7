//! A driver whose rings are sound, whatever its requests say.
//!
//! It checks what holds for every device: a chain completes once at most, with no more bytes than it
//! has room for, and nothing changes but the used rings and the writable buffers of chains in flight.

use std::collections::BTreeMap;
use std::sync::Arc;

use arbitrary::Arbitrary;
use khv_transport::{Device, Layout, Stepper};

use crate::{F_INDIRECT, F_NEXT, F_WRITE, GuestMemory, descriptor};

const SIZE: u16 = 16;
/// The room that one ring takes. All of them fit in the first page.
const RING: u64 = 512;
const RING_FEATURES: u64 = 1 << 28 | 1 << 29 | 1 << 32;

/// Where descriptors divide a request's readable bytes, and its writable ones.
#[derive(Arbitrary, Clone, Copy, Debug, Default)]
pub struct Cuts {
    readable: Option<(u8, Option<u8>)>,
    writable: Option<(u8, Option<u8>)>,
    indirect: bool,
}

/// A request that has completed.
#[derive(Debug)]
pub struct Used {
    pub queue: u16,
    /// Its place among the queue's requests, as they were added.
    pub number: u16,
    pub request: Vec<u8>,
    /// All the writable bytes.
    pub reply: Vec<u8>,
    /// How many of them the device says that it wrote.
    pub len: usize,
}

struct Flight {
    number: u16,
    request: Vec<u8>,
    writable: Vec<(u64, usize)>,
    descriptors: Vec<u16>,
}

struct Ring {
    layout: Layout,
    free: Vec<u16>,
    flights: BTreeMap<u16, Flight>,
    added: u16,
    reaped: u16,
}

pub struct Driver {
    pub memory: GuestMemory,
    pub features: u64,
    stepper: Stepper,
    rings: Vec<Ring>,
    /// No byte of memory is used twice.
    unused: u64,
}

impl Driver {
    /// Buffers end here. The rest of memory is the target's.
    pub const BUFFERS_END: u64 = GuestMemory::END - (32 << 10);

    /// Accepts the device's features but for those `refused`, and starts every queue.
    pub fn new(device: Arc<dyn Device>, refused: u64) -> Self {
        let features = (device.features() | RING_FEATURES) & !refused;
        let memory = GuestMemory::zeroed();
        let ring = |queue| {
            let start = GuestMemory::BASE + u64::from(queue) * RING;
            Ring {
                layout: Layout {
                    size: SIZE,
                    descriptors: start,
                    available: start + 256,
                    used: start + 320,
                },
                free: (0..SIZE).collect(),
                flights: BTreeMap::new(),
                added: 0,
                reaped: 0,
            }
        };
        let mut driver = Self {
            memory,
            features,
            rings: (0..device.queue_count()).map(ring).collect(),
            stepper: Stepper::new(device, memory.table(), features, SIZE),
            unused: GuestMemory::BASE + 7000,
        };
        driver.start_all();
        driver
    }

    fn start_all(&mut self) {
        (0..self.rings.len() as u16).for_each(|queue| self.restart(queue));
    }

    /// Stops a queue and starts it again, as a VMM does. The device may refuse it.
    pub fn restart(&mut self, queue: u16) {
        let queue = queue % self.rings.len() as u16;
        let layout = self.rings[usize::from(queue)].layout;
        let _ = self.stepper.start(queue, layout);
    }

    /// Replaces the handlers, as a daemon's successor does.
    pub fn succeed(&mut self) {
        self.stepper.succeed();
        self.start_all();
    }

    pub fn in_flight(&self, queue: u16) -> usize {
        self.rings[usize::from(queue)].flights.len()
    }

    /// Adds a request with `room` writable bytes, unless memory or the ring is full.
    pub fn add(&mut self, queue: u16, request: &[u8], room: usize, cuts: Cuts) -> bool {
        let readable = cut(request.len(), cuts.readable).map(|len| (len, 0));
        let writable = cut(room, cuts.writable).map(|len| (len, F_WRITE));
        let mut parts: Vec<_> = readable.chain(writable).collect();
        if parts.is_empty() {
            parts.push((0, 0));
        }
        let count = if cuts.indirect { 1 } else { parts.len() };
        let ring = &mut self.rings[usize::from(queue)];
        let needed = (request.len() + room + 17 * parts.len()) as u64;
        if ring.free.len() < count || self.unused + needed > Self::BUFFERS_END {
            return false;
        }

        let mut flight = Flight {
            number: ring.added,
            request: request.to_vec(),
            writable: Vec::new(),
            descriptors: ring.free.drain(..count).collect(),
        };
        let (head, memory) = (flight.descriptors[0], self.memory);
        let entry = |table: u64, index: u16| table + 16 * u64::from(index);
        let (mut table, mut indices) = (ring.layout.descriptors, flight.descriptors.clone());
        if cuts.indirect {
            let len = 16 * parts.len() as u32;
            // A table cannot lie in two regions.
            if self.unused % 4096 + u64::from(len) > 4096 {
                self.unused = self.unused.next_multiple_of(4096);
            }
            memory.write(
                entry(table, head),
                &descriptor(self.unused, len, F_INDIRECT, 0),
            );
            (table, indices) = (self.unused, (0..parts.len() as u16).collect());
            self.unused += u64::from(len);
        }
        let mut rest = request;
        for (number, &(len, flags)) in parts.iter().enumerate() {
            // The byte between two buffers shows an overrun.
            let address = self.unused + 1;
            self.unused = address + len as u64;
            if flags == F_WRITE {
                flight.writable.push((address, len));
            } else {
                memory.write(address, rest.split_off(..len).unwrap());
            }
            let next = indices.get(number + 1);
            let flags = flags | next.map_or(0, |_| F_NEXT);
            let bytes = descriptor(address, len as u32, flags, *next.unwrap_or(&0));
            memory.write(entry(table, indices[number]), &bytes);
        }

        let place = ring.layout.available + 4 + 2 * u64::from(ring.added % SIZE);
        ring.added = ring.added.wrapping_add(1);
        memory.write(place, &head.to_le_bytes());
        memory.write(ring.layout.available + 2, &ring.added.to_le_bytes());
        ring.flights.insert(head, flight);
        true
    }

    /// Lets the device work until it is idle, and returns what it has completed, queue by queue.
    pub fn run(&mut self) -> Vec<Used> {
        self.stepper.run();
        let (memory, mut completed) = (self.memory, Vec::new());
        for (queue, ring) in (0..).zip(&mut self.rings) {
            memory.accept(ring.layout.used, 6 + 8 * usize::from(SIZE));
            for &(address, len) in ring.flights.values().flat_map(|flight| &flight.writable) {
                memory.accept(address, len);
            }
            while u64::from(ring.reaped) != memory.number(ring.layout.used + 2, 2) {
                let entry = ring.layout.used + 4 + 8 * u64::from(ring.reaped % SIZE);
                let (head, len) = (memory.number(entry, 4), memory.number(entry + 4, 4));
                let flight = ring.flights.remove(&head.try_into().unwrap());
                let flight = flight.expect("the completed chain is in flight");
                let buffers = flight.writable.iter();
                let buffers: Vec<_> = buffers.map(|&(at, len)| memory.read(at, len)).collect();
                let used = Used {
                    queue,
                    number: flight.number,
                    request: flight.request,
                    reply: buffers.concat(),
                    len: len as usize,
                };
                assert!(used.len <= used.reply.len(), "{len} bytes do not fit");
                ring.reaped = ring.reaped.wrapping_add(1);
                ring.free.extend(flight.descriptors);
                completed.push(used);
            }
        }
        completed
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        self.run();
        self.memory.check();
    }
}

/// The lengths of the pieces of `len` bytes. Only a cut makes an empty one.
fn cut(mut len: usize, cuts: Option<(u8, Option<u8>)>) -> impl Iterator<Item = usize> {
    let mut pieces = Vec::new();
    for most in cuts
        .iter()
        .flat_map(|cuts| [Some(cuts.0), cuts.1])
        .flatten()
    {
        pieces.push(len.min(most.into()));
        len = len.saturating_sub(most.into());
    }
    pieces.into_iter().chain((len != 0).then_some(len))
}
