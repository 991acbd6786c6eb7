//! Giving a VMM's memory back to its host.

use std::ops::Range;
use std::sync::Once;

use khv_transport::{Chain, Memory};
use nix::errno::Errno;
use nix::sys::mman::{MmapAdvise, madvise};

use crate::PAGE;

/// Frees a run of the guest's pages, and returns how many of them are not in its memory.
pub(crate) fn pages(memory: &Memory, run: Range<u64>) -> u64 {
    let count = run.end - run.start;
    match memory.host_address(run.start * PAGE, count * PAGE) {
        Some(start) => {
            // SAFETY: the bytes are guest memory, which `memory` keeps mapped.
            unsafe { discard(start, (count * PAGE) as usize) };
            0
        }
        None if count == 1 => 1,
        // The run may cross from one region into the next.
        None => {
            let middle = run.start + count / 2;
            pages(memory, run.start..middle) + pages(memory, middle..run.end)
        }
    }
}

/// Frees the buffers of a free-page report, which are the free pages themselves.
pub(crate) fn reported(report: &Chain) {
    for piece in report.writer().iovecs() {
        // SAFETY: the bytes are guest memory, which the chain keeps mapped.
        unsafe { discard(piece.iov_base.cast(), piece.iov_len) };
    }
}

/// Frees the host's pages that lie wholly inside the range.
///
/// # Safety
///
/// The range must be mapped, and nothing may rely on its contents.
unsafe fn discard(start: *mut u8, length: usize) {
    let page = khv_client::sys::page_size();
    let skipped = start.addr().next_multiple_of(page) - start.addr();
    let length = length.saturating_sub(skipped) / page * page;
    if length == 0 {
        return;
    }
    // SAFETY: this is a part of the caller's range.
    let advise = |advice| unsafe {
        madvise(
            std::ptr::NonNull::new_unchecked(start.add(skipped).cast()),
            length,
            advice,
        )
    };
    // The first punches a hole in a shared mapping's file. The second is for private memory.
    let result = match advise(MmapAdvise::MADV_REMOVE) {
        Err(Errno::EINVAL | Errno::EACCES) => advise(MmapAdvise::MADV_DONTNEED),
        result => result,
    };
    if let Err(error) = result {
        static WARNING: Once = Once::new();
        WARNING.call_once(|| {
            tracing::warn!(
                "cannot free the guest's pages: {error}; its memory must be unlocked, and in a \
                 file that can have holes, such as a memfd"
            );
        });
    }
}

#[cfg(test)]
mod tests {
    use khv_transport::vm_memory::{Bytes, GuestAddress, GuestMemoryMmap};

    use super::*;

    #[test]
    fn a_run_frees_private_memory_on_both_sides_of_a_regions_end() {
        const SIZE: usize = 1 << 16;
        let regions = [0, SIZE].map(|base| (GuestAddress(base as u64), SIZE));
        let guest = GuestMemoryMmap::<()>::from_ranges(&regions).unwrap();
        let mut bytes = vec![1; 2 * SIZE];
        guest.write_slice(&bytes, GuestAddress(0)).unwrap();

        assert_eq!(pages(&Memory::new(guest.clone()), 0..64), 32);
        guest.read_slice(&mut bytes, GuestAddress(0)).unwrap();
        assert!(bytes.iter().all(|&byte| byte == 0));
    }
}
