//! A balloon driver for slot 0 that says what it is told to, true or not, and a disk in slot 1.
//!
//! A scenario's numbers are a first page, as an address divided by 4096, and a count of pages.

use core::ops::Range;
use core::sync::atomic::{Ordering, fence};

use khv_abi::window::WINDOW_SLOT_SIZE;

use crate::attempt::{TIMER_INTERRUPT, await_interrupt, load, store, time};
use crate::devices::{AVAILABLE, QUEUE_NOTIFY, SLOT_0, STATUS, USED, Window};
use crate::sbi;
use crate::start::Machine;

const PAGE: usize = 4096;
const DISK: usize = SLOT_0 + WINDOW_SLOT_SIZE as usize;
const CONFIG: usize = 0x100;
const NEXT: u32 = 1;
const WRITE: u32 = 2;
/// Where a ring's page has room for a request.
const REQUEST: usize = 0x400;
const BATCH: usize = 256;

/// One queue of a device that has just been reset.
struct Queue {
    window: Window,
    slot: usize,
    index: u32,
    ring: usize,
    offered: u32,
}

impl Queue {
    fn new(machine: &Machine, slot: usize, index: u32) -> Self {
        let window = Window::At(machine.window);
        let ring = machine.image.end + if slot == DISK { PAGE } else { 0 };
        window.write(slot + STATUS, 0);
        (0..PAGE).step_by(4).for_each(|at| put(ring + at, 0));
        window.set_up_queue(slot, index, ring);
        Self {
            window,
            slot,
            index,
            ring,
            offered: 0,
        }
    }

    /// Offers a chain of (address, length, flags), always from descriptor 0.
    fn offer(&mut self, chain: &[(usize, usize, u32)]) {
        for (index, &(address, length, flags)) in chain.iter().enumerate() {
            let link = flags as usize | (index + 1) << 16;
            for (at, word) in [(0, address), (4, address >> 32), (8, length), (12, link)] {
                put(self.ring + 16 * index + at, word as u32);
            }
        }
        self.offered += 1;
        fence(Ordering::SeqCst);
        put(self.ring + AVAILABLE, self.offered << 16);
        fence(Ordering::SeqCst);
        self.window.write(self.slot + QUEUE_NOTIFY, self.index);
    }

    fn wait(&self, machine: &Machine) {
        until(machine, || {
            load(self.ring + USED).unwrap() >> 16 == self.offered
        });
        fence(Ordering::SeqCst);
    }
}

fn put(address: usize, value: u32) {
    store(address, value).unwrap();
}

fn until(machine: &Machine, condition: impl Fn() -> bool) {
    while !condition() {
        sbi::call(sbi::TIME, 0, &[time() + machine.ticks_per_second / 100]);
        await_interrupt(TIMER_INTERRUPT);
    }
}

fn words(pages: Range<usize>) -> impl Iterator<Item = usize> {
    (pages.start * PAGE..pages.end * PAGE).step_by(4)
}

/// Names the pages in one of the balloon's queues.
fn tell(machine: &Machine, queue: u32, pages: Range<usize>) {
    let mut queue = Queue::new(machine, SLOT_0, queue);
    let list = queue.ring + REQUEST;
    for first in pages.clone().step_by(BATCH) {
        let count = BATCH.min(pages.end - first);
        (0..count).for_each(|index| put(list + 4 * index, (first + index) as u32));
        queue.offer(&[(list, 4 * count, 0)]);
        queue.wait(machine);
    }
}

/// Starts reading the disk into the pages, or writing them to it, from its first sector.
fn transfer(machine: &Machine, to_disk: bool, pages: Range<usize>) -> Queue {
    let mut queue = Queue::new(machine, DISK, 0);
    let header = queue.ring + REQUEST;
    put(header, to_disk.into());
    let direction = if to_disk { 0 } else { WRITE };
    queue.offer(&[
        (header, 16, NEXT),
        (pages.start * PAGE, pages.len() * PAGE, NEXT | direction),
        (header + 16, 1, WRITE),
    ]);
    queue
}

/// Logs `waiting NUMBER`, and waits until the root gives the balloon another target.
pub fn await_cue(machine: &Machine, number: usize) {
    let target = || Window::At(machine.window).read(SLOT_0 + CONFIG);
    let before = target();
    say!("waiting {number}");
    until(machine, || target() != before);
}

pub fn run(machine: &Machine, scenario: &str, mut next: impl FnMut() -> usize) {
    let first = next();
    let pages = first..first + next();
    match scenario {
        "inflate" => tell(machine, 0, pages),
        "deflate" => tell(machine, 1, pages),
        "fill" => {
            let value = next() as u32;
            words(pages).for_each(|at| put(at, value));
        }
        "expect" => {
            let value = next() as u32;
            words(pages).for_each(|at| assert_eq!(load(at), Ok(value), "at {at:#x}"));
        }
        // Last first: those are the likeliest to be in a TLB still.
        "gone" => pages.rev().map(|page| page * PAGE).for_each(|at| {
            assert!(load(at).is_err(), "{at:#x} can be read");
            assert!(store(at, 1).is_err(), "{at:#x} can be written");
        }),
        "start-read" => _ = transfer(machine, false, pages),
        "read" | "write" => transfer(machine, scenario == "write", pages).wait(machine),
        _ => panic!("no scenario page-{scenario}"),
    }
}
