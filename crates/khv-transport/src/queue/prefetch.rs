//! Hints that bring a cache line over from the driver's CPU while other work goes on. They take
//! any address, and cannot fault. They do nothing on processors where they have not been measured.

/// For a line that will be read.
#[inline]
pub(super) fn to_read(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: the instruction accesses nothing.
    unsafe {
        std::arch::asm!("prefetcht0 [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
    let _ = address;
}

/// For one that will be written. Stores retire in order, so each that missed would hold up the rest.
#[inline]
pub(super) fn to_write(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: as above. A processor that lacks the instruction passes over it.
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
    let _ = address;
}
