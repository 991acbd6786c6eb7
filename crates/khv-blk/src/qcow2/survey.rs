//! Walking a file's tables: to find out whether it lacks its end, as it does when a download or a
//! copy stopped, and to count the references to each cluster.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::ops::Range;

use super::bitmaps;
use super::entry::Entry;
use super::layout::{COPIED, Layout, OFFSET_MASK, each_part, invalid, number};
use super::tally::Tally;
use crate::SECTOR_SIZE;
use crate::image::ImageFile;

/// The part of a snapshot's entry that has a fixed size.
const SNAPSHOT_LEN: usize = 40;

/// Fails with `UnexpectedEof` if the tables of `file` point past its end, or that of `data`. With
/// `count`, it also returns how often each cluster is used.
pub(super) fn check(
    file: &ImageFile,
    data: &ImageFile,
    layout: &Layout,
    count: bool,
) -> io::Result<Option<Tally>> {
    let len = file.len()?;
    let mut survey = Survey {
        file,
        layout,
        len,
        data_len: data.len()?,
        allowance: len.saturating_mul(2),
        l2_tables: BTreeMap::new(),
        tally: count.then(Tally::default),
    };
    survey.require(layout.l1_offset, layout.l1_entries * 8)?;
    // The refcounts are a small fraction of the tables, and clear most images by themselves.
    // They cannot condemn one: a crash can leave clusters counted that were never written.
    let is_short = layout.geometry.external && survey.data_len < layout.size;
    if survey.counts_clusters_past_the_end()? || layout.is_dirty() || is_short || count {
        survey.all_tables()?;
    }
    Ok(survey.tally)
}

struct Survey<'a> {
    file: &'a ImageFile,
    layout: &'a Layout,
    len: u64,
    data_len: u64,
    /// How many more bytes of tables may be read. Only tables that overlap can use it up.
    allowance: u64,
    /// How many L1 tables point to each, and whether the active one does.
    l2_tables: BTreeMap<u64, (u64, bool)>,
    tally: Option<Tally>,
}

fn require(whose: &str, len: u64, end: u64) -> io::Result<()> {
    if end <= len {
        return Ok(());
    }
    let reason = format!("its tables point past {whose} end, at byte {len}");
    Err(io::Error::new(ErrorKind::UnexpectedEof, reason))
}

impl Survey<'_> {
    fn require(&self, start: u64, len: u64) -> io::Result<()> {
        match len {
            0 => Ok(()),
            _ => require("its", self.len, start.saturating_add(len)),
        }
    }

    /// `sole` is what an active table says of the clusters: that nothing shares them, or that
    /// something does.
    fn count(&mut self, bytes: Range<u64>, times: u64, sole: Option<bool>) {
        if let Some(tally) = self.tally.as_mut().filter(|_| !bytes.is_empty()) {
            let clusters = self.layout.geometry.clusters(&bytes);
            clusters.for_each(|cluster| tally.add(cluster, times, sole));
        }
    }

    /// Requires a table, which is about to be read, and counts it `times`.
    fn admit(&mut self, table: u64, words: u64, times: u64) -> io::Result<()> {
        if words == 0 {
            return Ok(());
        } else if table == 0 || !self.layout.geometry.is_aligned(table) {
            return Err(invalid(format!("no table can be at byte {table}")));
        }
        self.require(table, words * 8)?;
        let rest = self.allowance.checked_sub(words * 8);
        self.allowance = rest.ok_or_else(|| invalid("its tables overlap"))?;
        self.count(table..table + words * 8, times, None);
        Ok(())
    }

    /// Admits a table, and visits its entries that point somewhere.
    fn each_pointer(
        &mut self,
        table: u64,
        entries: u64,
        mut visit: impl FnMut(&mut Self, u64, u64) -> io::Result<()>,
    ) -> io::Result<()> {
        self.admit(table, entries, 1)?;
        let mut indices = 0..;
        each_part(self.file, table, entries, |words| {
            let entries = words.iter().zip(&mut indices);
            let mut pointers = entries.filter(|&(word, _)| word & OFFSET_MASK != 0);
            pointers.try_for_each(|(&word, index)| visit(self, index, word))
        })
    }

    fn counts_clusters_past_the_end(&mut self) -> io::Result<bool> {
        let (file, layout, geometry) = (self.file, self.layout, &self.layout.geometry);
        let (whole, per_block) = (
            self.len >> geometry.cluster_bits,
            layout.refcounts_per_block(),
        );
        let (mut counted, mut block) = (false, vec![0; geometry.cluster_size() as usize]);
        let (table, entries) = (layout.refcount_table_offset, layout.refcount_table_entries);
        self.each_pointer(table, entries, |this, nth, entry| {
            this.admit(entry & OFFSET_MASK, geometry.words_per_cluster(), 1)?;
            let first = whole.saturating_sub(nth * per_block);
            if first < per_block && !counted {
                file.read_cached(&mut block, entry & OFFSET_MASK)?;
                counted = (first..per_block).any(|index| layout.refcount_in(&block, index) != 0);
            }
            Ok(())
        })?;
        Ok(counted)
    }

    fn all_tables(&mut self) -> io::Result<()> {
        let (file, layout, geometry) = (self.file, self.layout, &self.layout.geometry);
        self.count(0..1, 1, None);
        self.l1_table(layout.l1_offset, layout.l1_entries, true)?;
        let (mut at, mut end) = (layout.snapshots_offset, 0);
        for _ in 0..layout.snapshots {
            let mut snapshot = [0; SNAPSHOT_LEN];
            self.require(at, SNAPSHOT_LEN as u64)?;
            file.read_cached(&mut snapshot, at)?;
            let field = |offset: usize, len: usize| number(&snapshot[offset..][..len]);
            // Its extra data, its ID and its name follow.
            let len = SNAPSHOT_LEN as u64 + field(36, 4) + field(12, 2) + field(14, 2);
            self.require(at, len)?;
            self.l1_table(field(0, 8), field(8, 4), false)?;
            (end, at) = (at + len, at + len.next_multiple_of(8));
        }
        self.count(layout.snapshots_offset..end, 1, None);
        for (table, (times, active)) in std::mem::take(&mut self.l2_tables) {
            self.l2_table(table, times, active)?;
        }
        let (place, bitmaps) = bitmaps::directory(file, layout)?;
        self.count(place, 1, None);
        for bitmap in bitmaps {
            self.each_pointer(bitmap.table, bitmap.entries, |this, _, entry| {
                let cluster = entry & OFFSET_MASK;
                this.count(cluster..cluster + geometry.cluster_size(), 1, None);
                this.require(cluster, geometry.cluster_size())
            })?;
        }
        Ok(())
    }

    fn l1_table(&mut self, table: u64, entries: u64, active: bool) -> io::Result<()> {
        self.each_pointer(table, entries, |this, _, entry| {
            let l2_table = entry & OFFSET_MASK;
            this.require(l2_table, 1)?;
            this.count(
                l2_table..l2_table + 1,
                1,
                active.then_some(entry & COPIED != 0),
            );
            let uses = this.l2_tables.entry(l2_table).or_default();
            *uses = (uses.0 + 1, uses.1 || active);
            Ok(())
        })
    }

    fn l2_table(&mut self, table: u64, times: u64, active: bool) -> io::Result<()> {
        let geometry = &self.layout.geometry;
        self.admit(table, geometry.words_per_cluster(), 0)?;
        each_part(self.file, table, geometry.words_per_cluster(), |words| {
            for words in words.chunks(1 + usize::from(geometry.extended)) {
                let entry = Entry([words[0], words.get(1).copied().unwrap_or(0)]);
                let Some(extent) = entry.extent(geometry) else {
                    continue;
                };
                self.data(entry, &extent)?;
                if !geometry.external {
                    let is_plain = active && !entry.is_compressed();
                    self.count(extent, times, is_plain.then_some(entry.is_sole()));
                }
            }
            Ok(())
        })
    }

    fn data(&self, entry: Entry, extent: &Range<u64>) -> io::Result<()> {
        let geometry = &self.layout.geometry;
        let end = match entry.data_len(geometry) {
            _ if entry.is_compressed() => extent.start.max(extent.end - SECTOR_SIZE) + 1,
            0 => 0,
            // `qemu-img check` lets a file end inside its last cluster, and some writers do stop
            // with the last sector that the guest wrote. None stops inside a sector.
            _ if self.data_len.is_multiple_of(SECTOR_SIZE) => extent.start + 1,
            len => extent.start + len,
        };
        let whose = match geometry.external {
            true => "its data file's",
            false => "its",
        };
        require(whose, self.data_len, end)
    }
}
