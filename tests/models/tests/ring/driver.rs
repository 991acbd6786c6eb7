//! A driver with one buffer, and just the barriers that virtio 1.2 asks for in section 2.7.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use loom::sync::atomic::fence;

use crate::atomic::word;
use crate::transport::ring::Layout;

/// Nothing reads the descriptors.
pub const LAYOUT: Layout = Layout {
    size: 2,
    descriptors: 0,
    available: 16,
    used: 32,
};
/// The buffer's number. It is not 0, which a stale entry reads as.
pub const HEAD: u16 = 1;

const AVAILABLE_FLAGS: u64 = LAYOUT.available;
const AVAILABLE_INDEX: u64 = LAYOUT.available + 2;
const AVAILABLE_RING: u64 = LAYOUT.available + 4;
const USED_EVENT: u64 = AVAILABLE_RING + 2 * LAYOUT.size as u64;
const USED_FLAGS: u64 = LAYOUT.used;
const USED_INDEX: u64 = LAYOUT.used + 2;
const USED_RING: u64 = LAYOUT.used + 4;
const AVAILABLE_EVENT: u64 = USED_RING + 8 * LAYOUT.size as u64;

pub fn offer() {
    word(AVAILABLE_RING).store(HEAD.into(), Relaxed);
    word(AVAILABLE_INDEX).store(1, Release);
}

/// Leaves the event index where an earlier lap of the ring would have, so that it asks for no kick.
pub fn age_available_event() {
    word(AVAILABLE_EVENT).store(u16::MAX.into(), Relaxed);
}

pub fn must_kick(event_idx: bool) -> bool {
    fence(SeqCst);
    word(if event_idx {
        AVAILABLE_EVENT
    } else {
        USED_FLAGS
    })
    .load(Relaxed)
        == 0
}

pub fn set_interrupts_wanted(event_idx: bool, wanted: bool) {
    word(if event_idx {
        USED_EVENT
    } else {
        AVAILABLE_FLAGS
    })
    .store((!wanted).into(), Relaxed);
    fence(SeqCst);
}

/// The head of the used buffer, if there is one.
pub fn take() -> Option<u32> {
    (word(USED_INDEX).load(Acquire) != 0).then(|| word(USED_RING).load(Relaxed))
}
