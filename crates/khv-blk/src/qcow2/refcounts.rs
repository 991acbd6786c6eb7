//! The refcounts of the image that is written: finding free clusters, counting them, freeing them.
//!
//! Clusters go by their numbers here. Changes go straight to the file.

use std::collections::BTreeSet;
use std::io;
use std::ops::Range;
use std::sync::Arc;

use super::layout::{DIRTY, FEATURES_AT, Layout, OFFSET_MASK, corrupt, each_part};
use super::tally::Tally;
use crate::image::Medium;

/// How many bytes of refcounts are read at a time.
const PART: u64 = 4096;

pub(super) struct Refcounts {
    pub image: Arc<Medium>,
    /// Only what concerns refcounts is kept up to date in it.
    pub layout: Layout,
    /// Where each refcount block is, or 0.
    pub table: Vec<u64>,
    /// No cluster from this one on is counted.
    pub end: u64,
    /// Of the parts before this one, only those in `roomy` have free clusters. So the search for a
    /// free cluster passes each part once, however many are freed.
    searched: u64,
    roomy: BTreeSet<u64>,
    /// Whether clusters have been lost track of, which the next opener is to find.
    pub leaky: bool,
}

/// Adds a range to a list, as part of the last if it follows on from that.
pub(crate) fn push_run(runs: &mut Vec<Range<u64>>, run: Range<u64>) {
    match runs.last_mut() {
        Some(last) if last.end == run.start => last.end = run.end,
        _ => runs.push(run),
    }
}

impl Refcounts {
    /// The survey must have passed the file.
    pub fn load(image: Arc<Medium>, layout: Layout) -> io::Result<Self> {
        let (at, mut table) = (layout.refcount_table_offset, Vec::new());
        each_part(&image.file, at, layout.refcount_table_entries, |words| {
            table.extend(words.iter().map(|word| word & OFFSET_MASK));
            Ok(())
        })?;
        let mut this = Self {
            image,
            layout,
            table,
            end: 0,
            searched: 0,
            roomy: BTreeSet::new(),
            leaky: false,
        };
        this.end = this.find_end()?;
        Ok(this)
    }

    fn per_part(&self) -> u64 {
        (self.layout.refcounts_per_block()).min((PART * 8) >> self.layout.refcount_order)
    }

    /// The clusters that each refcount block covers.
    fn covered(&self) -> Vec<Range<u64>> {
        let per_block = self.layout.refcounts_per_block();
        let blocks = (0..).zip(&self.table).filter(|&(_, &block)| block != 0);
        (blocks.map(|(nth, _)| nth * per_block..(nth + 1) * per_block)).collect()
    }

    fn find_end(&self) -> io::Result<u64> {
        let mut end = 0;
        for clusters in self.covered().into_iter().rev() {
            self.visit(clusters, |cluster, count| {
                end = if count > 0 { cluster + 1 } else { end };
            })?;
            if end > 0 {
                break;
            }
        }
        Ok(end)
    }

    fn visit(&self, clusters: Range<u64>, mut visit: impl FnMut(u64, u64)) -> io::Result<()> {
        self.edit(clusters, |cluster, count| {
            visit(cluster, count);
            count
        })
    }

    /// Gives each cluster the refcount that `edit` makes of its present one. A cluster that no
    /// block covers has 0, and keeps it.
    pub fn edit(
        &self,
        clusters: Range<u64>,
        mut edit: impl FnMut(u64, u64) -> u64,
    ) -> io::Result<()> {
        let (layout, per_block) = (&self.layout, self.layout.refcounts_per_block());
        let mut next = clusters.start;
        while next < clusters.end {
            // Eight refcounts always fill whole bytes.
            let first = next & !7;
            let end = (clusters.end).min((next + 1).next_multiple_of(self.per_part()));
            let bytes = &mut [0; PART as usize];
            let bytes = &mut bytes[..((end - first) << layout.refcount_order).div_ceil(8) as usize];
            let block = self.table.get((next / per_block) as usize);
            let at = (block.filter(|&&block| block != 0))
                .map(|block| block + ((first % per_block) << layout.refcount_order) / 8);
            at.map_or(Ok(()), |at| self.image.file.read_cached(bytes, at))?;
            let mut changed = false;
            for cluster in next..end {
                let old = layout.refcount_in(bytes, cluster - first);
                let new = edit(cluster, old);
                if new != old {
                    layout.set_refcount_in(bytes, cluster - first, new);
                    changed = true;
                }
            }
            if let Some(at) = at.filter(|_| changed) {
                self.image.file.write_cached(bytes, at)?;
            }
            next = end;
        }
        Ok(())
    }

    /// Counts up to `wanted` free clusters before the end, which then read as zeros. Each run is
    /// added to `runs` as soon as it is counted. Returns how many more are needed.
    pub fn reuse(&mut self, mut wanted: u64, runs: &mut Vec<Range<u64>>) -> io::Result<u64> {
        let (per_part, per_block) = (self.per_part(), self.layout.refcounts_per_block());
        while wanted > 0 {
            let part = match self.roomy.first() {
                Some(&part) => part,
                None if self.searched * per_part < self.end => self.searched,
                None => break,
            };
            let (start, mut free) = (part * per_part, Vec::new());
            let block = self.table.get((start / per_block) as usize);
            if block.is_some_and(|&block| block != 0) {
                self.visit(start..self.end.min(start + per_part), |cluster, count| {
                    if count == 0 && wanted > 0 {
                        push_run(&mut free, cluster..cluster + 1);
                        wanted -= 1;
                    }
                })?;
            }
            for run in free {
                self.clear(&run)?;
                self.edit(run.clone(), |_, _| 1)?;
                push_run(runs, run);
            }
            if wanted > 0 && !self.roomy.remove(&part) {
                self.searched += 1;
            }
        }
        Ok(wanted)
    }

    /// Makes free clusters part of the file, and zeros.
    pub fn clear(&self, clusters: &Range<u64>) -> io::Result<()> {
        if clusters.start == 0 {
            return Err(corrupt("its header counts as free"));
        }
        self.image.clear(self.layout.geometry.bytes(clusters))
    }

    /// Lowers refcounts to what `lower` makes of them, and gives the storage back the clusters that
    /// become free. Returns whether any did.
    pub fn lower(
        &mut self,
        clusters: Range<u64>,
        mut lower: impl FnMut(u64, u64) -> u64,
    ) -> io::Result<bool> {
        let mut freed = Vec::new();
        self.edit(clusters, |cluster, old| {
            let new = lower(cluster, old);
            if old > 0 && new == 0 {
                push_run(&mut freed, cluster..cluster + 1);
            }
            new
        })?;
        let (per_part, len) = (self.per_part(), self.image.file.known_len());
        for run in &freed {
            (self.roomy).extend(run.start / per_part..run.end.div_ceil(per_part));
            // A corrupt entry can point to the header.
            let bytes = self.layout.geometry.bytes(&(run.start.max(1)..run.end));
            if bytes.start < bytes.end.min(len) {
                (self.image).discard(bytes.start, bytes.end.min(len) - bytes.start)?;
            }
        }
        Ok(!freed.is_empty())
    }

    /// Takes one reference away from each cluster.
    pub fn release(&mut self, clusters: Range<u64>) -> io::Result<()> {
        let result = self.lower(clusters, |_, count| count.saturating_sub(1));
        self.leaky |= result.is_err();
        result.map(drop)
    }

    /// Makes the file end with its last cluster that is counted.
    pub fn shorten(&mut self) -> io::Result<()> {
        self.end = self.find_end()?;
        let len = self.end.max(1) << self.layout.geometry.cluster_bits;
        self.image.shorten(len)
    }

    /// Sets or clears the header's flag that has the next opener check the refcounts.
    pub fn flag(&self, dirty: bool) -> io::Result<()> {
        if self.layout.geometry.is_version_2 {
            return Ok(());
        }
        let features = self.layout.features & !DIRTY | (DIRTY * u8::from(dirty));
        self.image.file.write_cached(&mut [features], FEATURES_AT)
    }

    /// Whether the header and the tables that it points to count as in use. If not, an allocation
    /// would overwrite them.
    pub fn cover_the_top_tables(&self) -> io::Result<bool> {
        let (layout, mut covered) = (&self.layout, true);
        for (start, words) in [
            (0, 1),
            (layout.l1_offset, layout.l1_entries),
            (layout.refcount_table_offset, layout.refcount_table_entries),
        ] {
            if words > 0 {
                let clusters = layout.geometry.clusters(&(start..start + words * 8));
                self.visit(clusters, |_, count| covered &= count > 0)?;
            }
        }
        Ok(covered)
    }

    /// Whether nothing is wrong with the refcounts but leaks.
    pub fn cover(&self, tally: &mut Tally) -> io::Result<bool> {
        let mut covered = true;
        for clusters in tally.ranges() {
            self.visit(clusters, |at, count| covered &= tally.allows(at, count))?;
        }
        Ok(covered)
    }

    /// Frees what has leaked.
    pub fn reclaim(&mut self, tally: &mut Tally) -> io::Result<()> {
        let mut freed = false;
        for clusters in self.covered() {
            freed |= self.lower(clusters, |cluster, count| tally.correct(cluster, count))?;
        }
        if freed { self.shorten() } else { Ok(()) }
    }
}
