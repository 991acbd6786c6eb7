//! SBI calls with any arguments, and printing.

pub use khv_guest::sbi::{BASE, CONSOLE, HSM, IPI, KHV, PMU, RESET, RFENCE, TIME};

/// Returns the error and the value.
pub fn call(extension: usize, function: usize, arguments: &[usize]) -> (isize, usize) {
    // SAFETY: none; the probe exists to make calls that no sound program would.
    match unsafe { khv_guest::sbi::call(extension, function, arguments) } {
        Ok(value) => (0, value),
        Err(error) => (error.0, 0),
    }
}

/// Writes a line to the guest's log.
macro_rules! say {
    ($($argument:tt)*) => { khv_guest::println!($($argument)*) };
}
