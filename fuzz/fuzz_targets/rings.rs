//! A driver that breaks any rule of the ring, and a handler that does all that it may in any order.
//!
//! Each chain that is popped must be what the specification says that its descriptors mean. A queue
//! fails only for a reason, and one that never does completes each chain exactly once.

#![no_main]

use std::sync::{Arc, Mutex};
use std::{io, mem};

use arbitrary::Arbitrary;
use khv_fuzz::{F_INDIRECT, F_NEXT, F_WRITE, GuestMemory, Number, descriptor};
use khv_transport::{
    Activation, Chain, Device, Handler, Layout, MAX_SEGMENTS, Queue, Stepper, Wake,
};

const BASE: u64 = GuestMemory::BASE;
/// The ring has this much to itself, unless a buffer is laid over it.
const RING_END: u64 = BASE + 1024;
const F_EVENT_IDX: u64 = 1 << 29;

#[derive(Arbitrary, Debug)]
struct Input {
    order: u8,
    event_idx: bool,
    first_index: i8,
    steps: Vec<Step>,
}

#[derive(Arbitrary, Clone, Copy, Debug)]
enum Address {
    Table(u8),
    Inside(u16),
    /// Around the end of the first region, or of the second.
    Edge(bool, i8),
    Any(Number),
}

impl Address {
    fn get(self) -> u64 {
        match self {
            Self::Table(entry) => BASE + 16 * u64::from(entry % 128),
            Self::Inside(offset) => RING_END + u64::from(offset),
            Self::Edge(false, by) => (BASE + 8192).wrapping_add_signed(by.into()),
            Self::Edge(true, by) => GuestMemory::END.wrapping_add_signed(by.into()),
            Self::Any(number) => number.get(),
        }
    }
}

#[derive(Arbitrary, Debug)]
enum Step {
    /// Where the descriptor goes; then its address, length, flags and next.
    Describe(Address, Address, Number, u8, u8),
    Offer(u8),
    Jump(Number),
    Suppress(bool, u16),
    Run(Vec<Action>),
    Restart,
    Succeed,
}

#[derive(Arbitrary, Clone, Copy, Debug)]
enum Action {
    Pop,
    Unpop,
    /// Which chain; and how many bytes to skip, and to fill.
    Complete(u8, u16, u16),
    Publish,
}

/// Addresses and lengths: the readable buffers, and the writable.
type Buffers = [Vec<(u64, u64)>; 2];

/// What a chain means (virtio 1.2, 2.7.5), within this crate's limits, or `None` if it is malformed.
fn walk(memory: GuestMemory, size: u16, head: u16) -> Option<Buffers> {
    let (mut table, mut size, mut index) = (BASE, u64::from(size), u64::from(head));
    let (mut buffers, mut indirect, mut segments) = (Buffers::default(), false, 0);
    for _ in 0..=MAX_SEGMENTS {
        let entry = (index < size).then_some(table + 16 * index)?;
        let (address, rest) = (memory.number(entry, 8), memory.number(entry + 8, 8));
        let (len, flags) = (rest & 0xffff_ffff, (rest >> 32) as u16);
        let pieces = memory.locate(address, len)?.len();
        if flags & F_INDIRECT != 0 {
            (!indirect && flags & F_NEXT == 0 && len % 16 == 0 && pieces == 1).then_some(())?;
            (table, size, index, indirect) = (address, len / 16, 0, true);
            continue;
        }
        let writable = flags & F_WRITE != 0;
        segments += pieces;
        (segments <= MAX_SEGMENTS && (writable || buffers[1].is_empty())).then_some(())?;
        buffers[usize::from(writable)].push((address, len));
        if flags & F_NEXT == 0 {
            return Some(buffers);
        }
        index = rest >> 48;
    }
    None
}

struct World {
    memory: GuestMemory,
    size: u16,
    script: Vec<Action>,
    /// Heads that were made available, and that the handler has not completed.
    owed: Vec<u16>,
    /// Heads that it has completed, and that the driver has not seen yet.
    completed: Vec<u16>,
    /// The ring's own bytes have been tampered with, so the two above mean nothing.
    garbled: bool,
}

#[derive(Clone)]
struct Scripted(Arc<Mutex<World>>);

impl Device for Scripted {
    fn id(&self) -> u32 {
        1
    }

    fn handler(&self, _: &Activation) -> io::Result<Box<dyn Handler>> {
        Ok(Box::new(Player(self.clone(), Vec::new())))
    }
}

struct Player(Scripted, Vec<(Chain, Buffers)>);

impl Handler for Player {
    fn process(&mut self, queues: &mut [Queue], _: &mut Wake) -> io::Result<()> {
        let (queue, held) = (&mut queues[0], &mut self.1);
        let world = &mut *self.0.0.lock().unwrap();
        for action in mem::take(&mut world.script) {
            match action {
                Action::Pop => held.extend(world.pop(queue, held)),
                Action::Unpop => held.pop().into_iter().for_each(|held| queue.unpop(held.0)),
                Action::Complete(..) if held.is_empty() => {}
                Action::Complete(pick, skip, len) => {
                    let (chain, [_, writable]) = held.remove(usize::from(pick) % held.len());
                    let writer = chain.writer().skip(skip.into());
                    writer.limit(len.into()).fill(pick);
                    world.filled(&writable, skip.into(), len.into(), pick);
                    let owed = world.owed.iter().position(|&head| head == chain.head());
                    assert!(owed.map(|at| world.owed.remove(at)).is_some() || world.garbled);
                    world.completed.push(chain.head());
                    queue.complete(chain, 0);
                }
                Action::Publish => queue.publish(),
            }
        }
        Ok(())
    }

    /// What it holds goes stale, as if its daemon had been killed.
    fn queues_changed(&mut self, _: &mut [Queue]) {
        self.1.clear();
    }
}

impl World {
    fn pop(&mut self, queue: &mut Queue, held: &[(Chain, Buffers)]) -> Option<(Chain, Buffers)> {
        let was_running = queue.is_running();
        let Some(chain) = queue.pop() else {
            let is_bad = |&head: &u16| {
                let uses = self.owed.iter().chain(&self.completed);
                uses.filter(|&&other| other == head).count() > 1
                    || walk(self.memory, self.size, head).is_none()
            };
            let failed = was_running && !queue.is_running();
            assert!(!failed || self.garbled || self.owed.iter().any(is_bad));
            return None;
        };
        assert!(held.iter().all(|(other, _)| other.head() != chain.head()));
        let buffers = walk(self.memory, self.size, chain.head()).expect("the chain is sound");
        let found: [Vec<_>; 2] = [
            chain.reader().iovecs().collect(),
            chain.writer().iovecs().collect(),
        ];
        for (found, buffers) in found.iter().zip(&buffers) {
            let locate = |&(address, len): &(u64, u64)| self.memory.locate(address, len).unwrap();
            let found = found.iter().map(|it| (it.iov_base.cast(), it.iov_len));
            assert!(found.eq(buffers.iter().flat_map(locate)));
        }
        Some((chain, buffers))
    }

    fn filled(&mut self, buffers: &[(u64, u64)], mut skip: u64, mut left: u64, byte: u8) {
        for &(address, len) in buffers {
            let count = len.saturating_sub(skip).min(left);
            if count != 0 {
                (self.memory).expect(address + skip, &vec![byte; count as usize]);
                self.garbled |= address < RING_END;
            }
            (skip, left) = (skip.saturating_sub(len), left - count);
        }
    }
}

libfuzzer_sys::fuzz_target!(|input: Input| {
    let (memory, size) = (GuestMemory::zeroed(), 1 << (input.order % 6));
    let layout = Layout {
        size,
        descriptors: BASE,
        available: BASE + 512,
        used: BASE + 640,
    };
    let (mut added, mut reaped) = (input.first_index as u16, input.first_index as u16);
    let set = |address, value: u16| memory.write(address, &value.to_le_bytes());
    set(layout.available + 2, added);
    set(layout.used + 2, added);
    let device = Scripted(Arc::new(Mutex::new(World {
        memory,
        size,
        script: Vec::new(),
        owed: Vec::new(),
        completed: Vec::new(),
        garbled: false,
    })));
    let world = || device.0.lock().unwrap();
    let features = F_EVENT_IDX * u64::from(input.event_idx);
    let mut stepper = Stepper::new(Arc::new(device.clone()), memory.table(), features, size);
    stepper.start(0, layout).unwrap();

    let finish = [Action::Pop, Action::Complete(0, 0, 0), Action::Publish].repeat(size.into());
    let finish = [Step::Succeed, Step::Run(finish)];
    for step in input.steps.into_iter().take(100).chain(finish) {
        match step {
            Step::Describe(at, address, len, flags, next) => {
                let bytes = descriptor(address.get(), len.get() as u32, flags.into(), next.into());
                if memory.locate(at.get(), 16).is_some() {
                    memory.write(at.get(), &bytes);
                    world().garbled |= (layout.available - 15..RING_END).contains(&at.get());
                }
            }
            Step::Offer(head) => {
                let place = layout.available + 4 + 2 * u64::from(added % size);
                added = added.wrapping_add(1);
                set(place, head.into());
                set(layout.available + 2, added);
                world().owed.push(head.into());
                world().garbled |= added.wrapping_sub(reaped) > size;
            }
            Step::Jump(by) => {
                added = added.wrapping_add(by.get() as u16);
                set(layout.available + 2, added);
                world().garbled = true;
            }
            Step::Suppress(flag, event) => {
                set(layout.available, flag.into());
                set(layout.available + 4 + 2 * u64::from(size), event);
            }
            Step::Restart | Step::Succeed => {
                if matches!(step, Step::Succeed) {
                    stepper.succeed();
                }
                stepper.start(0, layout).unwrap();
                // A ring that stops offers the chains that were overtaken again.
                memory.accept(layout.available + 4, 2 * usize::from(size));
            }
            Step::Run(script) => {
                world().script = script;
                stepper.run();
            }
        }
        memory.accept(layout.used, 6 + 8 * usize::from(size));
        let completed = mem::take(&mut world().completed);
        if !world().garbled {
            for head in completed {
                let entry = layout.used + 4 + 8 * u64::from(reaped % size);
                assert_eq!(memory.number(entry, 4), u64::from(head));
                reaped = reaped.wrapping_add(1);
            }
            assert_eq!(memory.number(layout.used + 2, 2), u64::from(reaped));
        }
    }
    let world = world();
    assert!(world.garbled || !stepper.is_running(0) || world.owed.is_empty());
    memory.check();
    drop(world);
});
