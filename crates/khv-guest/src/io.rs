//! KHV-IO: the device window by call, which spares the firmware a page walk and a decoding.
//!
//! Offsets are those of [`khv_abi::window`], and a width is 1, 2 or 4 bytes. The firmware itself
//! answers for the PLIC, and for a slot's QueueNotify, InterruptStatus and InterruptACK. Any other
//! register of a slot waits for its daemon: up to 5 seconds for the daemon to take the access, and,
//! unless the guest is sealed, up to 30 in all for a write that it has taken.

use khv_abi::sbi::{SBI_IO_READ, SBI_IO_WRITE};

use crate::sbi::{self, Error};

/// Reads a register.
#[inline]
pub fn read(offset: u32, width: usize) -> Result<u32, Error> {
    // SAFETY: no read aims a device at memory.
    let value = unsafe { sbi::call(sbi::KHV, SBI_IO_READ as usize, &[offset as usize, width]) }?;
    Ok(value as u32)
}

/// Writes a register.
///
/// # Safety
///
/// A device writes to the memory that its registers name, which must be set aside for it.
#[inline]
pub unsafe fn write(offset: u32, width: usize, value: u32) -> Result<(), Error> {
    let arguments = [offset as usize, width, value as usize];
    // SAFETY: the caller's promise.
    unsafe { sbi::call(sbi::KHV, SBI_IO_WRITE as usize, &arguments) }.map(drop)
}
