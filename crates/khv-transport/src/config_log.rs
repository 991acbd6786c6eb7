//! What the driver wrote to the configuration space, kept for a successor.

use std::sync::atomic::Ordering::Relaxed;

use crate::area::Area;

/// No device has a writable field past this.
const BYTES: usize = 256;
const WRITTEN: u64 = 0x100;

/// Sixteen bits for each byte: its value, and whether it has been written.
#[derive(Clone, Debug)]
pub(crate) struct ConfigLog(pub Area);

impl ConfigLog {
    pub const WORDS: usize = BYTES / 4;

    pub fn record(&self, offset: usize, data: &[u8]) {
        for (at, &byte) in (offset..BYTES).zip(data) {
            let (word, shift) = (&self.0[at / 4], at % 4 * 16);
            let others = word.load(Relaxed) & !(0xffff << shift);
            word.store(others | (WRITTEN | u64::from(byte)) << shift, Relaxed);
        }
    }

    /// Calls `write` for each run of bytes that have been written.
    pub fn replay(&self, mut write: impl FnMut(usize, &[u8])) {
        let entry = |at: usize| self.0[at / 4].load(Relaxed) >> (at % 4 * 16);
        let mut at = 0;
        while at < BYTES {
            let run = (at..BYTES).map(entry).take_while(|e| e & WRITTEN != 0);
            let run: Vec<u8> = run.map(|entry| entry as u8).collect();
            if !run.is_empty() {
                write(at, &run);
            }
            at += run.len() + 1;
        }
    }
}
