//! SBI calls, and printing through them.

use core::arch::asm;
use core::fmt;

pub const BASE: usize = 0x10;
pub const TIME: usize = 0x5449_4d45;
pub const IPI: usize = 0x73_5049;
pub const RFENCE: usize = 0x5246_4e43;
pub const HSM: usize = 0x48_534d;
pub const RESET: usize = 0x5352_5354;
pub const CONSOLE: usize = 0x4442_434e;
pub const PMU: usize = 0x50_4d55;
pub const KHV: usize = khv_abi::sbi::SBI_EXTENSION as usize;

/// Returns the error and the value.
pub fn call(extension: usize, function: usize, arguments: &[usize]) -> (isize, usize) {
    let a = |i: usize| arguments.get(i).copied().unwrap_or(0);
    let (error, value);
    // SAFETY: the firmware changes only a0 and a1.
    unsafe {
        asm!("ecall", inout("a0") a(0) => error, inout("a1") a(1) => value, in("a2") a(2),
            in("a3") a(3), in("a4") a(4), in("a5") a(5), in("a6") function, in("a7") extension);
    }
    (error, value)
}

pub fn reset(kind: usize, reason: usize) -> ! {
    call(RESET, 0, &[kind, reason]);
    unreachable!("a reset returned")
}

pub fn stop_hart() -> ! {
    call(HSM, 1, &[]);
    panic!("a hart's stop call returned")
}

pub fn is_stopped(hart: usize) -> bool {
    call(HSM, 2, &[hart]) == (0, 1)
}

pub struct Log;

impl fmt::Write for Log {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        let mut rest = text.as_bytes();
        while !rest.is_empty() {
            match call(CONSOLE, 0, &[rest.len(), rest.as_ptr() as usize]) {
                (0, written) => rest = &rest[written..],
                _ => return Err(fmt::Error),
            }
        }
        Ok(())
    }
}

/// Writes a line to the guest's log.
macro_rules! say {
    ($($argument:tt)*) => {{
        use core::fmt::Write;
        let _ = writeln!($crate::sbi::Log, $($argument)*);
    }};
}
