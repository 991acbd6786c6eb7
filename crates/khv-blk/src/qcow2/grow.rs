//! Making the disk larger while it is served. The header's size changes last.

use std::io;
use std::sync::atomic::Ordering::Release;

use super::Qcow2;
use super::bitmaps::{self, Bitmap, IN_USE, TABLE_SIZE_AT};
use super::layout::{L1_AT, Layout, MAX_L1, SIZE_AT};
use super::wait::{Ranges, Wait};

fn refusal(reason: &str) -> io::Error {
    io::Error::other(format!("{reason}; stop the guest, and use `qemu-img`"))
}

impl Qcow2 {
    pub fn grow(&self, len: u64) -> io::Result<()> {
        self.check_uncut()?;
        self.record(&(0..0), Wait::Yes)?;
        let _all = self.allocator.busy.lock(Ranges::ALL, Wait::Yes)?;
        let (top, layout) = (self.chain.top(), Layout::read(self.file())?);
        if layout.geometry.is_version_2 && layout.snapshots > 0 {
            return Err(refusal("the snapshots of a version 2 image have no size"));
        }
        let bitmaps = self.bitmaps_to_grow(&layout, len)?;
        self.grow_l1(&layout, len)?;
        if layout.geometry.external && top.data.len()? < len {
            top.data.set_len(len)?;
        }
        // No request reaches the new part yet. A longer backing file must not show through there.
        top.set_size(len);
        let result = (self.zero_held(layout.size..len, true))
            .and_then(|()| self.publish_size(&layout, len, &bitmaps));
        top.set_size(self.len());
        result
    }

    /// The bitmaps whose tables need more entries. Those entries, which nothing uses yet, are cleared.
    fn bitmaps_to_grow(&self, layout: &Layout, len: u64) -> io::Result<Vec<Bitmap>> {
        let (_, mut bitmaps) = bitmaps::directory(self.file(), layout)?;
        bitmaps.retain(|it| it.flags & IN_USE == 0 && it.entries < it.entries_for(len, layout));
        for bitmap in &bitmaps {
            if !self.extend_in_place(
                bitmap.table,
                bitmap.entries,
                bitmap.entries_for(len, layout),
            )? {
                return Err(io::Error::other(
                    "its bitmaps cannot grow that far while it is served; \
                     stop the guest, and use `qemu-img resize`",
                ));
            }
        }
        Ok(bitmaps)
    }

    /// Clears the entries that a table needs beyond its own, if its last cluster has room for them.
    fn extend_in_place(&self, table: u64, entries: u64, needed: u64) -> io::Result<bool> {
        let fits = needed <= entries.next_multiple_of(self.geometry().words_per_cluster());
        if fits {
            let added = table + entries * 8..table + needed * 8;
            let zeros = &mut vec![0; (needed - entries) as usize * 8];
            self.file().write_cached(zeros, added.start)?;
            self.chain.top().tables.forget(added);
        }
        Ok(fits)
    }

    fn grow_l1(&self, layout: &Layout, len: u64) -> io::Result<()> {
        let (top, geometry) = (self.chain.top(), self.geometry());
        let needed = len.div_ceil(1 << geometry.table_bits());
        let point_to = |table: u64| {
            let mut fields = [&(needed as u32).to_be_bytes()[..], &table.to_be_bytes()].concat();
            self.file().write_cached(&mut fields, L1_AT)
        };
        if needed <= layout.l1_entries {
            return Ok(());
        } else if needed > MAX_L1 {
            return Err(refusal("a disk of that size needs larger clusters"));
        } else if self.extend_in_place(layout.l1_offset, layout.l1_entries, needed)? {
            self.allocator.barrier.flush()?;
            return point_to(layout.l1_offset);
        }
        let old = layout.l1_offset..layout.l1_offset + layout.l1_entries * 8;
        let taken = (self.allocator).take_run(needed.div_ceil(geometry.words_per_cluster()))?;
        let new = geometry.bytes(&taken);
        (self.copy_table(old.clone(), new.start))
            .and_then(|()| point_to(new.start))
            .inspect_err(|_| self.allocator.retire(vec![taken]))?;
        top.tables.forget(new.clone());
        top.set_l1_offset(new.start);
        if !old.is_empty() {
            self.allocator.retire(vec![geometry.clusters(&old)]);
        }
        // An entry that is added to the new table must not wait for a flush to count.
        self.allocator.flush()
    }

    /// QEMU cannot open an image where a bitmap's size differs from the disk's, unless that bitmap
    /// is flagged as spoilt. The two sizes lie apart, so the flag is set while they change.
    fn publish_size(&self, layout: &Layout, len: u64, bitmaps: &[Bitmap]) -> io::Result<()> {
        let describe = |size: u64, flags: u64| {
            for bitmap in bitmaps {
                let fields = bitmap.entries_for(size, layout) << 32 | bitmap.flags | flags;
                (self.file()).write_cached(&mut fields.to_be_bytes(), bitmap.at + TABLE_SIZE_AT)?;
            }
            self.allocator.barrier.flush()
        };
        self.allocator.barrier.flush()?;
        let written = describe(len, IN_USE)
            .and_then(|()| self.file().write_cached(&mut len.to_be_bytes(), SIZE_AT));
        if written.is_err() {
            return written.and(describe(layout.size, 0));
        }
        self.len.store(len, Release);
        self.allocator.barrier.flush()?;
        describe(len, 0)
    }
}
