//! How often each block of instructions ran between two marks.
//!
//! Every second mark appends a line, with four numbers for each block that has run since the mark
//! before: its address, its length, its runs on the hart that made that mark, and those on all others.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Write;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::sync::{Mutex, OnceLock};

const NOBODY: u32 = u32::MAX;

static FILE: OnceLock<File> = OnceLock::new();
/// The hart that made the first mark of a pair, until the second.
static MARKER: AtomicU32 = AtomicU32::new(NOBODY);
/// By address and length. QEMU may translate a block many times.
static BLOCKS: Mutex<BTreeMap<(u64, usize), &Runs>> = Mutex::new(BTreeMap::new());

/// One block's runs on the marker's hart, and on the others.
#[derive(Default)]
pub struct Runs([AtomicU64; 2]);

impl Runs {
    pub fn count(&self, hart: u32) {
        let marker = MARKER.load(Relaxed);
        if marker != NOBODY {
            self.0[usize::from(hart != marker)].fetch_add(1, Relaxed);
        }
    }
}

pub fn enable(file: File) {
    FILE.get_or_init(|| file);
}

/// Where to count a block, if a profile is wanted.
pub fn runs_of(address: u64, length: usize) -> Option<&'static Runs> {
    FILE.get()?;
    let mut blocks = BLOCKS.lock().ok()?;
    let runs = blocks.entry((address, length));
    Some(runs.or_insert_with(|| Box::leak(Box::default())))
}

pub fn mark(hart: u32) {
    let (Some(mut file), Ok(blocks)) = (FILE.get(), BLOCKS.lock()) else {
        return;
    };
    if MARKER.load(Relaxed) == NOBODY {
        return MARKER.store(hart, Relaxed);
    }
    MARKER.store(NOBODY, Relaxed);
    let mut text = String::new();
    for ((address, length), runs) in &*blocks {
        let [own, others] = runs.0.each_ref().map(|it| it.swap(0, Relaxed));
        if own + others != 0 {
            text += &format!("{address} {length} {own} {others} ");
        }
    }
    // The reader counts the lines, and so notices a failure.
    let _ = file.write_all((text + "\n").as_bytes());
}
