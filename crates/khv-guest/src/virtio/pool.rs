//! Hands out pieces of the shared memory. Its books are elsewhere, where the root cannot alter them.

use core::ops::Range;

const GRAINS: usize = 8192;
/// At least a cache line, so that no two buffers share one.
const SMALLEST_GRAIN: usize = 256;
const PAGE: usize = 4096;

pub struct Pool {
    base: usize,
    grain: usize,
    grains: usize,
    taken: [u64; GRAINS / 64],
}

impl Pool {
    pub const EMPTY: Self = Self {
        base: 0,
        grain: SMALLEST_GRAIN,
        grains: 0,
        taken: [0; GRAINS / 64],
    };

    /// `memory` starts on a page.
    pub fn new(memory: Range<usize>) -> Self {
        let grain = memory.len().div_ceil(GRAINS).next_power_of_two();
        let grain = grain.max(SMALLEST_GRAIN);
        Self {
            base: memory.start,
            grain,
            grains: memory.len() / grain,
            ..Self::EMPTY
        }
    }

    /// The lowest address with room for `size` bytes, found in one pass over the books.
    pub fn take(&mut self, size: usize, on_page: bool) -> Option<usize> {
        let count = size.div_ceil(self.grain);
        let step = if on_page {
            PAGE.div_ceil(self.grain)
        } else {
            1
        };
        let (mut first, mut next) = (0, 0);
        while next < first + count {
            if first + count > self.grains {
                return None;
            }
            match (self.taken[next / 64] >> (next % 64)).trailing_ones() as usize {
                0 => next += 1,
                taken => {
                    first = (next + taken).next_multiple_of(step);
                    next = first;
                }
            }
        }
        self.flip(first..next);
        Some(self.base + first * self.grain)
    }

    /// Takes back exactly what [`take`](Self::take) gave.
    pub fn give(&mut self, address: usize, size: usize) {
        let first = (address - self.base) / self.grain;
        self.flip(first..first + size.div_ceil(self.grain));
    }

    fn flip(&mut self, grains: Range<usize>) {
        grains.for_each(|grain| self.taken[grain / 64] ^= 1 << (grain % 64));
    }
}

#[cfg(test)]
mod tests {
    extern crate std;

    use std::vec::Vec;

    use super::*;

    #[test]
    fn pieces_are_aligned_inside_and_apart_and_all_come_back() {
        for size in [256 << 10, 2 << 20, 6 << 20, 1 << 30] {
            let memory = 0x8000_0000..0x8000_0000 + size;
            let mut pool = Pool::new(memory.clone());
            let mut held: Vec<Range<usize>> = Vec::new();
            let (mut random, mut refused) = (1u64, 0);
            for _ in 0..3000 {
                random = random.wrapping_mul(6_364_136_223_846_793_005) + 1;
                let pick = (random >> 33) as usize;
                let (length, on_page) = (1 + pick % (size / 16), random >> 63 == 0);
                let Some(at) = pool.take(length, on_page) else {
                    let piece = held.swap_remove(pick % held.len());
                    pool.give(piece.start, piece.len());
                    refused += 1;
                    continue;
                };
                assert!(memory.start <= at && at + length <= memory.end);
                assert!(!on_page || at.is_multiple_of(PAGE));
                assert!(
                    held.iter()
                        .all(|it| it.end <= at || at + length <= it.start)
                );
                held.push(at..at + length);
            }
            assert!((100..2900).contains(&refused), "{refused}");
            held.iter().for_each(|it| pool.give(it.start, it.len()));
            assert_eq!(pool.take(size + 1, false), None);
            assert_eq!(pool.take(size, true), Some(memory.start));
            assert_eq!(pool.take(1, false), None);
        }
    }
}
