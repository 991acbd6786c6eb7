//! A private copy of what a guest writes to its disk's first sector.
//!
//! That sector is checked for the header of another format, and the guest can change its own
//! buffer at any time. So the copy is what is checked, and what is written.

use crate::SECTOR_SIZE;
use crate::buffers::Buffers;
use crate::engine::Task;
use nix::libc;

const LEN: usize = SECTOR_SIZE as usize;

/// It is aligned for direct I/O.
#[repr(C, align(512))]
pub(crate) struct FirstSector {
    bytes: [u8; LEN],
    vectors: Vec<libc::iovec>,
}

impl FirstSector {
    pub fn new() -> Box<Self> {
        Box::new(Self {
            bytes: [0; LEN],
            vectors: Vec::new(),
        })
    }

    pub fn bytes(&self) -> &[u8; LEN] {
        &self.bytes
    }

    /// Copies the start of a write, and returns the same write with the copy in its place.
    ///
    /// # Safety
    ///
    /// `self` must stay where it is, unchanged, for as long as the result is used.
    pub unsafe fn substitute(&mut self, write: &Task) -> Task {
        write.data().copy_to(&mut self.bytes);
        let copy = Buffers::from(&mut self.bytes[..]).pieces();
        self.vectors.clear();
        (self.vectors).extend(copy.chain(write.data().skip(LEN).pieces()));
        // SAFETY: by our contract, and by that of the task that describes the rest.
        unsafe { Task::new(write.command, &self.vectors) }
    }
}
