//! Sv39x4 G-stage tables, as a cache of the module's page map.
//!
//! A guest's memory is one aligned range, so each level is a plain array and nothing is allocated:
//! `middle` has an entry for each chunk of 2 MiB, and `leaves` one for each page.

use core::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use core::sync::atomic::{AtomicU32, AtomicU64};

use khv_abi::vm::{VM_CHUNK_PAGES, VM_MEMORY_BASE, VM_PAGE_HOLE, VM_PAGE_LAZY, VM_PAGE_SIZE};

const CHUNK: usize = VM_CHUNK_PAGES as usize;
const VALID: u64 = 1;
/// Valid, RWX, user (as the G-stage requires), and accessed and dirty, so that nothing faults for those.
const LEAF: u64 = 0xdf;
const SV39X4: u64 = 8 << 60;

/// What backs a page.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Backing {
    /// The frame with this number.
    Frame(u32),
    /// Nothing yet: the module has to be asked.
    Lazy,
    /// Nothing: the guest has given it up.
    Hole,
}

/// One guest's page map and tables. A table's address is its physical address.
#[derive(Clone, Copy, Debug)]
pub struct GStage<'a> {
    /// An entry for each page, in whole chunks.
    pub map: &'a [AtomicU32],
    /// A flag for each chunk.
    pub stale: &'a [AtomicU32],
    /// 2,048 entries, aligned to their size.
    pub root: &'a [AtomicU64],
    /// Page-aligned.
    pub middle: &'a [AtomicU64],
    /// Page-aligned.
    pub leaves: &'a [AtomicU64],
}

fn pointer_to(table: &[AtomicU64]) -> u64 {
    (table.as_ptr() as u64 / VM_PAGE_SIZE) << 10 | VALID
}

fn leaf(frame: u32) -> u64 {
    u64::from(frame) << 10 | LEAF
}

impl GStage<'_> {
    /// The value for `hgatp`. A hart runs one guest between flushes, so the VMID is always 0.
    pub fn hgatp(&self) -> u64 {
        SV39X4 | (self.root.as_ptr() as u64 / VM_PAGE_SIZE)
    }

    /// The number of the page at a guest's physical address, if that is in its memory.
    pub fn page_at(&self, address: u64) -> Option<usize> {
        let page = (address.checked_sub(VM_MEMORY_BASE)? / VM_PAGE_SIZE) as usize;
        (page < self.map.len()).then_some(page)
    }

    /// What the map says of a page.
    pub fn backing(&self, page: usize) -> Backing {
        // Pairs with the module's release: the frame has been zeroed.
        match self.map[page].load(Acquire) {
            VM_PAGE_HOLE => Backing::Hole,
            VM_PAGE_LAZY => Backing::Lazy,
            frame => Backing::Frame(frame),
        }
    }

    fn huge_frame(&self, first: usize) -> Option<u32> {
        let Backing::Frame(start) = self.backing(first) else {
            return None;
        };
        let follows = |i| self.backing(first + i as usize) == Backing::Frame(start + i);
        (start.is_multiple_of(VM_CHUNK_PAGES) && (1..VM_CHUNK_PAGES).all(follows)).then_some(start)
    }

    /// Makes the tables agree with the map for the chunk around `page`.
    ///
    /// Callers take turns, and fence afterwards. Other harts may walk the tables meanwhile: every
    /// page that the map still has is mapped at each step.
    pub fn rebuild(&self, page: usize) {
        let (chunk, first) = (page / CHUNK, page - page % CHUNK);
        let entry = self.huge_frame(first).map(leaf).unwrap_or_else(|| {
            let leaves = &self.leaves[first..first + CHUNK];
            for (page, entry) in (first..).zip(leaves) {
                let value = match self.backing(page) {
                    Backing::Frame(frame) => leaf(frame),
                    Backing::Lazy | Backing::Hole => 0,
                };
                entry.store(value, Relaxed);
            }
            pointer_to(leaves)
        });
        // Each release puts a table's entries before the pointer to it, for other harts' walkers.
        self.middle[chunk].store(entry, Release);
        let gib = chunk / 512;
        let middle = pointer_to(&self.middle[gib * 512..]);
        self.root[(VM_MEMORY_BASE >> 30) as usize + gib].store(middle, Release);
    }

    /// Rebuilds the chunks that the module has marked.
    pub fn refresh(&self) {
        for (chunk, flag) in self.stale.iter().enumerate() {
            // Pairs with the release in the module's `make_hole`.
            // The flag is cleared before the map is read, so a change in between marks it again.
            if flag.load(Relaxed) != 0 && flag.swap(0, SeqCst) != 0 {
                self.rebuild(chunk * CHUNK);
            }
        }
    }
}
