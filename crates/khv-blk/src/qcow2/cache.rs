//! The pages of a chain's tables that are in memory: read without a lock, and written through.
//!
//! All files of a chain share one cache, so its size does not depend on their number. Nothing in it
//! is ever newer than the file, so a daemon can be killed at any moment.

use std::io;
use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, fence};
use std::sync::{Arc, Mutex, OnceLock};

use super::layout::to_bytes;
use super::wait::{Wait, lock};
use crate::image::ImageFile;

pub(super) const PAGE: u64 = 4096;
const WORDS: usize = PAGE as usize / 8;

/// Together 32 MiB, which maps 256 GiB in clusters of 64 KiB. A page is allocated when first used.
const SET_BITS: u32 = 10;
const WAYS: usize = 8;

/// The few places where a page can be.
#[derive(Default)]
struct Set {
    /// Odd while the set is being changed. A reader that sees it move has read nothing.
    version: AtomicU64,
    /// Which page each way has, or 0.
    keys: [AtomicU64; WAYS],
    pages: [OnceLock<Box<[AtomicU64; WORDS]>>; WAYS],
    /// Held for a change, and for the file's read or write that goes with it. It counts evictions.
    writer: Mutex<usize>,
}

impl Set {
    #[inline]
    fn way(&self, key: u64) -> Option<usize> {
        self.keys.iter().position(|it| it.load(Relaxed) == key)
    }

    #[inline]
    fn read<const N: usize>(&self, key: u64, index: usize) -> Option<[u64; N]> {
        let version = self.version.load(Acquire);
        let page = self.pages[self.way(key)?].get()?;
        let words = std::array::from_fn(|nth| page[index + nth].load(Relaxed));
        // Pairs with the fence in `change`: if any word is new, so is the version.
        fence(Acquire);
        (version & 1 == 0 && self.version.load(Relaxed) == version).then_some(words)
    }

    /// `writer` must be held.
    fn change(&self, way: usize, key: u64, index: usize, words: impl Iterator<Item = u64>) {
        let page = self.pages[way].get_or_init(|| Box::new([const { AtomicU64::new(0) }; _]));
        let version = self.version.fetch_add(1, Relaxed);
        fence(Release);
        self.keys[way].store(key, Relaxed);
        (page[index..].iter().zip(words)).for_each(|(slot, word)| slot.store(word, Relaxed));
        self.version.store(version + 2, Release);
    }

    /// `writer` must be held.
    fn evict(&self, way: usize) {
        self.change(way, 0, 0, std::iter::empty());
    }
}

#[derive(Clone)]
pub(super) struct Cache(Arc<[Set]>);

impl Cache {
    pub fn new() -> Self {
        Self((0..1 << SET_BITS).map(|_| Set::default()).collect())
    }

    pub fn clear(&self) {
        for set in &*self.0 {
            let _writer = lock(&set.writer);
            let used = (0..WAYS).filter(|&way| set.keys[way].load(Relaxed) != 0);
            used.for_each(|way| set.evict(way));
        }
    }
}

/// One file's tables, as words.
pub(super) struct Tables {
    pub file: Arc<ImageFile>,
    pub cache: Cache,
    /// Tells the file from the others in the cache.
    pub depth: u8,
}

impl Tables {
    /// The set and the key of a byte's page, and its word's index there.
    #[inline]
    fn find(&self, offset: u64) -> (&Set, u64, usize) {
        let key = (offset / PAGE + 1) << 8 | u64::from(self.depth);
        let set = key.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - SET_BITS);
        let index = (offset % PAGE) as usize / 8;
        (&self.cache.0[set as usize], key, index)
    }

    /// `offset` is a multiple of the words' total size.
    #[inline]
    pub fn get<const N: usize>(&self, offset: u64, wait: Wait) -> io::Result<[u64; N]> {
        let (set, key, index) = self.find(offset);
        match set.read(key, index) {
            Some(words) => Ok(words),
            None => self.load(offset, wait),
        }
    }

    #[cold]
    fn load<const N: usize>(&self, offset: u64, wait: Wait) -> io::Result<[u64; N]> {
        let (set, key, index) = self.find(offset);
        let mut evictions = wait.lock(&set.writer)?;
        if let Some(words) = set.read(key, index) {
            return Ok(words);
        }
        wait.allow()?;
        let mut bytes = [0; PAGE as usize];
        self.file.read_cached(&mut bytes, offset / PAGE * PAGE)?;
        let way = set.way(0).unwrap_or_else(|| {
            *evictions += 1;
            *evictions % WAYS
        });
        let words = bytes.as_chunks().0;
        set.change(way, key, 0, words.iter().copied().map(u64::from_be_bytes));
        let word = |nth: usize| u64::from_be_bytes(words[index + nth]);
        Ok(std::array::from_fn(word))
    }

    /// Writes words that lie in one page. A signal lets all of them through, or none.
    pub fn put(&self, offset: u64, words: &[u64]) -> io::Result<()> {
        let (set, key, index) = self.find(offset);
        let _writer = lock(&set.writer);
        let written = self.file.write_cached(&mut to_bytes(words), offset);
        match (set.way(key), &written) {
            (Some(way), Ok(())) => set.change(way, key, index, words.iter().copied()),
            (Some(way), Err(_)) => set.evict(way),
            (None, _) => {}
        }
        written
    }

    /// To be called when bytes of the file have become a table in some other way than `put`.
    pub fn forget(&self, bytes: Range<u64>) {
        for page in bytes.start / PAGE..bytes.end.div_ceil(PAGE) {
            let (set, key, _) = self.find(page * PAGE);
            let _writer = lock(&set.writer);
            set.way(key).into_iter().for_each(|way| set.evict(way));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reader_sees_no_half_of_a_change_and_no_other_page_while_pages_are_evicted() {
        let (_file, image) = ImageFile::for_test(&[]);
        let tables = Tables {
            file: Arc::new(image),
            cache: Cache::new(),
            depth: 0,
        };
        let shares_a_set = |&at: &u64| std::ptr::eq(tables.find(at).0, tables.find(0).0);
        let pages = (0..).map(|page| page * PAGE).filter(shares_a_set);
        let pages: Vec<_> = pages.take(WAYS + 2).collect();
        let write =
            |round| (pages.iter()).for_each(|&at| tables.put(at, &[round, at ^ round]).unwrap());
        write(0);
        std::thread::scope(|scope| {
            let writer = scope.spawn(|| (1..1000).for_each(write));
            let read = || {
                for &at in &pages {
                    let [round, mixed] = tables.get(at, Wait::Yes).unwrap();
                    assert_eq!(mixed ^ round, at);
                }
            };
            while !writer.is_finished() {
                read();
            }
        });
        assert!((pages.iter()).all(|&at| tables.get(at, Wait::Yes).unwrap() == [999]));
    }
}
