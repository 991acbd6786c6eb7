//! Bytes that the process can never change again.
//!
//! seccomp sees a path only as an address. Once the bytes at an address are frozen, allowing that
//! address allows that one path and no other.

use std::io;

use rustix::mm::{MapFlags, MprotectFlags, ProtFlags, mmap_anonymous, mprotect};

/// `mseal`, whose number is the same on every architecture.
const SYS_MSEAL: libc::c_long = 462;

/// Copies `bytes` to read-only pages, which Linux 6.10 and later also keep from being replaced.
pub(crate) fn freeze(bytes: &[u8]) -> io::Result<&'static [u8]> {
    let writable = ProtFlags::READ | ProtFlags::WRITE;
    // SAFETY: the mapping is new, is as long as `bytes`, and is never written again or unmapped.
    unsafe {
        let pages = mmap_anonymous(
            std::ptr::null_mut(),
            bytes.len(),
            writable,
            MapFlags::PRIVATE,
        )?;
        pages
            .cast::<u8>()
            .copy_from_nonoverlapping(bytes.as_ptr(), bytes.len());
        mprotect(pages, bytes.len(), MprotectFlags::READ)?;
        libc::syscall(SYS_MSEAL, pages, bytes.len(), 0usize);
        Ok(std::slice::from_raw_parts(pages.cast(), bytes.len()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn frozen_bytes_stay_read_only_wherever_the_kernel_can_seal() {
        let frozen = freeze(b"path").unwrap();
        // SAFETY: sealing no pages does nothing, and nothing writes to the page if it thaws.
        let (can_seal, thawed) = unsafe {
            let page = frozen.as_ptr().cast_mut().cast();
            let writable = MprotectFlags::READ | MprotectFlags::WRITE;
            (
                libc::syscall(SYS_MSEAL, page, 0usize, 0usize) == 0,
                mprotect(page, 4, writable).is_ok(),
            )
        };
        assert_eq!((frozen, thawed), (&b"path"[..], !can_seal));
    }
}
