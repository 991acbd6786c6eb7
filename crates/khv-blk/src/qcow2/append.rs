//! Adding clusters at the end of the file, with the refcount blocks and the table that they need.

use std::io;
use std::mem;
use std::ops::Range;

use super::barrier::Barrier;
use super::layout::{MAX_REFCOUNT_TABLE, OFFSET_MASK, REFCOUNT_TABLE_AT, to_bytes};
use super::refcounts::Refcounts;

/// From the old end on come new refcount blocks, then any new refcount table, then the clusters
/// that were asked for. So each block is counted in itself, or in an earlier one.
struct Plan {
    /// The indices of the blocks in the table.
    blocks: Vec<usize>,
    table: Range<u64>,
    end: u64,
}

impl Refcounts {
    /// Counts `wanted` clusters in a row, which read as zeros. The caller flushes before using them.
    pub fn append(&mut self, wanted: u64, barrier: &Barrier) -> io::Result<Range<u64>> {
        let (plan, geometry) = (self.plan(wanted)?, self.layout.geometry);
        let all = self.end..plan.end;
        self.clear(&all)?;
        if plan.blocks.is_empty() {
            self.count(&all)?;
            self.end = all.end;
            return Ok(all);
        }

        let mut table = self.table.clone();
        let words = (plan.table.end - plan.table.start) * geometry.words_per_cluster();
        table.resize(table.len().max(words as usize), 0);
        for (cluster, &index) in (all.start..).zip(&plan.blocks) {
            table[index] = cluster << geometry.cluster_bits;
        }
        let old = mem::replace(&mut self.table, table);
        // All that needs room comes first, while a failure can still be undone.
        let counted = self
            .make_room_for_links(&plan)
            .and_then(|()| self.count(&all));
        let table = mem::replace(&mut self.table, old);
        counted?;
        self.end = all.end;
        let linked = self.link(&plan, table, barrier);
        self.leaky |= linked.is_err();
        linked.map(|()| plan.table.end..plan.end)
    }

    fn plan(&self, wanted: u64) -> io::Result<Plan> {
        let (geometry, per_block) = (&self.layout.geometry, self.layout.refcounts_per_block());
        let mut end = self.end + wanted;
        // The blocks and the table need refcounts too, which may take more of both.
        loop {
            let needed = end.div_ceil(per_block);
            if needed > MAX_REFCOUNT_TABLE || end > OFFSET_MASK >> geometry.cluster_bits {
                return Err(io::Error::other(
                    "the qcow2 file is as large as its clusters allow; \
                     make a copy with larger ones, with `qemu-img convert -o cluster_size`",
                ));
            }
            let is_missing = |&index: &usize| self.table.get(index).is_none_or(|&at| at == 0);
            let indices = (self.end / per_block) as usize..needed as usize;
            let blocks: Vec<_> = indices.filter(is_missing).collect();
            let words = match needed > self.table.len() as u64 {
                true => MAX_REFCOUNT_TABLE.min(needed * 2),
                false => 0,
            };
            let start = self.end + blocks.len() as u64;
            let table = start..start + words.div_ceil(geometry.words_per_cluster());
            if mem::replace(&mut end, table.end + wanted) == end {
                return Ok(Plan { blocks, table, end });
            }
        }
    }

    fn count(&mut self, clusters: &Range<u64>) -> io::Result<()> {
        let counted = self.edit(clusters.clone(), |_, _| 1);
        if counted.is_err() {
            self.leaky |= self.edit(clusters.clone(), |_, _| 0).is_err();
        }
        counted
    }

    fn link_at(&self, index: usize) -> u64 {
        self.layout.refcount_table_offset + index as u64 * 8
    }

    fn make_room_for_links(&self, plan: &Plan) -> io::Result<()> {
        let file = &self.image.file;
        if plan.table.is_empty() {
            let touch = |&index| file.write_cached(&mut [0; 8], self.link_at(index));
            return plan.blocks.iter().try_for_each(touch);
        }
        let at = self.layout.geometry.bytes(&plan.table).start;
        file.write_cached(&mut to_bytes(&self.table), at)
    }

    /// Puts the new blocks to use. What counts each of them reaches the storage before its link.
    fn link(&mut self, plan: &Plan, table: Vec<u64>, barrier: &Barrier) -> io::Result<()> {
        let (file, geometry) = (self.image.file.clone(), self.layout.geometry);
        if plan.table.is_empty() {
            for &index in &plan.blocks {
                barrier.flush()?;
                file.write_cached(&mut table[index].to_be_bytes(), self.link_at(index))?;
                self.table[index] = table[index];
            }
            return Ok(());
        }
        let old = self.link_at(0)..self.link_at(self.table.len());
        let (at, clusters) = (
            geometry.bytes(&plan.table).start,
            plan.table.clone().count() as u32,
        );
        barrier.flush()?;
        let mut fields = [&at.to_be_bytes()[..], &clusters.to_be_bytes()].concat();
        file.write_cached(&mut fields, REFCOUNT_TABLE_AT)?;
        self.layout.refcount_table_offset = at;
        self.layout.refcount_table_entries = table.len() as u64;
        self.table = table;
        barrier.flush()?;
        self.release(geometry.clusters(&old))
    }
}
