//! Writing a qcow2 image of version 3 in one pass, from the disk's start to its end.
//!
//! Clusters are appended as they come, and each L2 table follows its clusters. The L1 table and the
//! refcounts come last. The header is written once all else is durable, so a file that was cut short
//! is no image.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use khv_client::backup::{GRAIN, leading_run};
use nix::fcntl::{PosixFadviseAdvice::POSIX_FADV_DONTNEED, posix_fadvise};

pub const CLUSTER: u64 = GRAIN;
const TABLE_ENTRIES: u64 = CLUSTER / 8;
/// Each has 16 bits.
const REFCOUNTS_PER_BLOCK: u64 = CLUSTER / 2;

/// In a table's entry: its cluster's refcount is 1.
const COPIED: u64 = 1 << 63;
/// In an L2 entry: the cluster reads as zeros, and not as the backing file.
const ZEROS: u64 = 1;

/// After this many bytes they are sent to the storage, and earlier ones are dropped from the cache.
const WRITE_BEHIND: u64 = 8 << 20;

/// The qcow2 image that shows through where nothing is written.
pub struct Backing {
    /// Relative to the new image's folder.
    pub name: String,
    pub size: u64,
}

pub struct Writer<'a> {
    file: &'a File,
    size: u64,
    backing: Option<Backing>,
    l1: Vec<u64>,
    /// The table that is being filled, and its place in `l1`.
    l2: Option<(u64, Vec<u64>)>,
    /// Where the next cluster goes.
    end: u64,
}

impl<'a> Writer<'a> {
    /// `file` is empty.
    pub fn new(file: &'a File, size: u64, backing: Option<Backing>) -> Self {
        Self {
            file,
            size,
            backing,
            l1: vec![0; size.div_ceil(CLUSTER * TABLE_ENTRIES) as usize],
            l2: None,
            end: CLUSTER,
        }
    }

    /// Writes whole clusters, of which the disk's last may be short. Offsets must ascend.
    pub fn write(&mut self, mut data: &[u8], mut offset: u64) -> io::Result<()> {
        while !data.is_empty() {
            let (run, zeros) = leading_run(data, CLUSTER as usize);
            data = &data[run.len()..];
            let range = offset..offset + run.len() as u64;
            offset = range.end;
            if zeros {
                self.write_zeros(range)?;
                continue;
            }
            let place = self.append(run)?;
            for at in range.clone().step_by(CLUSTER as usize) {
                self.point(at, (place + at - range.start) | COPIED)?;
            }
        }
        Ok(())
    }

    /// Likewise for zeros, which take no room.
    pub fn write_zeros(&mut self, range: Range<u64>) -> io::Result<()> {
        let covered = self.backing.as_ref().map_or(0, |it| it.size);
        let mut clusters = (range.start..range.end.min(covered)).step_by(CLUSTER as usize);
        clusters.try_for_each(|at| self.point(at, ZEROS))
    }

    fn point(&mut self, offset: u64, entry: u64) -> io::Result<()> {
        let (table, index) = (
            offset / CLUSTER / TABLE_ENTRIES,
            offset / CLUSTER % TABLE_ENTRIES,
        );
        if self.l2.as_ref().is_some_and(|(open, _)| *open != table) {
            self.close_table()?;
        }
        let empty = || (table, vec![0; TABLE_ENTRIES as usize]);
        self.l2.get_or_insert_with(empty).1[index as usize] = entry;
        Ok(())
    }

    fn close_table(&mut self) -> io::Result<()> {
        if let Some((table, entries)) = self.l2.take() {
            self.l1[table as usize] = self.append(&big_endian(entries))? | COPIED;
        }
        Ok(())
    }

    /// Gives `bytes` clusters of their own, and tells where.
    fn append(&mut self, bytes: &[u8]) -> io::Result<u64> {
        let place = self.end;
        self.file.write_all_at(bytes, place)?;
        self.end += (bytes.len() as u64).next_multiple_of(CLUSTER);
        if self.end / WRITE_BEHIND != place / WRITE_BEHIND {
            // Left alone, a backup would push the guest's image out of the host's cache.
            let _ = posix_fadvise(self.file, 0, 0, POSIX_FADV_DONTNEED);
        }
        Ok(place)
    }

    /// Counts every cluster once. It tells where the refcount table is, and how many clusters it has.
    fn append_refcounts(&mut self) -> io::Result<(u64, u64)> {
        let (used, mut blocks) = (self.end / CLUSTER, 1u64);
        // The blocks and the table count themselves too.
        let total = |blocks: u64| used + blocks + blocks.div_ceil(TABLE_ENTRIES);
        while blocks * REFCOUNTS_PER_BLOCK < total(blocks) {
            blocks += 1;
        }
        let mut table = Vec::new();
        for first in (0..blocks).map(|block| block * REFCOUNTS_PER_BLOCK) {
            let count = (total(blocks) - first).min(REFCOUNTS_PER_BLOCK);
            let mut block = 1u16.to_be_bytes().repeat(count as usize);
            block.resize(CLUSTER as usize, 0);
            table.push(self.append(&block)?);
        }
        table.resize(blocks.next_multiple_of(TABLE_ENTRIES) as usize, 0);
        Ok((
            self.append(&big_endian(table))?,
            blocks.div_ceil(TABLE_ENTRIES),
        ))
    }

    /// Makes the file an image, and durable.
    pub fn finish(mut self) -> io::Result<()> {
        const HEADER_LEN: u32 = 104;
        const BACKING_FORMAT: u32 = 0xe279_2aca;
        const NAME_OFFSET: u64 = 256;

        self.close_table()?;
        let l1_len = self.l1.len() as u32;
        let l1 = big_endian(std::mem::take(&mut self.l1));
        let l1_offset = self.append(&l1)?;
        let (refcounts, refcount_clusters) = self.append_refcounts()?;
        let name = self.backing.as_ref().map(|it| it.name.as_bytes());
        let fields: [&[u8]; _] = [
            b"QFI\xfb",
            &3u32.to_be_bytes(),
            &name.map_or(0, |_| NAME_OFFSET).to_be_bytes(),
            &name.map_or(0, |it| it.len() as u32).to_be_bytes(),
            &CLUSTER.ilog2().to_be_bytes(),
            &self.size.to_be_bytes(),
            // No encryption.
            &[0; 4],
            &l1_len.to_be_bytes(),
            &l1_offset.to_be_bytes(),
            &refcounts.to_be_bytes(),
            &(refcount_clusters as u32).to_be_bytes(),
            // No snapshots, and no features of any of the three kinds.
            &[0; 12 + 24],
            &u16::BITS.ilog2().to_be_bytes(),
            &HEADER_LEN.to_be_bytes(),
        ];
        let mut header = fields.concat();
        if let Some(name) = name {
            header.extend([BACKING_FORMAT, 5].map(u32::to_be_bytes).concat());
            header.extend(b"qcow2");
            // The zeros end the list of extensions.
            header.resize(NAME_OFFSET as usize, 0);
            header.extend(name);
        }
        self.file.sync_data()?;
        self.file.write_all_at(&header, 0)?;
        self.file.sync_all()?;
        let _ = posix_fadvise(self.file, 0, 0, POSIX_FADV_DONTNEED);
        Ok(())
    }
}

fn big_endian(table: Vec<u64>) -> Vec<u8> {
    table.into_iter().flat_map(u64::to_be_bytes).collect()
}
