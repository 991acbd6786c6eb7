//! Rings, descriptor layouts and notifications, with the device embedded.

mod common;

use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use common::{Echo, Embedded, FEATURES, SLOW, assert_echoes, queue_config, request};
use khv_rig::{Buffer, DEADLINE, Descriptor, Ring, feature, wait_until};
use khv_transport::vm_memory::{Bytes, GuestAddress, GuestMemoryMmap};
use khv_transport::{EventFd, Layout, MAX_SEGMENTS, Memory, Options, Poll, QueueConfig, Runner};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};

fn sleepy() -> Options {
    Options {
        poll: Poll::Off,
        ..Options::default()
    }
}

fn start(size: u16, features: u64) -> Embedded {
    Embedded::start(Echo::new(), size, features, sleepy())
}

fn seeded(cases: u32) -> TestRunner {
    TestRunner::new(Config {
        cases,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    })
}

#[test]
fn every_ring_size_from_2_to_32768_can_be_filled_twice() {
    for size in (1..=15).map(|power| 1u16 << power) {
        let mut guest = start(size, FEATURES);
        let buffer = [Buffer::readable(guest.memory.alloc(1), 1)];
        for _ in 0..2 {
            (0..size).for_each(|_| _ = guest.ring.add(&buffer));
            guest.ring.kick();
            (0..size).for_each(|_| _ = guest.ring.wait());
        }
        assert_echoes(&guest.memory, &mut guest.ring);
    }
}

#[test]
fn any_layout_of_descriptors_gives_the_same_two_byte_streams() {
    let guest = std::cell::RefCell::new(start(64, FEATURES));
    let pieces = || vec(0..300u32, 1..12);
    let cases = (pieces(), pieces(), any::<bool>(), 0..16u64);
    let check = |(sent, room, indirect, misalignment): (Vec<u32>, Vec<u32>, bool, u64)| {
        let Embedded { memory, ring, .. } = &mut *guest.borrow_mut();
        let place = |len: u32| memory.alloc(len as usize + 32) + misalignment;
        let (mut data, mut buffers) = (Vec::new(), Vec::new());
        for &len in &sent {
            let piece: Vec<u8> = (0..len)
                .map(|n| (n as usize + data.len()) as u8 % 199)
                .collect();
            buffers.push(Buffer::readable(place(len), len));
            memory.write(buffers.last().unwrap().address, &piece);
            data.extend(piece);
        }
        buffers.extend(room.iter().map(|&len| Buffer::writable(place(len), len)));
        match indirect {
            true => ring.add_indirect(&buffers),
            false => ring.add(&buffers),
        };
        ring.kick();
        let written = ring.wait().len as usize;

        let capacity = room.iter().sum::<u32>() as usize;
        prop_assert_eq!(written, data.len().min(capacity));
        let mut received = Vec::new();
        for buffer in &buffers[sent.len()..] {
            let mut bytes = memory.read_vec(buffer.address, buffer.len as usize + 1);
            prop_assert_eq!(bytes.pop(), Some(0), "a byte past the buffer was written");
            received.extend(bytes);
        }
        data.resize(capacity, 0);
        prop_assert_eq!(received, data);
        Ok(())
    };
    seeded(500).run(&cases, check).unwrap();
}

#[test]
fn a_direct_descriptor_may_lead_to_a_misaligned_indirect_table() {
    let Embedded {
        memory,
        ring,
        runner: _runner,
        ..
    } = &mut start(8, FEATURES);
    let [sent, room] = request(memory, b"mixed");
    let table = memory.alloc(32) + 3;
    let entry = [&room.address.to_le_bytes()[..], &[5, 0, 0, 0, 2, 0, 0, 0]].concat();
    memory.write(table, &entry);
    let head = ring.add(&[sent, room]);
    ring.set_descriptor(head + 1, descriptor(table, 16, Descriptor::INDIRECT, 0));
    ring.kick();
    assert_eq!(ring.wait().len, 5);
    assert_eq!(memory.read_vec(room.address, 5), b"mixed");
}

#[test]
fn a_buffer_may_run_across_two_regions() {
    let ranges = [(GuestAddress(0), 0x2000), (GuestAddress(0x2000), 0x2000)];
    let memory = GuestMemoryMmap::<()>::from_ranges(&ranges).unwrap();
    memory.write_slice(b"across", GuestAddress(0x1ffd)).unwrap();
    memory
        .write_obj(descriptor(0x1ffd, 6, Descriptor::NEXT, 1), GuestAddress(0))
        .unwrap();
    memory
        .write_obj(
            descriptor(0x3000, 6, Descriptor::WRITE, 0),
            GuestAddress(16),
        )
        .unwrap();
    memory.write_obj(1u16, GuestAddress(0x102)).unwrap();

    let mut runner = Runner::new(Echo::new(), Memory::new(memory.clone()), sleepy());
    let config = QueueConfig {
        layout: Layout {
            size: 2,
            descriptors: 0,
            available: 0x100,
            used: 0x200,
        },
        kick: EventFd::new(0).unwrap(),
        call: None,
        error: None,
    };
    runner.start_queue(0, config).unwrap();
    wait_until("the request to complete", || {
        memory.read_obj::<u16>(GuestAddress(0x202)).unwrap() == 1
    });
    assert_eq!(
        &memory.read_obj::<[u8; 6]>(GuestAddress(0x3000)).unwrap(),
        b"across"
    );
}

#[test]
fn a_chain_may_have_as_many_buffers_as_the_limit_even_in_a_small_ring() {
    let mut guest = start(2, FEATURES);
    let buffer = Buffer::readable(guest.memory.alloc(1), 1);
    guest.ring.add_indirect(&[buffer; MAX_SEGMENTS]);
    guest.ring.kick();
    guest.ring.wait();
    assert_eq!(guest.stats().bytes_from_guest, MAX_SEGMENTS as u64);
}

#[test]
fn a_batch_costs_one_interrupt_and_none_if_the_driver_wants_none() {
    for features in [FEATURES, feature::VERSION_1] {
        let mut guest = start(64, features);
        let buffers = request(&guest.memory, b"x");
        let mut batch = |wanted: bool| {
            guest.runner.stop_queue(0);
            guest.ring.reset(0);
            if !wanted {
                guest.ring.disable_interrupts();
            }
            (0..32).for_each(|_| _ = guest.ring.add(&buffers));
            guest.ring.publish();
            guest
                .runner
                .start_queue(0, queue_config(&guest.ring))
                .unwrap();
            wait_until("the batch", || guest.ring.used_index() == 32);
            guest.runner.stop_queue(0);
            guest.ring.call_fd.read().unwrap_or(0)
        };
        assert_eq!((batch(true), batch(false)), (1, 0));
    }
}

#[test]
fn an_interrupt_comes_when_the_used_index_jumps_past_used_event_also_at_the_wrap() {
    for first in [0, 65533u16] {
        for (event, wanted) in [(0, 1), (3, 1), (7, 1), (8, 0), (u16::MAX, 0)] {
            let mut guest = start(16, FEATURES);
            guest.runner.stop_queue(0);
            guest.ring.reset(first);
            guest
                .runner
                .start_queue(0, queue_config(&guest.ring))
                .unwrap();
            let _resumed = guest.ring.call_fd.read();

            guest.ring.set_used_event(first.wrapping_add(event));
            let buffers = request(&guest.memory, b"x");
            (0..8).for_each(|_| _ = guest.ring.add(&buffers));
            guest.ring.kick();
            wait_until("the batch", || {
                guest.ring.used_index() == first.wrapping_add(8)
            });
            guest.runner.stop_queue(0);
            assert_eq!(
                guest.ring.call_fd.read().unwrap_or(0),
                wanted,
                "{first} + {event}"
            );
        }
    }
}

#[test]
fn buffers_that_arrive_as_kicks_are_enabled_again_never_stall() {
    let brief = Poll::Adaptive(Duration::from_micros(2));
    for (features, poll) in [
        (FEATURES, Poll::Off),
        (FEATURES, brief),
        (feature::VERSION_1, Poll::Off),
    ] {
        let options = Options { poll, ..sleepy() };
        let mut guest = Embedded::start(Echo::new(), 4, features, options);
        let buffers = request(&guest.memory, b"x");
        guest.runner.stop_queue(0);
        guest.ring.reset(60_000);
        guest
            .runner
            .start_queue(0, queue_config(&guest.ring))
            .unwrap();
        // Two in flight, so that one is added just as the worker runs out of work.
        guest.ring.add(&buffers);
        for round in 0..20_000 {
            (0..round % 64).for_each(|_| std::hint::spin_loop());
            guest.ring.add(&buffers);
            guest.ring.kick();
            guest.ring.wait();
        }
    }
}

#[test]
fn completions_may_overtake_each_other_and_a_stop_drains_the_rest() {
    let mut guest = start(8, FEATURES);
    let slow = guest.ring.add(&request(&guest.memory, &[SLOW]));
    assert_echoes(&guest.memory, &mut guest.ring);
    assert_eq!(guest.runner.stop_queue(0), Some(2));
    assert_eq!(guest.ring.pop().unwrap().head, slow);
}

#[test]
fn a_new_memory_table_drains_what_is_in_flight_first() {
    let device = Echo::new();
    let mut guest = Embedded::start(device.clone(), 8, FEATURES, sleepy());
    guest.ring.add(&request(&guest.memory, &[SLOW]));
    guest.ring.kick();
    device.wait_until_held(1);
    guest
        .runner
        .set_memory(Memory::new(guest.memory.mapping().clone()));
    assert!(guest.ring.pop().is_some());
    assert_echoes(&guest.memory, &mut guest.ring);
}

#[test]
fn a_ring_that_is_misplaced_is_refused_by_name() {
    let mut guest = start(8, FEATURES);
    let good = common::layout(&guest.ring);
    let end = guest.memory.end();
    for (layout, reason) in [
        (
            Layout { size: 0, ..good },
            "its size, 0, is not a power of two",
        ),
        (
            Layout { size: 24, ..good },
            "its size, 24, is not a power of two",
        ),
        (
            Layout {
                descriptors: good.descriptors + 8,
                ..good
            },
            "not aligned to 16",
        ),
        (
            Layout {
                available: 0,
                ..good
            },
            "available ring at 0x0 is outside",
        ),
        (
            Layout {
                used: end - 68,
                ..good
            },
            "used ring at",
        ),
    ] {
        let config = QueueConfig {
            layout,
            ..queue_config(&guest.ring)
        };
        let error = guest.runner.start_queue(1, config).unwrap_err().to_string();
        assert!(
            error.starts_with("cannot start queue 1") && error.contains(reason),
            "{error}"
        );
    }
    assert!(
        guest
            .runner
            .start_queue(2, queue_config(&guest.ring))
            .is_err()
    );
    assert_echoes(&guest.memory, &mut guest.ring);
}

fn descriptor(address: u64, len: u32, flags: u16, next: u16) -> Descriptor {
    Descriptor {
        address,
        len,
        flags,
        next,
    }
}

#[test]
fn a_malformed_ring_fails_once_and_alone_and_works_after_a_restart() {
    const NEXT: u16 = Descriptor::NEXT;
    const INDIRECT: u16 = Descriptor::INDIRECT;
    fn chain(ring: &mut Ring, descriptors: &[Descriptor]) {
        (0..)
            .zip(descriptors)
            .for_each(|(index, &d)| ring.set_descriptor(index, d));
        ring.offer(0);
        ring.publish();
    }
    type Spoil = fn(&mut Ring, &khv_rig::Memory, u64);
    let cases: [(&str, Spoil); 15] = [
        ("loop", |r, _, at| chain(r, &[descriptor(at, 1, NEXT, 0)])),
        ("empty loop", |r, _, at| {
            chain(r, &[descriptor(at, 0, NEXT, 0)])
        }),
        ("next", |r, _, at| chain(r, &[descriptor(at, 1, NEXT, 8)])),
        ("outside", |r, _, _| chain(r, &[descriptor(0, 1, 0, 0)])),
        ("past the end", |r, m, _| {
            chain(r, &[descriptor(m.end() - 1, 2, 0, 0)])
        }),
        ("wrapping", |r, _, _| {
            chain(r, &[descriptor(u64::MAX, 2, 0, 0)])
        }),
        ("order", |r, _, at| {
            chain(
                r,
                &[descriptor(at, 1, NEXT | 2, 1), descriptor(at, 1, 0, 0)],
            )
        }),
        ("table length", |r, _, at| {
            chain(r, &[descriptor(at, 24, INDIRECT, 0)])
        }),
        ("table outside", |r, m, _| {
            chain(r, &[descriptor(m.end() - 16, 32, INDIRECT, 0)])
        }),
        ("nested", |r, m, at| {
            m.store(at, descriptor(at, 16, INDIRECT, 0));
            chain(r, &[descriptor(at, 16, INDIRECT, 0)]);
        }),
        ("too long", |r, _, at| {
            r.add_indirect(&[Buffer::readable(at, 1); MAX_SEGMENTS + 1]);
            r.publish();
        }),
        ("4 GiB", |r, _, at| {
            r.add_indirect(&[Buffer::writable(at, 128 << 20); 32]);
            r.publish();
        }),
        ("head", |r, _, _| {
            r.offer(8);
            r.publish();
        }),
        ("head in use", |r, m, at| {
            m.write(at, &[SLOW]);
            r.offer(0);
            chain(r, &[descriptor(at, 1, 0, 0)]);
        }),
        ("available index", |r, _, _| r.set_available_index(9)),
    ];
    for (name, spoil) in cases {
        let mut guest = start(8, FEATURES);
        let mut other = Ring::new(&guest.memory, 8, FEATURES);
        guest.runner.start_queue(1, queue_config(&other)).unwrap();

        spoil(&mut guest.ring, &guest.memory, guest.memory.alloc(64));
        guest.ring.notify();
        assert!(guest.ring.wait_error(DEADLINE), "{name}");
        (0..100).for_each(|_| guest.ring.notify());
        assert_echoes(&guest.memory, &mut other);

        guest.runner.stop_queue(0);
        assert_eq!(guest.stats().failures, 1, "{name}");
        guest.ring.reset(0);
        guest
            .runner
            .start_queue(0, queue_config(&guest.ring))
            .unwrap();
        assert_echoes(&guest.memory, &mut guest.ring);
    }
}

#[test]
fn any_bytes_in_a_ring_are_served_or_fail_it() {
    type Entry = (u64, u32, u16, u16);
    let entry = (0..5000u64, 0..80u32, 0..8u16, 0..9u16);
    let cases = (vec(entry, 8), vec(0..9u16, 1..9));
    let check = |(table, heads): (Vec<Entry>, Vec<u16>)| {
        let device = Echo::new();
        device.shared.hurry.store(true, SeqCst);
        let mut guest = Embedded::start(device, 8, FEATURES, sleepy());
        for (index, (offset, len, flags, next)) in (0..).zip(table) {
            // Either the table itself, to be read as an indirect one, or near the end of memory.
            let address = match flags & Descriptor::INDIRECT {
                0 => guest.memory.end() + 16 - offset,
                _ => guest.ring.layout().descriptors + offset % 128,
            };
            guest
                .ring
                .set_descriptor(index, descriptor(address, len & !7, flags, next));
        }
        heads.iter().for_each(|&head| guest.ring.offer(head));
        guest.ring.kick();
        wait_until("an outcome", || {
            usize::from(guest.ring.used_index()) == heads.len() || guest.stats().failures == 1
        });
        prop_assert!(guest.runner.stop_queue(0).is_some(), "the worker has died");
        Ok(())
    };
    seeded(150).run(&cases, check).unwrap();
}
