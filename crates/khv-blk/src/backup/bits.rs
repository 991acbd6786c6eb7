//! A set of a disk's bytes, which many threads add to at once.

use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

const WORD: u64 = u64::BITS as u64;

/// A bit for each unit of a disk. Its pages cost nothing until they are written.
pub(super) struct Bits {
    words: Box<[AtomicU64]>,
    shift: u32,
    size: u64,
}

impl Bits {
    /// An empty set. Its unit is `least` bytes, or larger if that would take over `most` bits. Both
    /// are powers of two.
    pub fn new(size: u64, least: u64, most: u64) -> Self {
        let unit = size.div_ceil(most).next_power_of_two().max(least);
        let words = size.div_ceil(unit).div_ceil(WORD) as usize;
        Self {
            // SAFETY: zero is a valid `AtomicU64`.
            words: unsafe { Box::new_zeroed_slice(words).assume_init() },
            shift: unit.ilog2(),
            size,
        }
    }

    pub fn size(&self) -> u64 {
        self.size
    }

    #[inline]
    pub fn unit(&self) -> u64 {
        1 << self.shift
    }

    /// The units that `bytes` touches, as far as the disk goes.
    #[inline]
    pub fn widen(&self, bytes: Range<u64>) -> Range<u64> {
        let end = bytes.end.min(self.size);
        if bytes.start >= end {
            return 0..0;
        }
        let mask = self.unit() - 1;
        bytes.start & !mask..((end + mask) & !mask).min(self.size)
    }

    /// Adds every unit that `bytes` touches.
    #[inline]
    pub fn add(&self, bytes: Range<u64>) {
        let bytes = self.widen(bytes);
        let (mut bit, end) = (
            bytes.start >> self.shift,
            (bytes.end + self.unit() - 1) >> self.shift,
        );
        while bit < end {
            let count = (WORD - bit % WORD).min(end - bit);
            let mask = (u64::MAX >> (WORD - count)) << (bit % WORD);
            let word = &self.words[(bit / WORD) as usize];
            // Most changes are to a unit that has changed before, and then queues share the line.
            if word.load(SeqCst) & mask != mask {
                word.fetch_or(mask, SeqCst);
            }
            bit += count;
        }
    }

    /// The first byte of `bytes` that is in the set or is not, as `wanted` says, or else its end.
    #[inline]
    pub fn find(&self, bytes: Range<u64>, wanted: bool) -> u64 {
        let (mut at, end) = (bytes.start, bytes.end.min(self.size));
        while at < end {
            let bit = at >> self.shift;
            let word = self.words[(bit / WORD) as usize].load(SeqCst);
            match (if wanted { word } else { !word }) >> (bit % WORD) {
                0 => at = ((bit / WORD + 1) * WORD) << self.shift,
                rest => {
                    let found = (bit + u64::from(rest.trailing_zeros())) << self.shift;
                    return found.max(at).min(bytes.end);
                }
            }
        }
        bytes.end
    }

    /// The parts of `bytes` that are in the set or are not, as `wanted` says.
    #[inline]
    pub fn runs(&self, bytes: Range<u64>, wanted: bool) -> impl Iterator<Item = Range<u64>> {
        let (mut at, end) = (bytes.start, bytes.end.min(self.size));
        std::iter::from_fn(move || {
            let start = self.find(at..end, wanted);
            // Another thread may add the first unit meanwhile, and a run must not be empty.
            at = self.find((start | (self.unit() - 1)) + 1..end, !wanted);
            (start < end).then_some(start..at)
        })
    }

    /// The whole set.
    pub fn all(&self) -> impl Iterator<Item = Range<u64>> {
        self.runs(0..self.size, true)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn runs_are_the_units_that_were_touched_cut_to_the_range_and_the_disk() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..300 {
            let size = random.u64(1..1500);
            let (bits, mut model) = (Bits::new(size, 4, 256), vec![false; size as usize]);
            assert_eq!(bits.unit(), if size > 1024 { 8 } else { 4 });
            let mut range = |longest| {
                let start = random.u64(..size + 20);
                start..start + random.u64(1..longest)
            };
            for longest in [3, 10, 10, 600] {
                let added = range(longest);
                bits.add(added.clone());
                let touched = added.filter(|&at| at < size).map(|at| at / bits.unit());
                let all = touched.flat_map(|unit| unit * bits.unit()..(unit + 1) * bits.unit());
                all.filter(|&at| at < size)
                    .for_each(|at| model[at as usize] = true);
            }
            for wanted in [true, false] {
                let asked = range(1500);
                let fits = |&at: &u64| model.get(at as usize) == Some(&wanted);
                let runs = Vec::from_iter(bits.runs(asked.clone(), wanted));
                assert!(runs.is_sorted_by(|a, b| a.end < b.start));
                assert!(runs.into_iter().flatten().eq(asked.filter(fits)));
            }
        }
    }
}
