//! The G-stage tables, walked as a hart would, against a plain map.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};

use khv_abi::vm::{VM_MEMORY_BASE, VM_PAGE_HOLE, VM_PAGE_LAZY};
use khv_hypervisor::gstage::GStage;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

/// Just over 1 GiB, to need a second middle table.
const CHUNKS: usize = 514;
const PAGES: usize = CHUNKS * 512;
const BUSY_CHUNKS: [usize; 4] = [0, 1, 511, 513];

struct Memory {
    map: Vec<AtomicU32>,
    stale: Vec<AtomicU32>,
    tables: Vec<AtomicU64>,
}

impl Memory {
    fn new() -> Self {
        Self {
            map: (0..PAGES).map(|_| VM_PAGE_LAZY.into()).collect(),
            stale: (0..CHUNKS).map(|_| 1.into()).collect(),
            tables: (0..2 * 2048 + 1024 + PAGES).map(|_| 0.into()).collect(),
        }
    }

    fn gstage(&self) -> GStage<'_> {
        let aligned = &self.tables[self.tables.as_ptr().align_offset(0x4000)..];
        GStage {
            map: &self.map,
            stale: &self.stale,
            root: &aligned[..2048],
            middle: &aligned[2048..][..1024],
            leaves: &aligned[3072..][..PAGES],
        }
    }

    /// Sv39x4 by the privileged specification. Gives the frame, and the level of its leaf.
    fn walk(&self, address: u64) -> Option<(u64, u32)> {
        let hgatp = self.gstage().hgatp();
        assert_eq!((hgatp >> 60, hgatp % 4), (8, 0));
        let mut frame = hgatp & ((1 << 44) - 1);
        for level in (0..3).rev() {
            let index = address >> (12 + 9 * level) & if level == 2 { 2047 } else { 511 };
            let offset = (frame << 12) + 8 * index - self.tables.as_ptr() as u64;
            let entry = self.tables[offset as usize / 8].load(Relaxed);
            frame = entry >> 10;
            let pages = 1 << (9 * level);
            match entry & 0x3ff {
                0 => return None,
                1 => {}
                flags => {
                    assert_eq!((flags, frame % pages), (0xdf, 0));
                    return Some((frame + (address >> 12) % pages, level));
                }
            }
        }
        panic!("the last level points to a table");
    }
}

#[derive(Clone, Debug)]
enum Step {
    /// The module takes pages out, and the harts catch up.
    GiveUp(usize, usize),
    /// The module backs pages from this frame on, and the guest touches them.
    Back(usize, usize, u32),
}

fn step() -> impl Strategy<Value = Step> {
    let chunk = || prop::sample::select(BUSY_CHUNKS.to_vec());
    let part = move || {
        (chunk(), 0..512usize, 1..512usize)
            .prop_map(|(chunk, first, count)| (chunk * 512 + first, count.min(512 - first)))
    };
    prop_oneof![
        part().prop_map(|(first, count)| Step::GiveUp(first, count)),
        (part(), 2..u32::MAX - 512).prop_map(|((first, count), to)| Step::Back(first, count, to)),
        // A whole chunk: aligned, or off by a page.
        (chunk(), 1..1u32 << 22, 0..2u32).prop_map(|(chunk, huge, skew)| Step::Back(
            chunk * 512,
            512,
            huge * 512 + skew
        )),
    ]
}

fn address(page: usize) -> u64 {
    VM_MEMORY_BASE + page as u64 * 4096
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 24,
        rng_seed: RngSeed::Fixed(6),
        failure_persistence: None,
        ..Default::default()
    })]

    #[test]
    fn the_tables_translate_exactly_the_map_with_2_mib_pages_wherever_they_can(
        steps in prop::collection::vec(step(), 1..30),
    ) {
        let memory = Memory::new();
        let gstage = memory.gstage();
        let mut model = vec![None; PAGES];
        gstage.refresh();
        for step in steps {
            match step {
                Step::GiveUp(first, count) => {
                    model[first..first + count].fill(None);
                    memory.map[first..first + count].iter().for_each(|e| e.store(VM_PAGE_HOLE, Relaxed));
                    memory.stale[first / 512].store(1, Relaxed);
                    gstage.refresh();
                }
                Step::Back(first, count, start) => {
                    for (page, frame) in (first..first + count).zip(start..) {
                        model[page] = Some(u64::from(frame));
                        memory.map[page].store(frame, Relaxed);
                    }
                    gstage.rebuild(gstage.page_at(address(first)).unwrap());
                }
            }
            for first in BUSY_CHUNKS.map(|chunk| chunk * 512) {
                let chunk = &model[first..first + 512];
                let huge = chunk[0].is_some_and(|start| {
                    start % 512 == 0 && (start..).zip(chunk).all(|(frame, page)| *page == Some(frame))
                });
                for (page, frame) in (first..).zip(chunk) {
                    let expected = frame.map(|frame| (frame, u32::from(huge)));
                    prop_assert_eq!(memory.walk(address(page)), expected);
                }
            }
        }
        for outside in [0, VM_MEMORY_BASE - 1, address(PAGES), 1 << 40] {
            prop_assert_eq!(memory.walk(outside), None);
            prop_assert_eq!(gstage.page_at(outside), None);
        }
    }
}
