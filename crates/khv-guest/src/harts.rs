//! Taking harts from the pool, and giving them back. A guest numbers its own harts from 0.

use khv_abi::window::WINDOW_SPARE_HARTS;

use crate::io;
pub use crate::sbi::hart::{is_stopped, stop};
use crate::sbi::{self, Error};
#[cfg(all(feature = "start", target_os = "none"))]
pub use crate::start::start;

/// How many more harts the guest could start just now.
pub fn spare() -> u32 {
    io::read(WINDOW_SPARE_HARTS, 4).unwrap_or(0)
}

/// Raises the software interrupt on each hart whose bit is set.
pub fn signal(mask: u32) -> Result<(), Error> {
    // SAFETY: it touches no memory.
    unsafe { sbi::call(sbi::IPI, 0, &[mask as usize, 0]) }.map(drop)
}
