//! A real-time guest and its neighbours, for `tests/board/benches/latency.rs` and `channel.rs`.
//!
//! A hart runs no instruction while it sleeps. So all that it runs between a mark before its sleep
//! and one in its handler is the interrupt's path, and whatever the neighbours have cost it.

use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::Relaxed;
use core::time::Duration;

use khv_abi::window::{WINDOW_CLOCK, WINDOW_SPARE_HARTS};
use khv_guest::channel::{Doorbell, Members};
use khv_guest::{POWER_BUTTON, Periodic, Plic, cpu, harts, interrupts, io};

use crate::attempt::{EXTERNAL_INTERRUPT, await_interrupt};
use crate::channels::link;
use crate::cost::{mark, marked};
use crate::devices::{QUEUE_NOTIFY, SLOT_0};
use crate::sbi::{self, call};
use crate::start::Machine;

const PERIOD: Duration = Duration::from_millis(2);
/// The guest that rings without end.
const FLOODER: u32 = 3;

static SLEEPS: AtomicBool = AtomicBool::new(false);

/// If the next interrupt is due when this returns, it runs again at once, and that is not measured.
fn handler() {
    if SLEEPS.load(Relaxed) {
        mark();
        SLEEPS.store(false, Relaxed);
    }
}

/// Sleeps through `count` interrupts, and does `between` after each.
fn measure(count: usize, mut between: impl FnMut()) {
    interrupts::enable();
    cpu::without_interrupts(|| {
        for _ in 0..count {
            between();
            SLEEPS.store(true, Relaxed);
            mark();
            while SLEEPS.load(Relaxed) {
                // SAFETY: it sleeps, and then lets a handler run. It ends as `without_interrupts` began.
                unsafe { core::arch::asm!("wfi", "csrsi sstatus, 2", "csrci sstatus, 2") };
            }
        }
        say!("measured");
        khv_guest::power_off()
    })
}

pub fn timer(machine: &Machine, count: usize) {
    interrupts::on_tick(Periodic::new(machine, PERIOD), |_| handler());
    measure(count, || {});
}

/// Up to a handler that has its source claimed for it, or else only until the interrupt is pending.
pub fn channel(machine: &Machine, count: usize, to_handler: bool) {
    let (channel, plic) = (link(machine), Plic::of_hart(0));
    channel.mask(Members::only(FLOODER), true);
    if to_handler {
        interrupts::on_source(channel.source(), 1, handler);
        measure(count, || _ = channel.take());
    }
    plic.enable(channel.source(), 1);
    for _ in 0..count {
        channel.take();
        marked(|| await_interrupt(EXTERNAL_INTERRUPT));
        plic.complete(plic.claim().unwrap());
    }
}

/// Rings guest 1 regularly until the power button, and marks the first rings.
pub fn pace(machine: &Machine, marks: usize) {
    let (channel, mut timer) = (link(machine), Periodic::new(machine, PERIOD));
    Plic::of_hart(0).enable(POWER_BUTTON, 1);
    for turn in (0..).take_while(|_| cpu::pending_interrupts() & EXTERNAL_INTERRUPT == 0) {
        timer.wait();
        match turn < marks {
            true => marked(|| channel.ring(Members::only(1))),
            false => channel.ring(Members::only(1)),
        }
        if turn + 1 == marks {
            say!("marked");
        }
    }
}

/// Makes every kind of call that leaves it running, for ever. It needs a second hart.
pub fn storm(machine: &Machine) {
    let channel = link(machine);
    say!("storming");
    loop {
        channel.ring(Members::ALL);
        channel.take();
        let _ = harts::start(1, |_| {});
        for function in 0..7 {
            call(sbi::RFENCE, function, &[0, usize::MAX]);
            call(sbi::BASE, function, &[]);
        }
        (0..0x44)
            .chain(0x102..0x111)
            .for_each(|function| _ = call(sbi::KHV, function, &[1, 1, 1]));
        call(sbi::IPI, 0, &[0, usize::MAX]);
        call(sbi::TIME, 0, &[0]);
        call(sbi::PMU, 0, &[]);
        call(sbi::CONSOLE, 0, &[0, machine.memory.start]);
        for register in [WINDOW_SPARE_HARTS, WINDOW_CLOCK, 0x20_0004] {
            io::read(register, 4).unwrap();
        }
        // SAFETY: the slot is empty.
        unsafe { io::write((SLOT_0 + QUEUE_NOTIFY) as u32, 4, 0) }.unwrap();
    }
}
