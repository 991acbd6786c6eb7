//! Calls to the firmware. Numbers are from the SBI specification, version 2.0.

use core::arch::asm;

pub const LEGACY_SET_TIMER: u64 = 0;
pub const PUTCHAR: u64 = 1;
pub const GETCHAR: u64 = 2;
pub const LEGACY_CLEAR_IPI: u64 = 3;
pub const LEGACY_SEND_IPI: u64 = 4;
pub const LEGACY_FENCE_I: u64 = 5;
pub const LEGACY_SFENCE_VMA_ASID: u64 = 7;
pub const LEGACY_SHUTDOWN: u64 = 8;
pub const BASE: u64 = 0x10;
pub const TIME: u64 = 0x5449_4d45;
pub const IPI: u64 = 0x73_5049;
pub const RFENCE: u64 = 0x5246_4e43;
pub const HSM: u64 = 0x48_534d;
pub const RESET: u64 = 0x5352_5354;
pub const CONSOLE: u64 = 0x4442_434e;
pub const PMU: u64 = 0x50_4d55;
pub const KHV: u64 = khv_abi::sbi::SBI_EXTENSION as u64;

pub const NOT_SUPPORTED: i64 = -2;
pub const INVALID_PARAM: i64 = -3;
pub const DENIED: i64 = -4;
pub const INVALID_ADDRESS: i64 = -5;
pub const ALREADY_AVAILABLE: i64 = -6;

/// The value, or the error.
pub type Answer = Result<u64, i64>;

/// A call as a guest makes it.
pub struct Call {
    pub extension: u64,
    pub function: u64,
    pub arguments: [u64; 6],
}

pub fn call(extension: u64, function: u64, arguments: &[u64]) -> Answer {
    let a = |i: usize| arguments.get(i).copied().unwrap_or(0);
    let (error, value);
    // SAFETY: the firmware changes only a0 and a1, and no memory but a buffer of the guest's.
    unsafe {
        asm!("ecall", inout("a0") a(0) => error, inout("a1") a(1) => value, in("a2") a(2),
            in("a3") a(3), in("a4") a(4), in("a5") a(5), in("a6") function, in("a7") extension);
    }
    if error == 0 { Ok(value) } else { Err(error) }
}

/// Appends to the guest's log, and tells how much.
pub fn log(text: &[u8]) -> Answer {
    call(CONSOLE, 0, &[text.len() as u64, text.as_ptr() as u64])
}

/// Says something in the guest's log, with a number.
pub fn report(text: &str, number: u64) {
    let digits: [u8; 16] =
        core::array::from_fn(|i| b"0123456789abcdef"[(number >> (60 - 4 * i) & 15) as usize]);
    let digits = &digits[(number | 1).leading_zeros() as usize / 4..];
    for part in [b"\nkhv: ", text.as_bytes(), b" 0x", digits, b"\n"] {
        let _ = log(part);
    }
}

/// Stops this guest, as crashed. The cluster's other guests go on.
pub fn crash(text: &str, number: u64) -> ! {
    report(text, number);
    loop {
        let _ = call(RESET, 0, &[0, 1]);
    }
}
