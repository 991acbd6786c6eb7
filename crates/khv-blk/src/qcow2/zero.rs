//! Zeroing and discarding, and giving the space back to the storage.

use std::io;
use std::ops::Range;

use imago::ShallowMapping;

use super::layout::{COPIED, OFFSET_MASK, number};
use super::{Qcow2, STEP};

impl Qcow2 {
    /// Makes a range read as zeros.
    pub fn zero(&mut self, offset: u64, len: u64, may_free: bool) -> io::Result<()> {
        let whole = self.whole_clusters(offset, len);
        self.change(offset..offset + len, |this| {
            this.zero_clusters(whole.clone(), may_free)?;
            for (start, end) in [(offset, whole.start), (whole.end, offset + len)] {
                this.write_steps((&mut vec![0; (end - start) as usize][..]).into(), start)?;
            }
            Ok(())
        })
    }

    /// Frees the clusters that a range covers. They then read as zeros, not as the backing file.
    pub fn discard(&mut self, offset: u64, len: u64) -> io::Result<()> {
        let whole = self.whole_clusters(offset, len);
        self.change(whole.clone(), |this| this.zero_clusters(whole, true))
    }

    /// The part of a range that covers whole clusters, which may be empty. The disk's last cluster
    /// is covered by a range that reaches the disk's end.
    fn whole_clusters(&self, offset: u64, len: u64) -> Range<u64> {
        let (size, end) = (self.cluster_size(), offset + len);
        let start = offset.next_multiple_of(size).min(end);
        match end >= self.len() {
            true => start..end,
            false => start..(end / size * size).max(start),
        }
    }

    fn zero_clusters(&mut self, range: Range<u64>, may_free: bool) -> io::Result<()> {
        let (mut offset, end) = (range.start, range.end.min(self.len()));
        let mut frees = false;
        while offset < end {
            let (old, run) = (self.loaded.access).get_shallow_mapping(offset, end - offset)?;
            let (unallocated, zeroed) = match old {
                ShallowMapping::Zero { explicit, .. } => (!explicit, true),
                _ => (false, false),
            };
            if unallocated || zeroed && !may_free {
                offset += run;
                continue;
            }
            let len = run.min(STEP * self.cluster_size());
            let l1_entry = self.l1_entry(offset)?;
            let extents = self.extents(l1_entry, offset, len)?;
            // A cluster that reads as zeros may still have its space.
            if !(zeroed && extents.is_empty()) {
                // This step makes an L2 table, which could take a cluster that has just been freed.
                if l1_entry & COPIED == 0 {
                    if std::mem::take(&mut frees) {
                        self.flush()?;
                    }
                    self.reserve_for_refcount_table()?;
                }
                frees |= !extents.is_empty();
                self.changed = true;
                if may_free {
                    self.loaded.access.discard_to_zero(offset, len)?;
                    self.unmapped.extend(extents);
                } else {
                    self.loaded.access.write_zeroes(offset, len)?;
                }
                self.end_step(false)?;
            }
            offset += len;
        }
        self.end_step(frees)?;
        self.give_back()
    }

    /// The L1 entry for a byte of the disk.
    fn l1_entry(&self, offset: u64) -> io::Result<u64> {
        let layout = self.loaded.staging.layout();
        let index = (offset >> layout.cluster_bits) / layout.entries_per_cluster();
        let mut entry = [0; 8];
        if index < layout.l1_entries {
            (self.loaded.staging).read_staged(&mut entry, layout.l1_offset + index * 8)?;
        }
        Ok(number(&entry))
    }

    /// The clusters of the file that a range of the disk keeps allocated, which imago does not tell
    /// for zeroed or compressed ones. The range lies in the L2 table of `l1_entry`.
    fn extents(&self, l1_entry: u64, offset: u64, len: u64) -> io::Result<Vec<Range<u64>>> {
        let (layout, size) = (&self.loaded.layout, self.cluster_size());
        let mut entries = vec![0; len.div_ceil(size) as usize * 8];
        if l1_entry & OFFSET_MASK != 0 {
            let first = (l1_entry & OFFSET_MASK) + offset / size % layout.entries_per_cluster() * 8;
            self.loaded.staging.read_staged(&mut entries, first)?;
        }
        let extents = entries.chunks(8).filter_map(|it| layout.extent(number(it)));
        let clusters =
            |bytes: Range<u64>| bytes.start / size * size..bytes.end.next_multiple_of(size);
        Ok(extents.map(clusters).collect())
    }

    /// Punches out the unmapped clusters that are free. A snapshot or another compressed cluster may
    /// still use one, or a new table may have taken it. The tables must have been flushed.
    fn give_back(&mut self) -> io::Result<()> {
        let (file, layout) = (self.chain.top(), self.loaded.staging.layout());
        let size = layout.cluster_size();
        if self.unmapped.is_empty() {
            return Ok(());
        } else if self.changed {
            // A failed discard left these, and the file's refcounts lack the writes since then.
            self.flush()?;
            return self.give_back();
        }
        let mut holes: Vec<Range<u64>> = Vec::new();
        let extents = std::mem::take(&mut self.unmapped).into_iter();
        for at in extents.flat_map(|extent| extent.step_by(size as usize)) {
            // A corrupt entry can point to the header.
            if at != 0 && layout.refcount(file, at)? == 0 {
                match holes.last_mut() {
                    Some(hole) if (hole.start..=hole.end).contains(&at) => {
                        hole.end = hole.end.max(at + size);
                    }
                    _ => holes.push(at..at + size),
                }
            }
        }
        (holes.into_iter()).try_for_each(|hole| file.discard(hole.start, hole.end - hole.start))
    }
}
