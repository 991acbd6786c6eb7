//! Recovery after a crash at every step of popping, completing and publishing.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use khv_rig::{Buffer, Ring};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};

use super::{Chain, Journal, Layout, Queue, Running};
use crate::Memory;

const SIZE: u16 = 8;

thread_local! {
    static STEPS_LEFT: Cell<Option<u32>> = const { Cell::new(None) };
}

struct Crash;

pub(super) fn maybe_crash() {
    match STEPS_LEFT.take() {
        Some(0) => resume_unwind(Box::new(Crash)),
        left => STEPS_LEFT.set(left.map(|left| left - 1)),
    }
}

/// Runs `work` for at most `steps`, and says whether it was cut short.
fn crashes(steps: u32, work: impl FnOnce()) -> bool {
    STEPS_LEFT.set(Some(steps));
    let outcome = catch_unwind(AssertUnwindSafe(work));
    STEPS_LEFT.set(None);
    match outcome {
        Err(panic) if !panic.is::<Crash>() => resume_unwind(panic),
        outcome => outcome.is_err(),
    }
}

#[derive(Clone, Copy, Debug)]
enum Action {
    Add,
    Reap,
    Pop,
    Unpop,
    Complete(usize),
    Publish,
}

/// All that outlives a daemon.
struct World {
    memory: khv_rig::Memory,
    ring: Ring,
    journal: Journal,
    /// Requests are numbered by their length, from 1.
    added: u32,
    reaped: Vec<u32>,
}

impl World {
    fn new(memory: &khv_rig::Memory, first_index: u16, ring: Option<Ring>) -> Self {
        let mut ring = ring.unwrap_or_else(|| Ring::new(memory, SIZE, 0));
        ring.reset(first_index);
        Self {
            memory: memory.clone(),
            ring,
            journal: Journal::private(SIZE).unwrap(),
            added: 0,
            reaped: Vec::new(),
        }
    }

    fn start_daemon(&self) -> Queue {
        let rig = self.ring.layout();
        let layout = Layout {
            size: rig.size,
            descriptors: rig.descriptors,
            available: rig.available,
            used: rig.used,
        };
        let memory = Memory::new(self.memory.mapping().clone());
        let mut queue = Queue::new(0, Default::default());
        queue.running = Some(Running::start(layout, memory, false, self.journal.clone()).unwrap());
        queue
    }

    fn add(&mut self) {
        if self.ring.free() != 0 {
            self.added += 1;
            self.ring
                .add(&[Buffer::writable(khv_rig::Memory::BASE, self.added)]);
            self.ring.publish();
        }
    }

    fn reap(&mut self) {
        while let Some(used) = self.ring.pop() {
            self.reaped.push(used.len);
        }
    }

    fn run_daemon(&mut self, actions: &[Action], in_order: bool) {
        let (mut queue, mut held) = (self.start_daemon(), Vec::<Chain>::new());
        for &action in actions {
            queue.refresh();
            match action {
                Action::Add => self.add(),
                Action::Reap => self.reap(),
                Action::Pop => held.extend(queue.pop()),
                Action::Unpop => held.pop().into_iter().for_each(|chain| queue.unpop(chain)),
                Action::Complete(pick) if !held.is_empty() => {
                    let chain = held.remove(if in_order { 0 } else { pick % held.len() });
                    let number = chain.writer().len() as u32;
                    queue.complete(chain, number);
                }
                Action::Complete(_) => {}
                Action::Publish => queue.publish(),
            }
            assert!(queue.is_running());
        }
    }
}

#[test]
fn each_request_completes_once_wherever_a_daemon_and_its_successor_crash() {
    let action = prop_oneof![
        4 => Just(Action::Add),
        2 => Just(Action::Reap),
        5 => Just(Action::Pop),
        1 => Just(Action::Unpop),
        4 => (0..8usize).prop_map(Action::Complete),
        2 => Just(Action::Publish),
    ];
    let first_index = prop_oneof![Just(0), 65_525..=u16::MAX];
    let cases = (vec(action, 20..120), first_index, 0..24u32, any::<bool>());
    let memory = khv_rig::Memory::new(4 << 20);
    let finish = [Action::Pop, Action::Complete(0), Action::Publish].repeat(SIZE.into());

    let check = |(actions, first_index, second_crash, in_order): (Vec<Action>, u16, u32, bool)| {
        let mut ring = None;
        for first_crash in 0.. {
            let mut world = World::new(&memory, first_index, ring.take());
            let crashed = crashes(first_crash, || world.run_daemon(&actions, in_order));
            // The guest carries on while no daemon runs, and reuses the heads that it gets back.
            world.reap();
            world.add();
            crashes(second_crash, || world.run_daemon(&actions, in_order));
            world.reap();
            world.add();
            world.run_daemon(&finish, true);
            world.reap();

            if !in_order {
                world.reaped.sort_unstable();
            }
            prop_assert_eq!(
                &world.reaped,
                &Vec::from_iter(1..=world.added),
                "at {}",
                first_crash
            );
            if !crashed {
                break;
            }
            ring = Some(world.ring);
        }
        Ok(())
    };
    let config = Config {
        cases: 200,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    };
    TestRunner::new(config).run(&cases, check).unwrap();
}

#[test]
fn a_chain_from_before_a_restart_cannot_be_completed_into_the_new_ring() {
    let memory = khv_rig::Memory::new(1 << 20);
    let mut world = World::new(&memory, 0, None);
    world.add();
    let mut queue = world.start_daemon();
    queue.refresh();
    let stale = queue.pop().unwrap();

    world.ring.reset(0);
    let mut queue = world.start_daemon();
    queue.complete(stale, 1);
    queue.publish();
    queue.refresh();
    assert_eq!((world.ring.used_index(), queue.available()), (0, 0));
}
