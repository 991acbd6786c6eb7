//! Counters and limits for one direction.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use khv_transport::Wake;
use khv_units::TokenBucket;

/// One direction of a device, over all its queues. A frame over a limit waits; it is not dropped.
#[derive(Debug, Default)]
pub struct Traffic {
    /// Bytes a second, counting whole Ethernet frames. It can be changed at any time.
    pub byte_limit: TokenBucket,
    /// Frames a second. One that is still to be segmented counts once.
    pub frame_limit: TokenBucket,
    frames: AtomicU64,
    bytes: AtomicU64,
    dropped: AtomicU64,
}

impl Traffic {
    /// How many frames have been passed on.
    pub fn frames(&self) -> u64 {
        self.frames.load(Relaxed)
    }

    /// Their size in all.
    pub fn bytes(&self) -> u64 {
        self.bytes.load(Relaxed)
    }

    /// How many frames were malformed, did not fit, met a link that was down, or came for a guest
    /// that had gone.
    pub fn dropped(&self) -> u64 {
        self.dropped.load(Relaxed)
    }

    /// Whether the limits let a frame pass, and if not, when to ask again.
    #[inline]
    pub(crate) fn ready(&self) -> Result<(), Duration> {
        self.byte_limit.ready().and(self.frame_limit.ready())
    }

    /// Counts frames that were dropped outside a [`Batch`], and so are charged to no limit.
    pub(crate) fn count_dropped(&self, frames: u64) {
        self.dropped.fetch_add(frames, Relaxed);
    }
}

/// A run of frames in one direction. It is kept short, so that the other direction gets its turn
/// and the driver its buffers, and it reaches the shared counters once.
pub(crate) struct Batch<'a> {
    traffic: &'a Traffic,
    frames: u64,
    bytes: u64,
    dropped: u64,
}

impl<'a> Batch<'a> {
    pub const FRAMES: u64 = 64;
    const BYTES: u64 = 256 << 10;

    pub fn new(traffic: &'a Traffic) -> Self {
        Self {
            traffic,
            frames: 0,
            bytes: 0,
            dropped: 0,
        }
    }

    /// Whether there is room for another frame. If not, it arranges the next batch.
    #[inline(always)]
    pub fn admits(&self, wake: &mut Wake) -> bool {
        if self.frames + self.dropped == Self::FRAMES || self.bytes >= Self::BYTES {
            wake.again();
            return false;
        }
        let ready = self.traffic.ready();
        ready.map_err(|wait| wake.at(Instant::now() + wait)).is_ok()
    }

    #[inline]
    pub fn passed(&mut self, len: usize) {
        self.frames += 1;
        self.bytes += len as u64;
        self.traffic.byte_limit.charge(len as u64);
        self.traffic.frame_limit.charge(1);
    }

    /// It counts against the frame limit, or bad frames would be a way round that.
    pub fn dropped(&mut self) {
        self.dropped += 1;
        self.traffic.frame_limit.charge(1);
    }

    /// A frame that its receiver had no room for. It counts against no limit, or a flood would keep
    /// the frames that wait from ever passing.
    pub fn overflowed(&mut self) {
        self.dropped += 1;
    }
}

impl Drop for Batch<'_> {
    fn drop(&mut self) {
        let Traffic {
            frames,
            bytes,
            dropped,
            ..
        } = self.traffic;
        for (total, count) in [
            (frames, self.frames),
            (bytes, self.bytes),
            (dropped, self.dropped),
        ] {
            if count != 0 {
                total.fetch_add(count, Relaxed);
            }
        }
    }
}
