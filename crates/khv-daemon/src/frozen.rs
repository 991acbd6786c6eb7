//! Bytes that the process can never change again.
//!
//! seccomp sees a path only as an address. Once the bytes at an address are frozen, allowing that
//! address allows that one path and no other.

use std::num::NonZero;
use std::{io, slice};

use nix::libc;
use nix::sys::mman::{MapFlags, ProtFlags, mmap_anonymous, mprotect};

/// `mseal`, whose number is the same on every architecture.
const SYS_MSEAL: libc::c_long = 462;

/// Copies `bytes` to read-only pages, which Linux 6.10 and later also keep from being replaced.
pub(crate) fn freeze(bytes: &[u8]) -> io::Result<&'static [u8]> {
    Ok(lay_out(bytes, 0, 0)?.0)
}

/// Like [`freeze`], and returns the `open` bytes that follow the copy, which stay writable.
pub(crate) fn freeze_start(
    bytes: &[u8],
    open: usize,
) -> io::Result<(&'static [u8], &'static mut [u8])> {
    let page = khv_client::sys::page_size();
    lay_out(
        bytes,
        bytes.len().next_multiple_of(page) - bytes.len(),
        open,
    )
}

/// Maps `padding`, `bytes` and `open` more, and freezes the pages of the first two.
fn lay_out(
    bytes: &[u8],
    padding: usize,
    open: usize,
) -> io::Result<(&'static [u8], &'static mut [u8])> {
    let (writable, frozen) = (
        ProtFlags::PROT_READ | ProtFlags::PROT_WRITE,
        padding + bytes.len(),
    );
    let len = NonZero::new(frozen + open).ok_or(io::ErrorKind::InvalidInput)?;
    // SAFETY: the mapping is new, is as long as both slices together, and is never unmapped. The
    // first is never written again, and callers that want the second start it on a page of its own.
    unsafe {
        let pages = mmap_anonymous(None, len, writable, MapFlags::MAP_PRIVATE)?;
        let copy = pages.as_ptr().cast::<u8>().add(padding);
        copy.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len());
        mprotect(pages, frozen, ProtFlags::PROT_READ)?;
        libc::syscall(SYS_MSEAL, pages, frozen, 0usize);
        Ok((
            slice::from_raw_parts(copy, bytes.len()),
            slice::from_raw_parts_mut(copy.add(bytes.len()), open),
        ))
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
            let page = std::ptr::NonNull::from(frozen).cast();
            let writable = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
            (
                libc::syscall(SYS_MSEAL, page, 0usize, 0usize) == 0,
                mprotect(page, 4, writable).is_ok(),
            )
        };
        assert_eq!((frozen, thawed), (&b"path"[..], !can_seal));
    }
}
