//! Memory for what must outlive a daemon.

use std::ops::Deref;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::{io, ptr, slice};

use rustix::mm::{MapFlags, ProtFlags, mmap, mmap_anonymous, munmap};

use crate::{FaultGuard, Signal};

#[derive(Debug)]
struct Mapping {
    start: usize,
    len: usize,
    guard: Option<FaultGuard>,
}

impl Drop for Mapping {
    fn drop(&mut self) {
        self.guard = None;
        // SAFETY: the mapping is ours, and the last `Area` in it is gone.
        let _ = unsafe { munmap(self.start as *mut _, self.len) };
    }
}

/// A run of words in a mapping, which it keeps alive. Another process may change them at any time.
#[derive(Clone, Debug)]
pub(crate) struct Area {
    start: usize,
    words: usize,
    mapping: Arc<Mapping>,
}

const ACCESS: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

impl Area {
    /// Maps `len` bytes of `file`. If they are taken away they read as zeros, and `alarm` is raised.
    pub fn map(
        file: impl AsFd,
        offset: u64,
        len: usize,
        alarm: Option<&Signal>,
    ) -> io::Result<Self> {
        // SAFETY: the kernel picks an unused address.
        let start = unsafe { mmap(ptr::null_mut(), len, ACCESS, MapFlags::SHARED, file, offset) }?;
        let mut mapping = Mapping {
            start: start as usize,
            len,
            guard: None,
        };
        // SAFETY: `Mapping` drops the guard first, and the words are used only as atomics.
        mapping.guard = Some(unsafe { FaultGuard::new(start.cast(), len, alarm.cloned()) }?);
        Ok(Self::whole(mapping))
    }

    /// Zeros that last only as long as this process.
    pub fn private(words: usize) -> io::Result<Self> {
        let len = words * 8;
        // SAFETY: the kernel picks an unused address.
        let start = unsafe { mmap_anonymous(ptr::null_mut(), len, ACCESS, MapFlags::PRIVATE) }?;
        Ok(Self::whole(Mapping {
            start: start as usize,
            len,
            guard: None,
        }))
    }

    fn whole(mapping: Mapping) -> Self {
        Self {
            start: mapping.start,
            words: mapping.len.div_ceil(8),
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
