//! Handing out clusters and taking them back, in an order that survives a power cut.
//!
//! A refcount must be on the storage before a pointer to its cluster is written, and a pointer must
//! be gone from the storage before its refcount falls. So clusters are counted in advance, many to
//! one flush, and are freed only after a later flush. In between they are leaks to anyone else. The
//! header's dirty flag is set for as long, which has the next opener reclaim them.

use std::io;
use std::ops::Range;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{Arc, Mutex};

use super::barrier::Barrier;
use super::keeper::{Chores, Keeper};
use super::pins::Pins;
use super::refcounts::Refcounts;
use super::reserve::Reserve;
use super::wait::{Ranges, Wait, lock};

/// The largest batch in bytes: where spare clusters are holes, and where they take up space.
const SPARSE_BATCH: u64 = 4 << 30;
const DENSE_BATCH: u64 = 128 << 20;
/// The largest in clusters, and in refcount blocks, each of which takes a flush.
const BATCH_CLUSTERS: u64 = 1 << 16;
const BATCH_BLOCKS: u64 = 4;

/// Locks are taken in the order of the fields.
pub(super) struct Allocator {
    /// The clusters of the disk whose entries are being changed. Whoever takes or retires clusters
    /// of the file holds some range of it.
    pub busy: Ranges,
    /// Here while the image may be written.
    refcounts: Mutex<Option<Refcounts>>,
    reserve: Mutex<Reserve>,
    retired: Mutex<Vec<Retired>>,
    pub barrier: Barrier,
    pub pins: Pins,
    pub keeper: Keeper,
    /// Whether there is anything to settle, and whether that was added to since the keeper looked.
    unsettled: AtomicBool,
    used: AtomicBool,
}

/// Clusters that have lost a pointer, and the flush and the epoch after which that counts.
struct Retired {
    clusters: Vec<Range<u64>>,
    flush: u64,
    epoch: u64,
}

fn held(refcounts: &mut Option<Refcounts>) -> io::Result<&mut Refcounts> {
    (refcounts.as_mut()).ok_or_else(|| io::ErrorKind::ReadOnlyFilesystem.into())
}

impl Allocator {
    pub fn new(barrier: Barrier) -> Arc<Self> {
        Arc::new(Self {
            busy: Ranges::default(),
            refcounts: Mutex::default(),
            reserve: Mutex::default(),
            retired: Mutex::default(),
            barrier,
            pins: Pins::default(),
            keeper: Keeper::default(),
            unsettled: false.into(),
            used: false.into(),
        })
    }

    /// Starts afresh with the refcounts of an image whose lock is ours, or with `None` stops.
    pub fn reset(&self, new: Option<Refcounts>) {
        let mut refcounts = lock(&self.refcounts);
        self.forget();
        *refcounts = new;
    }

    fn forget(&self) {
        lock(&self.reserve).drain();
        lock(&self.retired).clear();
        self.unsettled.store(false, SeqCst);
    }

    /// To be called before a pointer is removed.
    pub fn unsettle(self: &Arc<Self>) -> io::Result<()> {
        self.used.store(true, Relaxed);
        if !self.unsettled.load(SeqCst) {
            held(&mut lock(&self.refcounts))?.flag(true)?;
            self.unsettled.store(true, SeqCst);
            self.keeper.employ(self.clone());
        }
        Ok(())
    }

    /// The numbers of `count` clusters that read as zeros, and that a table may point to at once.
    pub fn take(self: &Arc<Self>, count: usize, wait: Wait) -> io::Result<Vec<u64>> {
        if count == 0 {
            return Ok(Vec::new());
        }
        self.barrier.check()?;
        self.used.store(true, Relaxed);
        let take = || {
            let mut reserve = lock(&self.reserve);
            let was_low = reserve.is_low();
            let clusters = reserve.take(count as u64);
            if reserve.is_low() && !was_low {
                self.keeper.call();
            }
            clusters
        };
        if let Some(clusters) = take() {
            return Ok(clusters);
        }
        wait.allow()?;
        lock(&self.reserve).note_wait();
        self.unsettle()?;
        let mut refcounts = lock(&self.refcounts);
        loop {
            match take() {
                Some(clusters) => return Ok(clusters),
                None => self.refill(held(&mut refcounts)?, count as u64)?,
            }
        }
    }

    /// Brings the reserve up to `needed` clusters, and adds a batch if there is room for it.
    fn refill(&self, refcounts: &mut Refcounts, needed: u64) -> io::Result<()> {
        let (layout, file) = (&refcounts.layout, &refcounts.image.file);
        let bytes = if file.has_holes() {
            SPARSE_BATCH
        } else {
            DENSE_BATCH
        };
        let most = (bytes.min(layout.size / 2) >> layout.geometry.cluster_bits)
            .min(BATCH_CLUSTERS)
            .min(BATCH_BLOCKS * layout.refcounts_per_block());
        let batch = lock(&self.reserve).next_batch(most);
        let missing = || needed.saturating_sub(lock(&self.reserve).len());
        let result = self.add(refcounts, missing() + batch);
        if result.is_err() && batch > 0 {
            lock(&self.reserve).hold_back();
            return self.add(refcounts, missing());
        }
        result
    }

    fn add(&self, refcounts: &mut Refcounts, count: u64) -> io::Result<()> {
        let mut runs = Vec::new();
        let result = refcounts.reuse(count, &mut runs).and_then(|rest| {
            if rest > 0 {
                runs.push(refcounts.append(rest, &self.barrier)?);
            }
            Ok(())
        });
        if !runs.is_empty() {
            self.barrier.flush()?;
            let mut reserve = lock(&self.reserve);
            runs.into_iter().for_each(|run| reserve.add(run));
        }
        result
    }

    /// As [`Self::take`], for clusters in a row.
    pub fn take_run(self: &Arc<Self>, count: u64) -> io::Result<Range<u64>> {
        self.unsettle()?;
        let run = held(&mut lock(&self.refcounts))?.append(count, &self.barrier)?;
        self.barrier.flush().map(|()| run)
    }

    /// Notes that clusters have lost a pointer, or were taken and never got one.
    pub fn retire(&self, clusters: Vec<Range<u64>>) {
        if !clusters.is_empty() {
            let (flush, epoch) = (self.barrier.next(), self.pins.safe_from());
            lock(&self.retired).push(Retired {
                clusters,
                flush,
                epoch,
            });
        }
    }

    fn has_retired(&self) -> bool {
        !lock(&self.retired).is_empty()
    }

    /// Flushes the image, and frees the clusters that waited for that.
    pub fn flush(&self) -> io::Result<()> {
        self.barrier.flush()?;
        if self.has_retired()
            && let Some(refcounts) = &mut *lock(&self.refcounts)
            && let Err(error) = self.free(refcounts)
        {
            let path = refcounts.image.file.path().display();
            tracing::warn!("cannot free clusters of {path} until it is opened again: {error}");
        }
        Ok(())
    }

    fn free(&self, refcounts: &mut Refcounts) -> io::Result<()> {
        let (flush, epoch) = (self.barrier.passed()?, self.pins.advance());
        let is_due = |it: &mut Retired| it.flush <= flush && it.epoch <= epoch;
        let due: Vec<_> = lock(&self.retired).extract_if(.., is_due).collect();
        let mut runs = due.into_iter().flat_map(|retired| retired.clusters);
        runs.try_for_each(|run| refcounts.release(run))
    }

    /// Leaves the image with no leak, and not flagged as dirty. If that fails, the flag stays.
    pub fn settle(&self, wait: Wait) -> io::Result<()> {
        let _all = self.busy.lock(Ranges::ALL, wait)?;
        let mut refcounts = lock(&self.refcounts);
        let Some(refcounts) = refcounts.as_mut().filter(|_| self.unsettled.load(SeqCst)) else {
            return Ok(());
        };
        let result = self.give_up_all(refcounts);
        if result.is_ok() && self.has_retired() {
            // A request that is still under way has them pinned.
            wait.allow()?;
        }
        refcounts.leaky |= result.is_err() || self.has_retired();
        self.forget();
        match refcounts.leaky {
            true => result,
            false => refcounts.flag(false),
        }
    }

    fn give_up_all(&self, refcounts: &mut Refcounts) -> io::Result<()> {
        refcounts.image.file.check_uncut()?;
        if self.has_retired() {
            self.barrier.flush()?;
            self.free(refcounts)?;
        }
        let unused = lock(&self.reserve).drain();
        if !unused.is_empty() {
            (unused.into_iter()).try_for_each(|run| refcounts.release(run))?;
            refcounts.shorten()?;
        }
        self.barrier.flush()
    }
}

/// A write that needs any of this does it itself, and then reports what fails.
impl Chores for Allocator {
    fn when_called(&self) {
        if let Some(refcounts) = &mut *lock(&self.refcounts) {
            while lock(&self.reserve).is_low() && self.refill(refcounts, 0).is_ok() {}
        }
    }

    fn now_and_then(&self) {
        let is_idle = !self.used.swap(false, Relaxed);
        // The longest flush is made while writes can still allocate.
        if is_idle || self.has_retired() {
            let _ = self.flush();
        }
        if is_idle && !self.used.load(Relaxed) || self.barrier.check().is_err() {
            let _ = self.settle(Wait::No);
        }
    }

    fn are_left(&self) -> bool {
        self.unsettled.load(SeqCst)
    }
}
