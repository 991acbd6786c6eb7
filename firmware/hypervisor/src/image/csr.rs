//! Control registers, and their values from the privileged specification.

pub const INTERRUPT: u64 = 1 << 63;
pub const FETCH_ACCESS: u64 = 1;
pub const ILLEGAL_INSTRUCTION: u64 = 2;
pub const LOAD_ACCESS: u64 = 5;
pub const STORE_ACCESS: u64 = 7;
pub const ECALL_FROM_VS: u64 = 10;
pub const FETCH_GUEST_FAULT: u64 = 20;
pub const LOAD_GUEST_FAULT: u64 = 21;
pub const STORE_GUEST_FAULT: u64 = 23;

/// Bits of `sie` and `sip`. The guest's, in `hvip`, are one higher.
pub const SOFTWARE: u64 = 1 << 1;
pub const TIMER: u64 = 1 << 5;
pub const EXTERNAL: u64 = 1 << 9;

pub const STATUS_SIE: u64 = 1 << 1;
pub const STATUS_SPIE: u64 = 1 << 5;
pub const STATUS_SPP: u64 = 1 << 8;
pub const HSTATUS_SPV: u64 = 1 << 7;

macro_rules! read_csr {
    ($name:literal) => {{
        let value: u64;
        // SAFETY: reading these registers has no effect.
        unsafe { core::arch::asm!(concat!("csrr {}, ", $name), out(reg) value, options(nomem)) };
        value
    }};
}

/// `csrw`, `csrs` or `csrc`.
macro_rules! change_csr {
    ($instruction:literal, $name:literal, $value:expr) => {{
        let value: u64 = $value;
        // SAFETY: this code runs with translation and interrupts off, which none of its callers
        // changes; the registers take effect in the guest.
        unsafe { core::arch::asm!(concat!($instruction, " ", $name, ", {}"), in(reg) value) };
    }};
}

/// Runs one instruction that may trap, on the register `{value}`. Gives that, unless it traps.
macro_rules! attempt {
    ($instruction:literal, $value:expr) => {{
        let (mut value, done): (u64, u64);
        value = $value;
        // SAFETY: a trap lands on the label, and the old trap vector is put back. `Vcpu::run` sets
        // anew all else that a trap changes.
        unsafe {
            core::arch::asm!(
                ".option push", ".option arch, +h",
                "lla {vector}, 8f", "csrrw {vector}, stvec, {vector}",
                "li {done}, 0", $instruction, "li {done}, 1",
                ".balign 4", "8: csrw stvec, {vector}",
                ".option pop",
                vector = out(reg) _, done = out(reg) done, value = inout(reg) value,
            );
        }
        (done != 0).then_some(value)
    }};
}

/// Drops the hart's G-stage translations, and those of the guest that were built on them.
pub fn forget_translations() {
    // SAFETY: only fences.
    unsafe {
        core::arch::asm!(
            ".option push",
            ".option arch, +h",
            "hfence.gvma",
            "hfence.vvma",
            ".option pop"
        );
    }
}
