//! The calling hart's clock and interrupt lines.
//!
//! A hart takes no interrupt until it calls `interrupts::enable`. It can wait for those it wants.

use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::Relaxed;

/// The crate builds for any processor, so that its logic can be tested, but runs only on RISC-V.
macro_rules! riscv {
    ($($assembly:tt)*) => {{
        #[cfg(target_arch = "riscv64")]
        core::arch::asm!($($assembly)*);
        #[cfg(not(target_arch = "riscv64"))]
        $crate::cpu::elsewhere();
    }};
}
pub(crate) use riscv;

#[cfg(not(target_arch = "riscv64"))]
pub(crate) unsafe fn elsewhere() {
    panic!("this call works only in a KHV guest")
}

/// An IPI, as a bit of [`pending_interrupts`].
pub const SOFTWARE_INTERRUPT: usize = 1 << 1;
/// The time of [`sbi::set_timer`](crate::sbi::set_timer) has come.
pub const TIMER_INTERRUPT: usize = 1 << 5;
/// The [`Plic`](crate::Plic) has a source to claim.
pub const EXTERNAL_INTERRUPT: usize = 1 << 9;

#[cfg_attr(not(target_os = "none"), allow(dead_code))]
pub(crate) const SSTATUS_SIE: usize = 1 << 1;

/// Whether `sie` may hold the interrupts of handlers, which a wait must leave there. Each hart that has
/// any has set this itself, so it needs no ordering.
static HANDLERS: AtomicBool = AtomicBool::new(false);

#[cfg(all(feature = "start", target_os = "none"))]
pub(crate) fn expect_handlers() {
    HANDLERS.store(true, Relaxed);
}

/// The time, in [`ticks_per_second`](crate::Machine::ticks_per_second).
pub fn time() -> usize {
    let mut ticks = 0;
    // SAFETY: reads a counter.
    unsafe { riscv!("rdtime {}", inout(reg) ticks) };
    ticks
}

/// The interrupts that are pending. Spinning on this is the quickest way to notice one.
pub fn pending_interrupts() -> usize {
    let mut pending = 0;
    // SAFETY: reads a status register.
    unsafe { riscv!("csrr {}, sip", inout(reg) pending) };
    pending
}

/// Sleeps until one of these interrupts is pending.
///
/// In a program with handlers, those run meanwhile. In any other, it leaves `mask` in `sie`.
pub fn await_interrupt(mask: usize) {
    if !HANDLERS.load(Relaxed) {
        // SAFETY: none is taken unless the program has set sstatus.SIE, and with it a handler.
        unsafe { riscv!("csrw sie, {}", in(reg) mask) };
        while pending_interrupts() & mask == 0 {
            sleep();
        }
        return;
    }
    let look = || {
        let mut handled = 0usize;
        // SAFETY: the bits are taken out again before any interrupt can be taken.
        unsafe { riscv!("csrrs {}, sie, {}", inout(reg) handled, in(reg) mask) };
        sleep();
        // SAFETY: as it was.
        unsafe { riscv!("csrw sie, {}", in(reg) handled) };
        pending_interrupts() & mask != 0
    };
    while !without_interrupts(look) {}
}

/// Runs `work`, and only then any of the calling hart's handlers that have come due.
pub fn without_interrupts<R>(work: impl FnOnce() -> R) -> R {
    if cfg!(not(target_arch = "riscv64")) {
        return work();
    }
    let mut status = 0usize;
    // SAFETY: it only delays interrupts.
    unsafe { riscv!("csrrc {}, sstatus, {}", inout(reg) status, in(reg) SSTATUS_SIE) };
    let result = work();
    // SAFETY: as it was.
    unsafe { riscv!("csrs sstatus, {}", in(reg) status & SSTATUS_SIE) };
    result
}

/// Returns once an interrupt in `sie` is pending, whether or not it can be taken, or sooner.
pub(crate) fn sleep() {
    // SAFETY: only waits.
    unsafe { riscv!("wfi") };
}
