//! Starting, stopping and signalling the guest's other harts.

use core::hint::spin_loop;
use core::sync::atomic::{AtomicUsize, Ordering};

use khv_guest::harts;
use khv_guest::sbi::Error;

use crate::attempt::{SOFTWARE_INTERRUPT, await_interrupt};
use crate::sbi::{self, call};

static VISITS: AtomicUsize = AtomicUsize::new(0);

pub fn spin(_hart: usize) {
    loop {
        spin_loop();
    }
}

/// Takes every hart that it can get, and spins on all with interrupts off.
pub fn spin_everywhere() {
    let others = (1..).take_while(|&hart| harts::start(hart, spin).is_ok());
    say!("spinning on {} harts", 1 + others.count());
    spin(0)
}

fn visit(_hart: usize) {
    VISITS.fetch_add(1, Ordering::SeqCst);
}

fn visit_when_signalled(hart: usize) {
    await_interrupt(SOFTWARE_INTERRUPT);
    visit(hart)
}

/// Fences every hart there could be, until hart `hart` has stopped.
fn fence_until_stopped(hart: usize) {
    while !harts::is_stopped(hart) {
        assert_eq!(call(sbi::RFENCE, 1, &[usize::MAX, 0]).0, 0);
    }
}

/// IPIs and fences whose masks name harts that are starting, stopping, or not the guest's.
pub fn signals(rounds: usize) {
    for _ in 0..rounds {
        harts::start(1, visit_when_signalled).unwrap();
        assert_eq!(harts::start(1, visit), Err(Error::ALREADY_AVAILABLE));
        assert_eq!(call(sbi::IPI, 0, &[!0 << 32, 0]).0, 0);
        harts::signal(!1).unwrap();
        fence_until_stopped(1);
    }
    say!("signalled {}", VISITS.load(Ordering::SeqCst));
}

/// Takes a spare hart `rounds` times, against another guest that does the same, as its `hart`.
pub fn contend(rounds: usize, hart: usize) {
    static EXPECTED: AtomicUsize = AtomicUsize::new(0);
    fn check(hart: usize) {
        assert_eq!(hart, EXPECTED.load(Ordering::SeqCst));
        visit(hart)
    }

    EXPECTED.store(hart, Ordering::SeqCst);
    let mut lost = 0;
    // Until the other guest has shown itself, too.
    while VISITS.load(Ordering::SeqCst) < rounds || (lost == 0 && hart == 1) {
        match harts::start(hart, check) {
            Ok(()) => fence_until_stopped(hart),
            Err(Error::FAILED) => lost += 1,
            Err(error) => panic!("start failed with {error}"),
        }
    }
    say!("contended");
}
