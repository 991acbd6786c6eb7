//! What a guest has written to its SBI console.

use std::mem::offset_of;
use std::sync::atomic::{Ordering, fence};

use khv_abi::ioctl::MAP_LOG;
use khv_abi::pages::{GuestPage, LOG_CHUNK, LOG_SIZE};
use khv_client::Result;

use super::handle::Guest;
use crate::boot::Memory;

/// Part of a guest's log.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Log {
    /// How many bytes were overwritten before they could be read.
    pub lost: u64,
    /// Those that follow, without their carriage returns.
    pub bytes: Vec<u8>,
    /// The position at which to go on.
    pub end: u64,
}

impl Guest {
    /// Its log from `position` on, which is 0 for all that the ring still holds.
    pub fn log(&self, position: u64) -> Result<Log> {
        let (_pinned, page) = (self.pin()?, self.page()?);
        let head = || {
            // Pairs with the firmware's unlock: bytes of a later chunk show in a later head.
            fence(Ordering::Acquire);
            let head = page.word(offset_of!(GuestPage, log_head));
            // Pairs with the firmware's release of `log_head` after the bytes.
            fence(Ordering::Acquire);
            head
        };
        let end = head();
        let start = position.min(end).max(end.saturating_sub(LOG_SIZE));
        let mut bytes = vec![0u8; (end - start) as usize];
        if !bytes.is_empty() {
            let ring = Memory::read_only(self.file(), MAP_LOG, LOG_SIZE)?;
            let before_wrap = ring
                .bytes(start % LOG_SIZE, LOG_SIZE - start % LOG_SIZE)
                .copy_to(&mut bytes);
            ring.bytes(0, LOG_SIZE).copy_to(&mut bytes[before_wrap..]);
        }
        let intact = (head() + LOG_CHUNK)
            .saturating_sub(LOG_SIZE)
            .clamp(start, end);
        bytes.drain(..(intact - start) as usize);
        bytes.retain(|&byte| byte != b'\r');
        Ok(Log {
            lost: intact.saturating_sub(position),
            bytes,
            end,
        })
    }
}
