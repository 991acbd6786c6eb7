//! The page above each hart's stack, to which `tp` points.
//!
//! An overflow runs the other way, so it leaves this page whole. The page starts with a [`Home`],
//! and the rest is the stack on which an exception is reported.

use core::arch::asm;

pub const PAGE: usize = 4096;

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Home {
    pub hart: usize,
    /// The lowest address of the hart's stack, and its size.
    pub bottom: usize,
    pub size: usize,
}

fn address() -> *mut Home {
    let page;
    // SAFETY: reads a register.
    unsafe { asm!("mv {}, tp", out(reg) page, options(nomem, nostack)) };
    page
}

impl Home {
    /// The first thing that a hart does.
    pub fn settle(hart: usize, size: usize) {
        let bottom = address() as usize - size;
        // SAFETY: the start-up code has pointed `tp` at a page that is this hart's alone.
        unsafe { address().write(Self { hart, bottom, size }) };
    }

    pub fn own() -> Self {
        // SAFETY: `settle` has written it, and the compiler leaves `tp` alone.
        unsafe { address().read() }
    }
}
