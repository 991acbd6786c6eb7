//! One qcow2 file of a chain: from a byte of the disk, through the L1 and L2 tables, to its place.

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};

use super::cache::{PAGE, Tables};
use super::entry::{Entry, Place};
use super::layout::{COPIED, Geometry, Layout, OFFSET_MASK, corrupt};
use super::wait::Wait;
use crate::image::ImageFile;

/// How many clusters without data one lookup passes. A file further down may cut the run short.
const LOOK_AHEAD: u64 = 64;

pub(super) struct Layer {
    pub geometry: Geometry,
    pub tables: Tables,
    /// The file of the tables, or an external data file.
    pub data: Arc<ImageFile>,
    /// The L1 table at `l1_offset` always covers `size`, so they grow in that order.
    l1_offset: AtomicU64,
    size: AtomicU64,
}

/// An L2 table.
#[derive(Clone, Copy)]
pub(super) struct Table {
    pub offset: u64,
    /// Whether no snapshot shares it.
    pub own: bool,
}

impl Layer {
    pub fn new(layout: &Layout, tables: Tables, data: Arc<ImageFile>) -> Self {
        Self {
            geometry: layout.geometry,
            tables,
            data,
            l1_offset: layout.l1_offset.into(),
            size: layout.size.into(),
        }
    }

    #[inline]
    pub fn size(&self) -> u64 {
        self.size.load(Acquire)
    }

    pub fn set_size(&self, size: u64) {
        self.size.store(size, Release);
    }

    pub fn set_l1_offset(&self, offset: u64) {
        self.l1_offset.store(offset, Release);
    }

    /// Where the L1 entry is for a byte of the disk. Like all that follows, it needs one within
    /// [`Self::size`].
    #[inline]
    pub fn l1_entry_at(&self, offset: u64) -> u64 {
        self.l1_offset.load(Acquire) + (offset >> self.geometry.table_bits()) * 8
    }

    #[inline]
    pub fn table(&self, offset: u64, wait: Wait) -> io::Result<Option<Table>> {
        let [word] = self.tables.get(self.l1_entry_at(offset), wait)?;
        let (offset, own) = (word & OFFSET_MASK, word & COPIED != 0);
        if !self.geometry.is_aligned(offset) || offset >= self.tables.file.known_len() {
            return Err(corrupt("an L2 table lies where none can be"));
        }
        Ok((offset != 0).then_some(Table { offset, own }))
    }

    #[inline]
    fn entry_at(&self, table: Table, offset: u64) -> u64 {
        let geometry = &self.geometry;
        let at = offset >> geometry.cluster_bits << geometry.entry_bits();
        table.offset + (at & (geometry.cluster_size() - 1))
    }

    #[inline]
    pub fn entry(&self, table: Table, offset: u64, wait: Wait) -> io::Result<Entry> {
        let at = self.entry_at(table, offset);
        let entry = Entry(match self.geometry.extended {
            true => self.tables.get(at, wait)?,
            false => [self.tables.get::<1>(at, wait)?[0], 0],
        });
        entry.check(&self.geometry, offset).map(|()| entry)
    }

    /// Where the disk's byte `offset` is, and how many of the next `len` lie likewise.
    #[inline]
    pub fn place(&self, offset: u64, len: u64, wait: Wait) -> io::Result<(Place, u64)> {
        let geometry = &self.geometry;
        let span = 1 << geometry.table_bits();
        let mut len = len.min(span - (offset & (span - 1)));
        let Some(table) = self.table(offset, wait)? else {
            return Ok((Place::Below, len));
        };
        let place = |at| io::Result::Ok(self.entry(table, at, wait)?.place(geometry, at));
        let (mut first, mut run) = place(offset)?;
        if !matches!(first, Place::Data { .. }) {
            len = len.min(LOOK_AHEAD << geometry.cluster_bits);
        }
        while run < len {
            match place(offset + run)? {
                (next, more) if first.leads_to(run, &next) => run += more,
                _ => break,
            }
        }
        if let Place::Data { own, .. } = &mut first {
            *own &= table.own;
        }
        Ok((first, run.min(len)))
    }

    /// The start of a range of the disk, as far as its entries lie in one page of one table.
    pub fn step(&self, range: &Range<u64>) -> Range<u64> {
        let geometry = &self.geometry;
        let entries = geometry.cluster_size().min(PAGE) >> geometry.entry_bits();
        let end = (range.start + 1).next_multiple_of(entries << geometry.cluster_bits);
        range.start..range.end.min(end)
    }

    /// The part of a step that lies in each cluster, with that cluster's entry.
    pub fn pieces(
        &self,
        table: Option<Table>,
        step: &Range<u64>,
        wait: Wait,
    ) -> io::Result<Vec<Piece>> {
        let piece = |cluster: u64| {
            let cluster = self.geometry.bytes(&(cluster..cluster + 1));
            let entry = table.map(|table| self.entry(table, cluster.start, wait));
            Ok(Piece {
                bytes: cluster.start.max(step.start)..cluster.end.min(step.end),
                entry: entry.transpose()?.unwrap_or_default(),
                cluster,
            })
        };
        self.geometry.clusters(step).map(piece).collect()
    }

    /// Writes the entries of a step into a table that nothing shares.
    pub fn put(&self, table: Table, pieces: &[Piece]) -> io::Result<()> {
        let width = 1 + usize::from(self.geometry.extended);
        let words = pieces.iter().flat_map(|piece| &piece.entry.0[..width]);
        let at = self.entry_at(table, pieces[0].cluster.start);
        self.tables.put(at, &words.copied().collect::<Vec<_>>())
    }

    /// The cluster of the file that an entry has to itself, and may write in place.
    pub fn own_host(&self, entry: Entry) -> Option<u64> {
        let exists = |&host: &u64| self.geometry.external || host < self.data.known_len();
        (entry.host(&self.geometry)).filter(|host| entry.is_sole() && exists(host))
    }
}

/// What a change covers of one cluster of the disk.
pub(super) struct Piece {
    pub bytes: Range<u64>,
    pub cluster: Range<u64>,
    pub entry: Entry,
}
