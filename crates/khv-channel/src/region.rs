//! A channel's memory, or a part of it.

use core::sync::atomic::AtomicU64;

/// The words in a cache line, which two parts of a region never share.
const LINE: usize = 8;

/// Memory that other members may change at any moment. So it is only ever used through atomics.
#[derive(Clone, Copy, Debug)]
pub struct Region<'a> {
    words: &'a [AtomicU64],
    is_writable: bool,
}

impl<'a> Region<'a> {
    /// A region of these words. Unless it is writable, nothing in this crate stores to them.
    pub fn new(words: &'a [AtomicU64], is_writable: bool) -> Self {
        Self { words, is_writable }
    }

    /// The memory, for a layout of your own. A store faults if the region is not writable.
    pub fn words(self) -> &'a [AtomicU64] {
        self.words
    }

    /// Whether this member may write to it.
    pub fn is_writable(self) -> bool {
        self.is_writable
    }

    /// The first `bytes`, rounded down to a multiple of 64, and the rest. Either may be empty.
    pub fn split_at(self, bytes: usize) -> (Self, Self) {
        let middle = (bytes / 8).min(self.words.len()) / LINE * LINE;
        let (first, rest) = self.words.split_at(middle);
        (
            Self::new(first, self.is_writable),
            Self::new(rest, self.is_writable),
        )
    }

    /// Its two halves, for a queue each way.
    pub fn halves(self) -> (Self, Self) {
        self.split_at(size_of_val(self.words) / 2)
    }
}
