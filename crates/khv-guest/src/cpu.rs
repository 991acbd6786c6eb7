//! The calling hart's clock and interrupt lines.
//!
//! The crate takes no interrupt: `sstatus.SIE` stays clear, and a program waits for those it wants.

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

/// Sleeps until one of these interrupts is pending. It leaves them, and no others, in `sie`.
pub fn await_interrupt(mask: usize) {
    // SAFETY: none is taken unless the program has set sstatus.SIE, and with it a handler.
    unsafe { riscv!("csrw sie, {}", in(reg) mask) };
    while pending_interrupts() & mask == 0 {
        // SAFETY: only waits.
        unsafe { riscv!("wfi") };
    }
}
