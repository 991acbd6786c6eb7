//! Timing the basic steps.

use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::SeqCst;
use core::time::Duration;

use khv_guest::cpu::{SOFTWARE_INTERRUPT, await_interrupt, time};
use khv_guest::{Machine, Periodic, harts, println, sbi};

const SAMPLES: usize = 256;

/// Logs the median and the worst of what `sample` gives, which is the clock's steps for `repeats`.
pub fn report(machine: &Machine, name: &str, repeats: usize, sample: impl FnMut(usize) -> usize) {
    let mut samples: [usize; SAMPLES] = core::array::from_fn(sample);
    samples.sort_unstable();
    let [median, worst] = [SAMPLES / 2, SAMPLES - 1].map(|at| {
        samples[at] as u128 * 1_000_000_000 / (machine.ticks_per_second * repeats) as u128
    });
    println!("time {name}: {median} ns, at worst {worst} ns");
}

pub fn timed(work: impl FnOnce()) -> usize {
    let start = time();
    work();
    time() - start
}

pub fn run(machine: &Machine) {
    // These are shorter than a step of some boards' clocks.
    let quick = |name, work: fn()| {
        report(machine, name, 64, |_| {
            timed(|| (0..64).for_each(|_| work()))
        })
    };
    quick("reading the clock", || _ = time());
    // SAFETY: it asks for the SBI's version.
    quick("a call to the firmware", || {
        _ = unsafe { sbi::call(sbi::BASE, 0, &[]) }
    });
    let mut timer = Periodic::new(machine, Duration::from_millis(1));
    report(machine, "waking for a timer", 1, |_| timer.wait().late);

    static SIGNALS: AtomicUsize = AtomicUsize::new(0);
    let count_signals = |_| loop {
        SIGNALS.fetch_add(1, SeqCst);
        await_interrupt(SOFTWARE_INTERRUPT);
        // SAFETY: clears the interrupt that is pending.
        unsafe { core::arch::asm!("csrc sip, {}", in(reg) SOFTWARE_INTERRUPT) };
    };
    if harts::start(1, count_signals).is_ok() {
        while SIGNALS.load(SeqCst) == 0 {}
        report(machine, "waking another hart", 1, |sent| {
            timed(|| {
                harts::signal(2).expect("the hart runs");
                while SIGNALS.load(SeqCst) < sent + 2 {}
            })
        });
    }
}
