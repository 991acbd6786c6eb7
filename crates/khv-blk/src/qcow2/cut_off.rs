//! Finding out whether a qcow2 file lacks its end, as it does when a download or a copy stopped.

use std::collections::HashSet;
use std::io::{self, ErrorKind};

use super::bitmaps;
use super::layout::{self, COMPRESSED, Layout, OFFSET_MASK, ZERO, each_entry, number};
use crate::image::ImageFile;
use crate::{Error, SECTOR_SIZE, error};

/// The part of a snapshot's entry that has a fixed size, and the most snapshots that QEMU allows.
const SNAPSHOT_LEN: usize = 40;
const MAX_SNAPSHOTS: u64 = 65536;

/// Refuses a file whose tables point past its end. imago must have accepted its header.
pub(super) fn check(file: &ImageFile, layout: &Layout) -> Result<(), Error> {
    let examine = || {
        let len = file.len()?;
        let mut survey = Survey {
            file,
            layout,
            len,
            allowance: len.saturating_mul(2),
            seen: HashSet::new(),
        };
        // The refcounts are a small fraction of the tables, and clear most images by themselves.
        // They cannot condemn one: a crash can leave clusters counted that were never written.
        if survey.counts_clusters_past_the_end()? || layout.is_dirty() {
            survey.all_tables()?;
        }
        io::Result::Ok(())
    };
    examine().map_err(|error| match error.kind() {
        ErrorKind::UnexpectedEof => refusal(file),
        ErrorKind::InvalidData => {
            let reason = format!("bad qcow2 image: {error}");
            error::image(file.path(), reason, "examine it with `qemu-img check`")
        }
        _ => error::io("read", file.path())(error),
    })
}

pub(super) fn refusal(file: &ImageFile) -> Error {
    let len = file.len().unwrap_or_default();
    error::image(
        file.path(),
        format!("it has been truncated: its tables point past its end, at byte {len}"),
        "download or copy it again; `qemu-img check` lists what is missing",
    )
}

/// Each method fails with `UnexpectedEof` if something is missing.
struct Survey<'a> {
    file: &'a ImageFile,
    layout: &'a Layout,
    len: u64,
    /// How many more bytes of tables may be read. Only tables that overlap can use it up.
    allowance: u64,
    /// The L2 tables that have been read, which snapshots share.
    seen: HashSet<u64>,
}

impl Survey<'_> {
    fn require(&self, start: u64, len: u64) -> io::Result<()> {
        match len == 0 || start.saturating_add(len) <= self.len {
            true => Ok(()),
            false => Err(ErrorKind::UnexpectedEof.into()),
        }
    }

    /// Requires a table, which is about to be read.
    fn admit(&mut self, table: u64, entries: u64) -> io::Result<()> {
        self.require(table, entries * 8)?;
        let rest = self.allowance.checked_sub(entries * 8);
        self.allowance =
            rest.ok_or_else(|| io::Error::new(ErrorKind::InvalidData, "its tables overlap"))?;
        Ok(())
    }

    fn counts_clusters_past_the_end(&mut self) -> io::Result<bool> {
        let (file, layout) = (self.file, self.layout);
        let (table, entries) = (
            layout.refcount_table_offset,
            layout.refcount_table_entries(),
        );
        let (whole, per_block) = (
            self.len >> layout.cluster_bits,
            layout.refcounts_per_block(),
        );
        let (mut counted, mut block) = (false, vec![0; layout.cluster_size() as usize]);
        self.admit(table, entries)?;
        each_entry(file, table, entries, |nth, entry| {
            self.admit(entry & OFFSET_MASK, layout.entries_per_cluster())?;
            let first = whole.saturating_sub(nth.saturating_mul(per_block));
            if first < per_block && !counted {
                layout::read(file, &mut block, entry & OFFSET_MASK)?;
                counted = (first..per_block).any(|index| layout.refcount_in(&block, index) != 0);
            }
            Ok(())
        })?;
        Ok(counted)
    }

    fn all_tables(&mut self) -> io::Result<()> {
        let (file, layout) = (self.file, self.layout);
        self.l1_table(layout.l1_offset, layout.l1_entries)?;
        let mut at = layout.snapshots_offset;
        for _ in 0..layout.snapshots.min(MAX_SNAPSHOTS) {
            let mut snapshot = [0; SNAPSHOT_LEN];
            self.require(at, SNAPSHOT_LEN as u64)?;
            layout::read(file, &mut snapshot, at)?;
            let field = |offset: usize, len: usize| number(&snapshot[offset..][..len]);
            // Its extra data, its ID and its name follow.
            let len = SNAPSHOT_LEN as u64 + field(36, 4) + field(12, 2) + field(14, 2);
            self.require(at, len)?;
            self.l1_table(field(0, 8), field(8, 4))?;
            at += len.next_multiple_of(8);
        }
        for bitmap in bitmaps::directory(file, layout)? {
            self.admit(bitmap.table, bitmap.entries)?;
            each_entry(file, bitmap.table, bitmap.entries, |_, entry| {
                match entry & OFFSET_MASK {
                    0 => Ok(()),
                    cluster => self.require(cluster, layout.cluster_size()),
                }
            })?;
        }
        Ok(())
    }

    fn l1_table(&mut self, table: u64, entries: u64) -> io::Result<()> {
        let (file, per_table) = (self.file, self.layout.entries_per_cluster());
        self.admit(table, entries)?;
        each_entry(file, table, entries, |_, entry| {
            let l2_table = entry & OFFSET_MASK;
            if l2_table == 0 || !self.seen.insert(l2_table) {
                return Ok(());
            }
            self.admit(l2_table, per_table)?;
            each_entry(file, l2_table, per_table, |_, entry| self.data(entry))
        })
    }

    fn data(&self, entry: u64) -> io::Result<()> {
        match self.layout.extent(entry) {
            None => Ok(()),
            Some(data) if entry & COMPRESSED != 0 => {
                self.require(data.start.max(data.end - SECTOR_SIZE), 1)
            }
            Some(_) if entry & ZERO != 0 => Ok(()),
            // `qemu-img check` lets a file end inside its last cluster, and some writers do stop
            // with the last sector that the guest wrote. None stops inside a sector.
            Some(data) if self.len.is_multiple_of(SECTOR_SIZE) => self.require(data.start, 1),
            Some(data) => self.require(data.start, data.end - data.start),
        }
    }
}
