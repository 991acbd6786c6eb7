//! Starting, stopping and signalling the guest's other harts.

use core::hint::spin_loop;
use core::sync::atomic::{AtomicUsize, Ordering};

use crate::attempt::{SOFTWARE_INTERRUPT, await_interrupt};
use crate::sbi::{self, call};
use crate::start::start_hart;

static VISITS: AtomicUsize = AtomicUsize::new(0);

pub extern "C" fn spin(_hart: usize) -> ! {
    loop {
        spin_loop();
    }
}

/// Takes every hart that it can get, and spins on all with interrupts off.
pub fn spin_everywhere() {
    let others = (1..).take_while(|&hart| start_hart(hart, spin) == 0);
    say!("spinning on {} harts", 1 + others.count());
    spin(0)
}

extern "C" fn visit(_hart: usize) -> ! {
    VISITS.fetch_add(1, Ordering::SeqCst);
    sbi::stop_hart()
}

extern "C" fn visit_when_signalled(hart: usize) -> ! {
    await_interrupt(SOFTWARE_INTERRUPT);
    visit(hart)
}

/// Fences every hart there could be, until hart `hart` has stopped.
fn fence_until_stopped(hart: usize) {
    while !sbi::is_stopped(hart) {
        assert_eq!(call(sbi::RFENCE, 1, &[usize::MAX, 0]).0, 0);
    }
}

/// IPIs and fences whose masks name harts that are starting, stopping, or not the guest's.
pub fn signals(rounds: usize) {
    for _ in 0..rounds {
        assert_eq!(start_hart(1, visit_when_signalled), 0);
        assert_eq!(start_hart(1, visit), -6);
        assert_eq!(call(sbi::IPI, 0, &[!1, 0]).0, 0);
        fence_until_stopped(1);
    }
    say!("signalled {}", VISITS.load(Ordering::SeqCst));
}

/// Takes a spare hart `rounds` times, against another guest that does the same, as its `hart`.
pub fn contend(rounds: usize, hart: usize) {
    static EXPECTED: AtomicUsize = AtomicUsize::new(0);
    extern "C" fn check(hart: usize) -> ! {
        assert_eq!(hart, EXPECTED.load(Ordering::SeqCst));
        visit(hart)
    }

    EXPECTED.store(hart, Ordering::SeqCst);
    let mut lost = 0;
    // Until the other guest has shown itself, too.
    while VISITS.load(Ordering::SeqCst) < rounds || (lost == 0 && hart == 1) {
        match start_hart(hart, check) {
            0 => fence_until_stopped(hart),
            -1 => lost += 1,
            error => panic!("start failed with {error}"),
        }
    }
    say!("contended");
}
