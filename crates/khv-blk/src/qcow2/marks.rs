//! What must be recorded before a change, and what is being recorded now.

use std::sync::atomic::Ordering::Release;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Mutex, PoisonError, RwLock};

use super::bitmaps::Bitmap;
use super::layout::Layout;
use super::wait::{Ranges, lock};

#[derive(Default)]
pub(super) struct Marks {
    /// Whether either of the next two has anything.
    pub any: AtomicBool,
    /// What `autoclear_features` must become before the first change, if not what it is.
    pub autoclear: Mutex<Option<u64>>,
    pub recording: RwLock<Vec<Bitmap>>,
    /// The ranges of the disk whose bits may be set and not yet flushed, and how many there are.
    pub unflushed: Ranges,
    pub markers: AtomicUsize,
}

impl Marks {
    pub fn reset(&self, layout: &Layout, recording: Vec<Bitmap>) {
        let autoclear = Some(layout.kept_features()).filter(|&it| it != layout.autoclear_features);
        let any = autoclear.is_some() || !recording.is_empty();
        *lock(&self.autoclear) = autoclear;
        *(self.recording.write()).unwrap_or_else(PoisonError::into_inner) = recording;
        self.any.store(any, Release);
    }
}
