//! A shared mapping of part of a file.

use std::fs::File;
use std::{io, ptr};

use rustix::mm::{self, MapFlags, ProtFlags};

/// A shared mapping of part of a file. Touching a page that the file lacks raises SIGBUS.
#[derive(Debug)]
pub(crate) struct MemoryMap {
    start: *mut u8,
    len: usize,
}

// SAFETY: this only hands out raw pointers, and any thread may unmap.
unsafe impl Send for MemoryMap {}
// SAFETY: as above.
unsafe impl Sync for MemoryMap {}

impl MemoryMap {
    /// `offset` must be a multiple of the page size.
    pub fn new(file: &File, offset: u64, len: usize, protection: ProtFlags) -> io::Result<Self> {
        // SAFETY: a new mapping at an address of the kernel's choice disturbs nothing.
        let start = unsafe {
            mm::mmap(
                ptr::null_mut(),
                len,
                protection,
                MapFlags::SHARED,
                file,
                offset,
            )?
        };
        Ok(Self {
            start: start.cast(),
            len,
        })
    }

    pub fn start(&self) -> *mut u8 {
        self.start
    }

    pub fn len(&self) -> usize {
        self.len
    }
}

impl Drop for MemoryMap {
    fn drop(&mut self) {
        // SAFETY: the range is ours, and pointers into it do not outlive `self`.
        let _ = unsafe { mm::munmap(self.start.cast(), self.len) };
    }
}
