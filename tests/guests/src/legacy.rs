//! The SBI calls of version 0.1, and what HSM says of a suspended hart.

use core::sync::atomic::{AtomicBool, Ordering::SeqCst};

use khv_guest::harts;

use crate::attempt::{
    SOFTWARE_INTERRUPT, TIMER_INTERRUPT, await_interrupt, pending_interrupts, time,
};
use crate::sbi::{self, call};
use crate::start::Machine;

const SET_TIMER: usize = 0;
const GETCHAR: usize = 2;
const CLEAR_IPI: usize = 3;
const SEND_IPI: usize = 4;
const FENCES: [usize; 3] = [5, 6, 7];
const SHUTDOWN: usize = 8;
const SUSPENDED: usize = 4;

static WOKEN: AtomicBool = AtomicBool::new(false);

fn suspend_until_signalled(_hart: usize) {
    // SAFETY: interrupts stay off, so this only lets one end the suspend.
    unsafe { core::arch::asm!("csrs sie, {}", in(reg) SOFTWARE_INTERRUPT) };
    while pending_interrupts() & SOFTWARE_INTERRUPT == 0 {
        assert_eq!(call(sbi::HSM, 3, &[0]).0, 0);
    }
    WOKEN.store(true, SeqCst);
}

/// Needs two harts. It ends with the legacy shutdown.
pub fn run(machine: &Machine) {
    let is_signalled = || pending_interrupts() & SOFTWARE_INTERRUPT != 0;
    let send = |mask: usize| assert_eq!(call(SEND_IPI, 0, &[&raw const mask as usize]).0, 0);
    (0..=SHUTDOWN).for_each(|it| assert_eq!(call(sbi::BASE, 3, &[it]), (0, 1)));
    assert_eq!(call(GETCHAR, 0, &[]).0, -1);

    let due = time() + machine.ticks_per_second / 50;
    assert_eq!(call(SET_TIMER, 0, &[due]).0, 0);
    await_interrupt(TIMER_INTERRUPT);
    assert!(time() >= due);
    call(SET_TIMER, 0, &[usize::MAX]);

    send(1);
    while !is_signalled() {}
    call(CLEAR_IPI, 0, &[]);
    assert!(!is_signalled());

    harts::start(1, suspend_until_signalled).unwrap();
    while call(sbi::HSM, 2, &[1]) != (0, SUSPENDED) {}
    assert_eq!(call(sbi::HSM, 2, &[0]), (0, 0));
    // No mask, and one in memory that nothing has touched yet.
    for address in [0, machine.image.end.next_multiple_of(2 << 20) + (2 << 20)] {
        FENCES
            .iter()
            .for_each(|&it| assert_eq!(call(it, 0, &[address, 0, 4096]).0, 0));
    }
    assert!(!WOKEN.load(SeqCst));
    send(!1);
    while !WOKEN.load(SeqCst) {
        core::hint::spin_loop();
    }
    assert!(!is_signalled());

    say!("shutting down");
    call(SHUTDOWN, 0, &[]);
    panic!("the shutdown returned");
}
