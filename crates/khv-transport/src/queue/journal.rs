//! Which chains are in flight, recorded so that the process may die between any two instructions.
//!
//! The journal is one bit for each descriptor, set while it heads a chain that has been popped and
//! not published, and a copy of the used index. Chains are popped in order, so the next one to pop
//! is at the used index plus the number of bits: popping commits with one store.
//!
//! Publishing commits when the ring's used index is stored. The batch's bits are cleared after
//! that, and then the copy catches up. A successor that finds the copy behind finishes the job,
//! with the heads in the used ring.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::compiler_fence;

use super::ring::{Layout, Ring};
use crate::area::Area;

/// Word that tells which ring the journal is about. 0 if none.
const RING: usize = 0;
const USED_INDEX: usize = 1;
const BITS: usize = 2;

#[derive(Clone, Debug)]
pub(crate) struct Journal(Area);

/// Marks a point between two stores that a successor can tell apart, and keeps them in order.
/// Only the compiler needs telling: a process's exit is a full barrier, so all else is relaxed.
#[inline]
pub(super) fn step() {
    compiler_fence(SeqCst);
    #[cfg(test)]
    super::tests::maybe_crash();
}

fn identify(layout: Layout) -> u64 {
    (layout.descriptors ^ layout.used.rotate_left(24) ^ u64::from(layout.size) << 48) | 1
}

/// Stands for whichever ring of `size` starts next. It is even, so no ring has it.
fn any_ring(size: u16) -> u64 {
    u64::from(size) << 48 | 2
}

impl Journal {
    /// The words needed for a ring of `size`, in whole cache lines.
    pub const fn words(size: u16) -> usize {
        (BITS + (size as usize).div_ceil(64)).next_multiple_of(8)
    }

    /// Journal number `queue` of those that follow one another in `area`, each for up to `size`.
    pub fn nth(area: &Area, queue: u16, size: u16) -> Option<Self> {
        let words = Self::words(size);
        area.part(usize::from(queue) * words, words).map(Self)
    }

    /// A journal that serves across a stop and a start, but not across a crash.
    pub fn private(size: u16) -> std::io::Result<Self> {
        Area::private(Self::words(size)).map(Self)
    }

    pub fn holds(&self, size: u16) -> bool {
        Self::words(size) <= self.0.len()
    }

    /// Makes the journal say nothing about any ring.
    pub fn forget(&self) {
        self.store(RING, 0);
    }

    #[inline]
    fn store(&self, word: usize, value: u64) {
        step();
        self.0[word].store(value, Relaxed);
    }

    #[inline]
    pub(super) fn contains(&self, head: u16) -> bool {
        self.0[BITS + usize::from(head / 64)].load(Relaxed) >> (head % 64) & 1 != 0
    }

    #[inline]
    pub(super) fn set(&self, head: u16, in_flight: bool) {
        let word = BITS + usize::from(head / 64);
        let others = self.0[word].load(Relaxed) & !(1 << (head % 64));
        self.store(word, others | u64::from(in_flight) << (head % 64));
    }

    /// Records that the ring's used index has become `used`, by publishing `heads`.
    #[inline]
    pub(super) fn published(&self, heads: impl Iterator<Item = u16>, used: u16) {
        heads.for_each(|head| self.set(head, false));
        self.store(USED_INDEX, used.into());
        step();
    }

    /// Starts a journal of `ring` with nothing in flight.
    pub(super) fn begin(&self, ring: &Ring, used: u16) {
        self.forget();
        (BITS..Self::words(ring.layout.size)).for_each(|word| self.store(word, 0));
        self.store(USED_INDEX, used.into());
        self.store(RING, identify(ring.layout));
    }

    /// Takes over another backend's record of a ring of `size`, into a journal that is all zeros.
    pub fn adopt(&self, size: u16, used: u16, heads: &[u16]) {
        heads.iter().for_each(|&head| self.set(head, true));
        self.store(USED_INDEX, used.into());
        self.store(RING, any_ring(size));
    }

    /// The heads in flight, oldest first, or `None` if the journal is not about this ring as it is.
    pub(super) fn recover(&self, ring: &Ring, used: u16) -> Option<VecDeque<u16>> {
        let size = ring.layout.size;
        let copy = self.0[USED_INDEX].load(Relaxed) as u16;
        let behind = used.wrapping_sub(copy);
        if self.0[RING].load(Relaxed) == any_ring(size) {
            self.store(RING, identify(ring.layout));
        }
        if self.0[RING].load(Relaxed) != identify(ring.layout) || behind > size {
            return None;
        }
        let batch = (0..behind).map(|n| ring.used_head(copy.wrapping_add(n)));
        let batch = batch.filter(|&head| head < size.into());
        self.published(batch.map(|head| head as u16), used);

        let mut unplaced: Vec<bool> = (0..size).map(|head| self.contains(head)).collect();
        let count = unplaced.iter().filter(|&&set| set).count() as u16;
        if count > ring.available_index().wrapping_sub(used) {
            return None;
        }
        // The available ring still shows the order of all but the oldest, whose entries the driver
        // may have reused. For a device that completes in order, it shows them all.
        let mut heads = VecDeque::new();
        for back in 1..=size {
            let head = ring.available_head(used.wrapping_add(count).wrapping_sub(back));
            if unplaced
                .get_mut(usize::from(head))
                .is_some_and(std::mem::take)
            {
                heads.push_front(head);
            }
        }
        let oldest = (0..size).filter(|&head| unplaced[usize::from(head)]);
        oldest.for_each(|head| heads.push_front(head));
        Some(heads)
    }
}
