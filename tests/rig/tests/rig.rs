//! The rig's own checks: other tests are only as good as it is.

use std::cell::RefCell;
use std::process::Command;

use khv_rig::bench::{Bench, Sample, median};
use khv_rig::{Buffer, Memory, Process, Ring, Used, feature, in_network_namespace, sh};
use virtio_queue::{Queue, QueueT};

/// rust-vmm's device side of `ring`, starting at `index`.
fn device(ring: &mut Ring, index: u16) -> Queue {
    ring.reset(index);
    let layout = ring.layout();
    let mut queue = Queue::new(layout.size).unwrap();
    queue.set_desc_table_address(Some(layout.descriptors as u32), None);
    queue.set_avail_ring_address(Some(layout.available as u32), None);
    queue.set_used_ring_address(Some(layout.used as u32), None);
    queue.set_next_avail(index);
    queue.set_next_used(index);
    queue.set_event_idx(true);
    queue.set_ready(true);
    queue
}

#[test]
fn virtio_queue_reads_the_chains_that_the_ring_wrote_across_the_wrap() {
    let memory = Memory::new(1 << 20);
    let mut ring = Ring::new(&memory, 4, feature::EVENT_IDX);
    let mut queue = device(&mut ring, 65530);
    let mut chain = Buffer::readable(memory.alloc(16), 16).split(&[5]);
    chain.push(Buffer::writable(memory.alloc(9), 9));
    for round in 0..20 {
        let head = if round % 2 == 0 {
            ring.add(&chain)
        } else {
            ring.add_indirect(&chain)
        };
        assert!(ring.kick());
        assert!(!ring.kick(), "nothing new was added");
        let seen = queue.pop_descriptor_chain(memory.mapping()).unwrap();
        let seen = seen.map(|d| Buffer {
            address: d.addr().0,
            len: d.len(),
            writable: d.is_write_only(),
        });
        assert_eq!(seen.collect::<Vec<_>>(), chain);
        assert!(!ring.enable_interrupts());
        queue.add_used(memory.mapping(), head, round).unwrap();
        assert!(queue.needs_notification(memory.mapping()).unwrap());
        queue.enable_notification(memory.mapping()).unwrap();
        assert_eq!(ring.pop(), Some(Used { head, len: round }));
        assert_eq!(ring.free(), 4);
    }
}

#[test]
#[should_panic(expected = "not outstanding")]
fn a_double_completion_is_caught() {
    let memory = Memory::new(1 << 20);
    let mut ring = Ring::new(&memory, 4, 0);
    let mut queue = device(&mut ring, 0);
    let head = ring.add(&[Buffer::writable(memory.alloc(1), 1)]);
    for _ in 0..2 {
        queue.add_used(memory.mapping(), head, 0).unwrap();
        ring.pop();
    }
}

#[test]
fn a_process_outlives_the_thread_that_started_it_but_not_its_guard() {
    let start = || Process::spawn(Command::new("sh").args(["-c", "echo up >&2; exec sleep 600"]));
    let mut process = std::thread::spawn(start).join().unwrap();
    process.wait_for_output("up");
    process.wait_until_idle();
    assert!(process.is_running() && process.memory().own > 0);
    let entry = format!("/proc/{}", process.id());
    drop(process);
    assert!(!std::fs::exists(entry).unwrap());
}

#[test]
fn a_namespace_has_only_loopback() {
    in_network_namespace(|| {
        assert_eq!(sh("ip -brief link show up | cut -d ' ' -f 1"), "lo\n");
        assert_eq!(sh("ip route"), "");
    });
}

#[test]
fn each_round_starts_with_another_contender() {
    let order = RefCell::new(String::new());
    let run = |name| {
        order.borrow_mut().push(name);
        Sample::new(1.0)
    };
    Bench::new("rig")
        .case("order", "runs")
        .contender("a", |_| run('a'))
        .contender("b", |_| run('b'))
        .contender("c", |_| run('c'))
        .at_least(1.0, "a", "b")
        .run();
    assert_eq!(*order.borrow(), "abcbcacababcbca");
    assert_eq!(median([9.0, 1.0, 2.0, 4.0]), 3.0);
}
