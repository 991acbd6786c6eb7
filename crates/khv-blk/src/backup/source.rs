//! All that a backup needs of an image, whatever its format.

use std::io;
use std::sync::Arc;

use nix::libc::iovec;

use crate::SECTOR_SIZE;
use crate::command::{Action, Command};
use crate::engine::{Storage, Task};
use crate::image::{FlushRecord, ImageFile};

/// The disk as it is now. Any thread may use it, and every call may block.
pub(crate) struct Source {
    pub storage: Arc<Storage>,
    pub flushes: Arc<FlushRecord>,
    pub size: u64,
}

impl Source {
    pub(super) fn image(&self) -> &ImageFile {
        &self.storage.image
    }

    /// Visits the image, and every other file that holds bytes of the disk.
    pub(super) fn each_file(&self, mut visit: impl FnMut(&ImageFile)) {
        visit(self.image());
        if let Some(qcow2) = self.storage.store.qcow2() {
            qcow2.backing_files().for_each(visit);
        }
    }

    /// Reads whole sectors, at least one.
    pub(super) fn read(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        let command = Command {
            action: Action::Read,
            offset,
            len: buffer.len() as u64,
            durable: false,
        };
        let vectors = [iovec {
            iov_base: buffer.as_mut_ptr().cast(),
            iov_len: buffer.len(),
        }];
        // SAFETY: the array and the buffer outlive the task, which ends in this function.
        self.storage
            .execute(&unsafe { Task::new(command, &vectors) })
    }

    /// Whether the sector at `start` is known to hold zeros, and where the sectors that are like it
    /// end, at `end` at the latest.
    pub(super) fn extent(&self, start: u64, end: u64) -> io::Result<(bool, u64)> {
        let (zeros, until) = self.storage.extent(start, end)?;
        // A raw file may end inside a sector.
        Ok(match zeros && until >= start + SECTOR_SIZE {
            true => (true, until - until % SECTOR_SIZE),
            false => (false, until.next_multiple_of(SECTOR_SIZE)),
        })
    }
}
