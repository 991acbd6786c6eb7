//! Setting the bitmaps' bits before a write, and making the bitmaps grow with the disk.

use std::io::{self};
use std::ops::Range;

use super::Qcow2;
use super::bitmaps::{AUTO, TABLE_SIZE_AT};
use super::layout::{AUTOCLEAR, OFFSET_MASK, number};

/// A table entry with no cluster, which stands for bits that are all set.
const ALL_ONES: u64 = 1;

impl Qcow2 {
    /// Records in the file that a range of the disk is about to change.
    pub(super) fn record(&mut self, range: Range<u64>) -> io::Result<()> {
        // The specification has a writer clear the features that it does not know, which tells
        // their owner that they are out of date. Their data stays.
        if let Some(known) = self.bitmaps.autoclear {
            self.stage(&mut known.to_be_bytes(), AUTOCLEAR.start)?;
            self.flush()?;
            self.bitmaps.autoclear = None;
        }
        let per_cluster = self.cluster_size() * 8;
        for index in 0..self.bitmaps.valid.len() {
            let bitmap = self.bitmaps.valid[index];
            if bitmap.flags & AUTO == 0 || range.is_empty() {
                continue;
            }
            let mut bit = range.start >> bitmap.granularity_bits;
            let end = range.end.div_ceil(1 << bitmap.granularity_bits);
            while bit < end {
                let first = bit % per_cluster;
                let count = (per_cluster - first).min(end - bit);
                if let Some(cluster) = self.cluster_of(bitmap.table + bit / per_cluster * 8)? {
                    self.set_bits(cluster, first..first + count)?;
                }
                bit += count;
            }
        }
        Ok(())
    }

    fn stage(&mut self, bytes: &mut [u8], offset: u64) -> io::Result<()> {
        self.changed = true;
        self.loaded.staging.write_or_stage(bytes, offset)
    }

    /// The cluster of the table entry at `entry`, or `None` if all of its bits count as set.
    fn cluster_of(&mut self, entry: u64) -> io::Result<Option<u64>> {
        let mut bytes = [0; 8];
        self.loaded.staging.read_staged(&mut bytes, entry)?;
        match number(&bytes) {
            value if value & OFFSET_MASK != 0 => return Ok(Some(value & OFFSET_MASK)),
            value if value & ALL_ONES != 0 => return Ok(None),
            _ => {}
        }
        // imago allocates only for the disk's own data, so we take a cluster behind its back.
        self.flush()?;
        // SAFETY: all that imago has changed is in the file, and it reads the refcounts again.
        unsafe { self.loaded.access.invalidate_cache()? };
        let layout = self.loaded.staging.layout();
        let free = layout.first_free(self.chain.top())?;
        if let Some(free) = &free {
            let zeros = &mut vec![0; layout.cluster_size() as usize][..];
            self.loaded.staging.write_data(zeros.into(), free.offset)?;
            self.stage(&mut [free.claim.1], free.claim.0)?;
        }
        // Every refcount block may be exactly full. Marking too much only makes one backup larger.
        let cluster = free.map(|free| free.offset);
        self.stage(&mut cluster.unwrap_or(ALL_ONES).to_be_bytes(), entry)?;
        self.flush().map(|()| cluster)
    }

    fn set_bits(&mut self, cluster: u64, bits: Range<u64>) -> io::Result<()> {
        let (staging, start) = (&self.loaded.staging, bits.start / 8);
        let mut bytes = vec![0; (bits.end.div_ceil(8) - start) as usize];
        staging.read_data((&mut bytes[..]).into(), cluster + start)?;
        let mut news = false;
        for bit in bits {
            let (byte, mask) = (&mut bytes[(bit / 8 - start) as usize], 1 << (bit % 8));
            news |= *byte & mask == 0;
            *byte |= mask;
        }
        if news {
            self.bitmaps.unflushed = true;
            staging.write_data((&mut bytes[..]).into(), cluster + start)?;
        }
        Ok(())
    }

    /// Clears the table entries that a disk of `size` bytes will add, which nothing uses yet.
    pub(super) fn make_room_in_bitmaps(&self, size: u64) -> io::Result<()> {
        let layout = &self.loaded.layout;
        for bitmap in &self.bitmaps.valid {
            let needed = bitmap.entries_for(size, layout).max(bitmap.entries);
            if needed
                > bitmap
                    .entries
                    .next_multiple_of(layout.entries_per_cluster())
            {
                return Err(io::Error::other(
                    "its bitmaps cannot grow that far while it is served; \
                     stop the guest, and use `qemu-img resize`",
                ));
            }
            let zeros = &mut vec![0; (needed - bitmap.entries) as usize * 8][..];
            (self.loaded.staging).write_data(zeros.into(), bitmap.table + bitmap.entries * 8)?;
        }
        Ok(())
    }

    /// Stages the tables' new sizes beside the disk's. QEMU cannot open an image where they differ.
    pub(super) fn grow_bitmaps(&mut self) -> io::Result<()> {
        for index in 0..self.bitmaps.valid.len() {
            let bitmap = self.bitmaps.valid[index];
            let entries = (bitmap.entries_for(self.len(), &self.loaded.layout)).max(bitmap.entries);
            let size = u32::try_from(entries).map_err(io::Error::other)?;
            self.stage(&mut size.to_be_bytes(), bitmap.at + TABLE_SIZE_AT)?;
            self.bitmaps.valid[index].entries = entries;
        }
        Ok(())
    }
}
