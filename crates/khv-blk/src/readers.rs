//! Keeping a read-only disk's successor behind a killed daemon's reads.
//!
//! Reads in an io_uring outlive `kill -9`, and could land in buffers that the guest has long since
//! put to other use. A writer's lock and a KHV slot each hold a successor back until then, but
//! readers share their lock. So behind a frontend, a reader also locks a byte of the image that
//! stands for this disk of this guest, and the ring keeps that lock as it keeps the others.

use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;

use khv_transport::Memory;
use khv_units::hash;
use nix::libc;

use crate::image::lock_call;
use crate::shared::{Shared, Stage};

/// The bytes from here on are for this. Those before are QEMU's, and a block device's holder's.
const FIRST_BYTE: i64 = 1024;

impl Shared {
    /// False while a predecessor's reads into `memory` may be under way.
    pub fn take_turn(&self, memory: Option<&Memory>) -> bool {
        let mut stage = self.turn.stage();
        let due = self.config.read_only && matches!(*stage, Stage::Due | Stage::Waiting);
        let Some(byte) = due.then(|| self.turn_byte(memory)).flatten() else {
            return true;
        };
        let image = self.image.file().as_fd();
        // On storage that has no locks there is nothing to go by.
        let holder = lock_call(image, libc::F_OFD_GETLK, libc::F_WRLCK, byte, 1);
        if holder.is_ok_and(|kind| kind != libc::F_UNLCK) {
            if std::mem::replace(&mut *stage, Stage::Waiting) != Stage::Waiting {
                let path = self.image.path().display();
                tracing::info!("requests wait for an earlier daemon's reads of {path}");
            }
            return false;
        }
        let _ = lock_call(image, libc::F_OFD_SETLK, libc::F_RDLCK, byte, 1);
        *stage = Stage::Taken;
        true
    }

    fn turn_byte(&self, memory: Option<&Memory>) -> Option<i64> {
        // A live daemon that has our serial is no predecessor.
        let guest = (memory?.first_file()).filter(|guest| self.serial.reserve(guest.as_fd()))?;
        let guest = guest.metadata().ok()?;
        let mut key = [guest.dev(), guest.ino()].map(u64::to_le_bytes).concat();
        key.extend(self.serial.claim(memory));
        Some(FIRST_BYTE + (hash(&key) >> 2) as i64)
    }

    /// A frontend has come or gone, and no read is under way.
    pub fn end_turn(&self, frontend: bool) {
        let mut stage = self.turn.stage();
        if *stage == Stage::Taken {
            let image = self.image.file().as_fd();
            // A length of 0 reaches to the end.
            let _ = lock_call(image, libc::F_OFD_SETLK, libc::F_UNLCK, FIRST_BYTE, 0);
        }
        *stage = if frontend {
            Stage::Due
        } else {
            Stage::NoFrontend
        };
    }
}
