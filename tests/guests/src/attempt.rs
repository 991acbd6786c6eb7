//! Instructions that may fault, and waiting for interrupts.

pub use khv_guest::cpu::{
    EXTERNAL_INTERRUPT, SOFTWARE_INTERRUPT, TIMER_INTERRUPT, await_interrupt, pending_interrupts,
    time,
};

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
