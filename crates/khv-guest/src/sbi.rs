//! Calls to the firmware. `docs/abi.md` lists those that a guest may make.

use khv_abi::sbi::{SBI_EXTENSION, SBI_OWN_DIGEST, SBI_PET};

use crate::cpu::riscv;

/// The base extension.
pub const BASE: usize = 0x10;
/// The timer extension.
pub const TIME: usize = 0x5449_4d45;
/// The IPI extension.
pub const IPI: usize = 0x73_5049;
/// The remote fence extension.
pub const RFENCE: usize = 0x5246_4e43;
/// The hart state extension.
pub const HSM: usize = 0x48_534d;
/// The system reset extension.
pub const RESET: usize = 0x5352_5354;
/// The debug console extension.
pub const CONSOLE: usize = 0x4442_434e;
/// The performance monitoring extension.
pub const PMU: usize = 0x50_4d55;
/// KHV's own extension.
pub const KHV: usize = SBI_EXTENSION as usize;

/// One of SBI's error codes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Error(pub isize);

impl Error {
    /// For a hart's start: none is spare, or the guest runs its maximum.
    pub const FAILED: Self = Self(-1);
    /// An argument is out of range.
    pub const INVALID_PARAM: Self = Self(-3);
    /// There is no such register, or the address is not the guest's.
    pub const INVALID_ADDRESS: Self = Self(-5);
    /// The hart runs already.
    pub const ALREADY_AVAILABLE: Self = Self(-6);
}

impl core::fmt::Display for Error {
    fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
        write!(f, "SBI error {}", self.0)
    }
}

impl core::error::Error for Error {}

/// Makes any call, with up to six arguments.
///
/// # Safety
///
/// What the call does must be sound: some start a hart at an address, or aim a device at memory.
#[inline]
pub unsafe fn call(extension: usize, function: usize, arguments: &[usize]) -> Result<usize, Error> {
    let mut a: [usize; 6] = core::array::from_fn(|i| arguments.get(i).copied().unwrap_or(0));
    // SAFETY: the firmware changes only a0 and a1.
    unsafe {
        riscv!("ecall", inout("a0") a[0], inout("a1") a[1], in("a2") a[2], in("a3") a[3],
            in("a4") a[4], in("a5") a[5], in("a6") function, in("a7") extension);
    }
    match a[0] as isize {
        0 => Ok(a[1]),
        error => Err(Error(error)),
    }
}

/// Raises the calling hart's timer interrupt from this [`time`](crate::cpu::time) on, and not before.
pub fn set_timer(time: usize) {
    // SAFETY: it touches no memory.
    let _ = unsafe { call(TIME, 0, &[time]) };
}

/// Starts the guest's watchdog, or gives it the whole of its time again. Without one it does nothing.
pub fn pet_watchdog() {
    // SAFETY: it touches no memory.
    let _ = unsafe { call(KHV, SBI_PET as usize, &[]) };
}

fn reset(kind: usize, reason: usize) -> ! {
    loop {
        // SAFETY: it ends the guest.
        let _ = unsafe { call(RESET, 0, &[kind, reason]) };
    }
}

/// Ends the guest.
pub fn power_off() -> ! {
    reset(0, 0)
}

/// Ends the guest, and asks to be loaded and started again.
pub fn reboot() -> ! {
    reset(1, 0)
}

/// Ends the guest as crashed.
pub fn crash() -> ! {
    reset(0, 1)
}

/// The SHA-256 of what a sealed guest started as, which `khv show` also gives. Others have none.
pub fn digest() -> Option<[u8; 32]> {
    let mut digest = [0; 32];
    for (word, bytes) in digest.as_chunks_mut().0.iter_mut().enumerate() {
        // SAFETY: it touches no memory.
        let value = unsafe { call(KHV, SBI_OWN_DIGEST as usize, &[word]) }.ok()?;
        *bytes = (value as u32).to_be_bytes();
    }
    Some(digest)
}

/// The start-up code needs these too, so they cannot be defined in `harts`, which offers its `start`.
pub(crate) mod hart {
    use super::{HSM, call};

    /// Gives the calling hart back. If it is the last, the guest powers off.
    pub fn stop() -> ! {
        // SAFETY: it touches no memory.
        let refusal = unsafe { call(HSM, 1, &[]) };
        panic!("a hart could not stop: {refusal:?}")
    }

    /// Whether this hart has left, and can be started again.
    pub fn is_stopped(hart: usize) -> bool {
        // SAFETY: it touches no memory.
        unsafe { call(HSM, 2, &[hart]) == Ok(1) }
    }
}
