//! Recording a change in the image before it is made: in the header, and in the bitmaps.

use std::io;
use std::ops::Range;
use std::sync::PoisonError;
use std::sync::atomic::Ordering::{Acquire, Release, SeqCst};

use super::Qcow2;
use super::bitmaps::Bitmap;
use super::cache::PAGE;
use super::layout::{AUTOCLEAR_AT, OFFSET_MASK, corrupt};
use super::wait::Wait;

/// A table entry with no cluster, which stands for bits that are all set.
const ALL_ONES: u64 = 1;

/// A cluster that no disk has. It is held to change a bitmap.
const ANY_BITMAP: Range<u64> = u64::MAX - 1..u64::MAX;

/// Calls `visit` with the bits that a range of the disk has in each page of a bitmap, by their
/// numbers in their cluster, and with where that cluster's table entry is. It ends at a `false`.
fn all_pages(
    bitmap: &Bitmap,
    cluster_size: u64,
    range: &Range<u64>,
    mut visit: impl FnMut(u64, Range<u64>) -> io::Result<bool>,
) -> io::Result<bool> {
    let (per_cluster, per_page) = (cluster_size * 8, cluster_size.min(PAGE) * 8);
    let mut bit = range.start >> bitmap.granularity_bits;
    let end = range.end.div_ceil(1 << bitmap.granularity_bits);
    while bit < end {
        let (first, count) = (
            bit % per_cluster,
            (per_page - bit % per_page).min(end - bit),
        );
        if !visit(bitmap.table + bit / per_cluster * 8, first..first + count)? {
            return Ok(false);
        }
        bit += count;
    }
    Ok(true)
}

/// The index of each word that has some of `bits`, and those bits as they are in the word.
fn masks(bits: Range<u64>) -> impl Iterator<Item = (u64, u64)> {
    (bits.start / 64..bits.end.div_ceil(64)).map(move |word| {
        let below = bits.start.saturating_sub(word * 64);
        let above = ((word + 1) * 64).saturating_sub(bits.end);
        // Words are read as big-endian, and a bitmap starts with the first byte.
        (word, (u64::MAX << below & u64::MAX >> above).swap_bytes())
    })
}

impl Qcow2 {
    /// Returns once the storage says that a range of the disk is about to change. No range of
    /// clusters may be held.
    #[inline]
    pub(super) fn record(&self, range: &Range<u64>, wait: Wait) -> io::Result<()> {
        match self.marks.any.load(Acquire) {
            true => self.mark(range, wait),
            false => Ok(()),
        }
    }

    fn mark(&self, range: &Range<u64>, wait: Wait) -> io::Result<()> {
        let marks = &self.marks;
        self.withdraw_features(wait)?;
        let bitmaps = (marks.recording.read()).unwrap_or_else(PoisonError::into_inner);
        let Some(coarsest) = bitmaps.iter().map(|it| 1 << it.granularity_bits).max() else {
            marks.any.store(false, Release);
            return Ok(());
        };
        let is_marked = || self.is_marked(&bitmaps, range, wait);
        if range.is_empty() || is_marked()? && marks.markers.load(SeqCst) == 0 {
            return Ok(());
        }
        let grains = range.start / coarsest..range.end.div_ceil(coarsest);
        let _held = marks.unflushed.lock(grains, wait)?;
        if is_marked()? {
            return Ok(());
        }
        wait.allow()?;
        marks.markers.fetch_add(1, SeqCst);
        // Even after a failure, the bits that were set must not pass for flushed ones.
        let result = self
            .set_bits(&bitmaps, range)
            .and(self.allocator.barrier.flush());
        marks.markers.fetch_sub(1, SeqCst);
        result
    }

    /// The specification has a writer clear the features that it does not know, which tells their
    /// owner that they are out of date. Their data stays.
    fn withdraw_features(&self, wait: Wait) -> io::Result<()> {
        let mut autoclear = wait.lock(&self.marks.autoclear)?;
        if let Some(kept) = *autoclear {
            wait.allow()?;
            (self.file()).write_cached(&mut kept.to_be_bytes(), AUTOCLEAR_AT)?;
            self.allocator.barrier.flush()?;
            *autoclear = None;
        }
        Ok(())
    }

    /// The cluster of the table entry at `at`, or else whether its bits count as set.
    fn bitmap_cluster(&self, at: u64, wait: Wait) -> io::Result<Result<u64, bool>> {
        let [entry] = self.chain.top().tables.get(at, wait)?;
        match entry & OFFSET_MASK {
            0 => Ok(Err(entry & ALL_ONES != 0)),
            at if self.geometry().is_aligned(at) && at < self.file().known_len() => Ok(Ok(at)),
            _ => Err(corrupt("part of a bitmap lies where none can be")),
        }
    }

    fn is_marked(&self, bitmaps: &[Bitmap], range: &Range<u64>, wait: Wait) -> io::Result<bool> {
        let tables = &self.chain.top().tables;
        let has = |entry, bits| {
            let cluster = match self.bitmap_cluster(entry, wait)? {
                Ok(cluster) => cluster,
                Err(all_set) => return Ok(all_set),
            };
            masks(bits).try_fold(true, |all, (index, mask)| {
                Ok(all && tables.get::<1>(cluster + index * 8, wait)?[0] & mask == mask)
            })
        };
        bitmaps.iter().try_fold(true, |all, bitmap| {
            Ok(all && all_pages(bitmap, self.cluster_size(), range, has)?)
        })
    }

    fn set_bits(&self, bitmaps: &[Bitmap], range: &Range<u64>) -> io::Result<()> {
        let (tables, size) = (&self.chain.top().tables, self.cluster_size());
        let _held = self.allocator.busy.lock(ANY_BITMAP, Wait::Yes)?;
        let set = |entry, bits: Range<u64>| {
            let cluster = match self.bitmap_cluster(entry, Wait::Yes)? {
                Ok(cluster) => cluster,
                Err(true) => return Ok(true),
                Err(false) => {
                    let taken = self.allocator.take(1, Wait::Yes)?;
                    let cluster = taken[0] * size;
                    tables.forget(cluster..cluster + size);
                    self.or_retire(tables.put(entry, &[cluster]), &taken)?;
                    cluster
                }
            };
            let at = cluster + bits.start / 64 * 8;
            let word =
                |(index, mask)| Ok(tables.get::<1>(cluster + index * 8, Wait::Yes)?[0] | mask);
            let words: io::Result<Vec<u64>> = masks(bits).map(word).collect();
            tables.put(at, &words?).map(|()| true)
        };
        (bitmaps.iter()).try_for_each(|bitmap| all_pages(bitmap, size, range, set).map(drop))
    }
}
