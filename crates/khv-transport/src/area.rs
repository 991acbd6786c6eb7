//! Memory for what must outlive a daemon.

use std::ops::Deref;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::{io, slice};

use memmap2::{MmapOptions, MmapRaw};

use crate::{FaultGuard, Signal};

#[derive(Debug)]
struct Mapping {
    /// First, so that it is dropped before the pages go.
    _guard: Option<FaultGuard>,
    pages: MmapRaw,
}

/// A run of words in a mapping, which it keeps alive. Another process may change them at any time.
#[derive(Clone, Debug)]
pub(crate) struct Area {
    start: usize,
    words: usize,
    mapping: Arc<Mapping>,
}

impl Area {
    /// Maps `len` bytes of `file`. If they are taken away they read as zeros, and `alarm` is raised.
    pub fn map(
        file: impl AsFd,
        offset: u64,
        len: usize,
        alarm: Option<&Signal>,
    ) -> io::Result<Self> {
        let pages = MmapOptions::new()
            .offset(offset)
            .len(len)
            .map_raw(file.as_fd().as_raw_fd())?;
        Self::guarded(pages, alarm)
    }

    /// Like [`map`](Self::map), for words that are only ever given relaxed loads.
    #[cfg(feature = "slot")]
    pub fn map_read_only(file: impl AsFd, offset: u64, len: usize) -> io::Result<Self> {
        let pages = MmapOptions::new()
            .offset(offset)
            .len(len)
            .map_raw_read_only(file.as_fd().as_raw_fd())?;
        Self::guarded(pages, None)
    }

    fn guarded(pages: MmapRaw, alarm: Option<&Signal>) -> io::Result<Self> {
        let len = pages.len();
        // SAFETY: `Mapping` drops the guard first, and the words are used only as atomics.
        let _guard = Some(unsafe { FaultGuard::new(pages.as_mut_ptr(), len, alarm.cloned()) }?);
        Ok(Self::whole(Mapping { _guard, pages }))
    }

    /// Zeros that last only as long as this process.
    pub fn private(words: usize) -> io::Result<Self> {
        let pages = MmapOptions::new().len(words * 8).map_anon()?.into();
        Ok(Self::whole(Mapping {
            _guard: None,
            pages,
        }))
    }

    fn whole(mapping: Mapping) -> Self {
        Self {
            start: mapping.pages.as_mut_ptr() as usize,
            words: mapping.pages.len().div_ceil(8),
            mapping: Arc::new(mapping),
        }
    }

    /// Sets every word to 0.
    pub fn clear(&self) {
        self.iter()
            .for_each(|word| word.store(0, std::sync::atomic::Ordering::Relaxed));
    }

    /// The `words` words from word `first` on, if the area has them.
    pub fn part(&self, first: usize, words: usize) -> Option<Self> {
        (first.checked_add(words)? <= self.words).then(|| Self {
            start: self.start + first * 8,
            words,
            mapping: self.mapping.clone(),
        })
    }
}

impl Deref for Area {
    type Target = [AtomicU64];

    #[inline]
    fn deref(&self) -> &[AtomicU64] {
        // SAFETY: the words are aligned, and lie in pages that `mapping` keeps mapped.
        unsafe { slice::from_raw_parts(self.start as *const AtomicU64, self.words) }
    }
}
