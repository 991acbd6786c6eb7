//! Instructions that may fault, and the other instructions that Rust has no words for.

use core::arch::asm;

/// Runs instructions, and gives `Err(scause)` if one traps. They may use the operands that follow.
macro_rules! attempt {
    ($instructions:expr $(, $($operands:tt)*)?) => {{
        let cause: usize;
        // SAFETY: a trap lands on the label, and the old trap vector is put back.
        unsafe {
            core::arch::asm!(
                "lla {vector}, 8f", "csrrw {vector}, stvec, {vector}",
                $instructions,
                "li {cause}, -1", "j 9f",
                ".balign 4", "8: csrr {cause}, scause",
                "9: csrw stvec, {vector}",
                vector = out(reg) _, cause = out(reg) cause, $($($operands)*)?
            );
        }
        if cause == usize::MAX { Ok(()) } else { Err(cause) }
    }};
}

pub fn load(address: usize) -> Result<u32, usize> {
    let mut value = 0usize;
    attempt!("lwu {v}, ({a})", v = inout(reg) value, a = in(reg) address).map(|()| value as u32)
}

pub fn store(address: usize, value: u32) -> Result<(), usize> {
    attempt!("sw {v}, ({a})", v = in(reg) value, a = in(reg) address)
}

pub fn execute(address: usize) -> Result<(), usize> {
    attempt!("jr {a}", a = in(reg) address)
}

pub fn time() -> usize {
    let ticks;
    // SAFETY: reads a counter.
    unsafe { asm!("rdtime {}", out(reg) ticks) };
    ticks
}

pub const SOFTWARE_INTERRUPT: usize = 1 << 1;
pub const TIMER_INTERRUPT: usize = 1 << 5;
pub const EXTERNAL_INTERRUPT: usize = 1 << 9;

pub fn pending_interrupts() -> usize {
    let pending;
    // SAFETY: reads a status register.
    unsafe { asm!("csrr {}, sip", out(reg) pending) };
    pending
}

/// Sleeps until one of these interrupts is pending. None is taken: they are globally off.
pub fn await_interrupt(mask: usize) {
    // SAFETY: sstatus.SIE is never set.
    unsafe { asm!("csrw sie, {}", in(reg) mask) };
    while pending_interrupts() & mask == 0 {
        // SAFETY: only waits.
        unsafe { asm!("wfi") };
    }
}
