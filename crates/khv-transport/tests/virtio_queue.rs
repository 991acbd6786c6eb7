//! Our rings beside virtio-queue's: the same chains give the same result, and each can go on where
//! the other has stopped.

mod common;

use std::io::{Read, Write};
use std::time::Duration;

use common::{Echo, FEATURES};
use khv_rig::{Buffer, Descriptor, Ring, wait_until};
use khv_transport::virtio_queue::{Queue, QueueState, QueueT};
use khv_transport::{Memory, Options, Runner};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

const SIZE: u16 = 32;
/// The bytes that buffers lie in. They may overlap.
const AREA: u32 = 4096;

/// A guest, and a VMM that keeps its ring in a virtio-queue `Queue`.
struct Vmm {
    memory: khv_rig::Memory,
    ring: Ring,
    area: u64,
    queue: Queue,
    runner: Runner,
}

impl Vmm {
    /// `index` is where both of the ring's indexes start.
    fn new(index: u16) -> Self {
        let memory = khv_rig::Memory::new(1 << 20);
        let mut ring = Ring::new(&memory, SIZE, FEATURES);
        ring.reset(index);
        let layout = ring.layout();
        let state = QueueState {
            max_size: SIZE,
            next_avail: index,
            next_used: index,
            event_idx_enabled: true,
            size: SIZE,
            ready: true,
            desc_table: layout.descriptors,
            avail_ring: layout.available,
            used_ring: layout.used,
        };
        let shared = Memory::new(memory.mapping().clone());
        let mut runner = Runner::new(Echo::new(), shared, Options::default());
        runner.set_features(FEATURES).unwrap();
        // No byte is `SLOW`.
        let area = memory.alloc_with(&Vec::from_iter((0..AREA).map(|at| (at % 199) as u8)));
        Self {
            queue: state.try_into().unwrap(),
            memory,
            ring,
            area,
            runner,
        }
    }

    fn resume(&mut self) -> khv_transport::Result<()> {
        let [kick, call] =
            [&self.ring.kick_fd, &self.ring.call_fd].map(|it| it.try_clone().unwrap());
        self.runner.resume_queue(0, &self.queue, kick, call)
    }

    fn serve_with_runner(&mut self) {
        self.resume().unwrap();
        let ring = &self.ring;
        wait_until("every request", || {
            ring.used_index() == ring.available_index()
        });
        self.queue = self.runner.pause_queue(0).unwrap().try_into().unwrap();
    }

    /// Does what `Echo` does.
    fn serve_with_virtio_queue(&mut self) {
        let memory = self.memory.mapping();
        while let Some(chain) = self.queue.pop_descriptor_chain(memory) {
            let mut bytes = Vec::new();
            chain
                .clone()
                .reader(memory)
                .unwrap()
                .read_to_end(&mut bytes)
                .unwrap();
            let written = chain.clone().writer(memory).unwrap().write(&bytes).unwrap();
            self.queue
                .add_used(memory, chain.head_index(), written as u32)
                .unwrap();
        }
    }

    fn add(&mut self, (readable, writable, indirect): &Request) {
        let place = |&(at, len): &(u32, u32)| (self.area + u64::from(at), len);
        let readable = readable
            .iter()
            .map(place)
            .map(|(at, len)| Buffer::readable(at, len));
        let writable = writable
            .iter()
            .map(place)
            .map(|(at, len)| Buffer::writable(at, len));
        let buffers: Vec<_> = readable.chain(writable).collect();
        match indirect {
            true => self.ring.add_indirect(&buffers),
            false => self.ring.add(&buffers),
        };
    }

    fn bytes(&self) -> Vec<u8> {
        self.memory.read_vec(self.area, AREA as usize)
    }

    /// Each completed request's head and length, and then all that buffers can hold.
    fn outcome(&mut self) -> (String, Vec<u8>) {
        let used: Vec<_> = std::iter::from_fn(|| self.ring.pop()).collect();
        (format!("{used:?}"), self.bytes())
    }
}

/// The offset and length of each readable buffer and each writable one, and whether their
/// descriptors are in a table of their own.
type Request = (Vec<(u32, u32)>, Vec<(u32, u32)>, bool);

fn request() -> impl Strategy<Value = Request> {
    let buffer = || (0..AREA - 200, 1..200u32);
    (vec(buffer(), 1..4), vec(buffer(), 0..4), any::<bool>())
}

/// Mostly right, so that long chains and tables are reached. Addresses are offsets.
fn descriptor() -> impl Strategy<Value = Descriptor> {
    let flags = prop::sample::select(vec![0, 1, 1, 1, 2, 2, 3, 3, 4, 5]);
    (0..u64::from(AREA) - 200, 0..200u32, flags, 0..=SIZE).prop_map(
        |(address, len, flags, next)| Descriptor {
            address,
            len,
            flags,
            next,
        },
    )
}

proptest! {
    #![proptest_config(Config { cases: 200, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn a_ring_that_changes_hands_gives_what_virtio_queue_alone_gives(
        index in prop_oneof![Just(0), 65_525..=u16::MAX],
        batches in vec((vec(request(), 0..5), prop::bool::weighted(0.7)), 1..6),
    ) {
        let (mut mixed, mut plain) = (Vmm::new(index), Vmm::new(index));
        for (requests, by_runner) in batches {
            for vmm in [&mut mixed, &mut plain] {
                requests.iter().for_each(|it| vmm.add(it));
                vmm.ring.kick();
            }
            match by_runner {
                true => mixed.serve_with_runner(),
                false => mixed.serve_with_virtio_queue(),
            }
            plain.serve_with_virtio_queue();
            prop_assert_eq!(mixed.outcome(), plain.outcome());
            let without_limit = |vmm: &Vmm| QueueState { max_size: 0, ..vmm.queue.state() };
            prop_assert_eq!(without_limit(&mixed), without_limit(&plain));
        }
    }

    /// virtio-queue cuts a malformed chain short, where we refuse it.
    #[test]
    fn any_table_is_refused_untouched_or_read_as_virtio_queue_reads_it(table in vec(descriptor(), usize::from(SIZE))) {
        let (mut ours, mut theirs) = (Vmm::new(0), Vmm::new(0));
        for vmm in [&mut ours, &mut theirs] {
            for (index, descriptor) in (0..).zip(&table) {
                vmm.ring.set_descriptor(index, Descriptor { address: vmm.area + descriptor.address, ..*descriptor });
            }
            vmm.ring.offer(0);
            vmm.ring.kick();
        }
        ours.runner.start_queue(0, common::queue_config(&ours.ring)).unwrap();
        wait_until("an answer", || ours.ring.used_index() == 1 || ours.ring.wait_error(Duration::ZERO));
        let written = |vmm: &Vmm| vmm.memory.load::<u32>(vmm.ring.layout().used + 8);
        if written(&ours) != 0 {
            theirs.serve_with_virtio_queue();
        }
        prop_assert_eq!((written(&ours), ours.bytes()), (written(&theirs), theirs.bytes()));
    }
}

#[test]
fn a_state_that_is_not_ready_or_not_at_rest_or_not_the_rings_is_refused() {
    let refusal = |change: fn(&mut Queue)| {
        let mut vmm = Vmm::new(7);
        change(&mut vmm.queue);
        vmm.resume().unwrap_err().to_string()
    };
    assert!(refusal(|it| it.set_ready(false)).contains("ready"));
    assert!(refusal(|it| it.set_next_avail(8)).contains("in flight"));
    let stale = refusal(|it| (it.set_next_avail(3), it.set_next_used(3)).0);
    assert!(
        stale.contains("used index 3, and guest memory has 7"),
        "{stale}"
    );
}
