//! The little of the qcow2 layout that we read ourselves, as it stands in the file.

use std::io;
use std::ops::Range;

use khv_backing::Header;

use crate::image::ImageFile;

/// The last byte of `incompatible_features`, and its flag for "refcounts may be wrong".
pub(super) const DIRTY_BYTE: u64 = 79;
pub(super) const DIRTY: u8 = 1;

/// `autoclear_features`: each bit vouches for something that a writer must keep up to date.
pub(super) const AUTOCLEAR: Range<u64> = 88..96;

/// The header's bytes that say what the rest means: magic and version, the cluster size, and the
/// width of a refcount.
pub(super) const FIXED: [Range<u64>; 3] = [0..8, 20..24, 96..100];

pub(super) const OFFSET_MASK: u64 = 0x00ff_ffff_ffff_fe00;
/// In L1 and L2 entries: the cluster's refcount is exactly 1.
pub(super) const COPIED: u64 = 1 << 63;
pub(super) const COMPRESSED: u64 = 1 << 62;
/// In an L2 entry that is not compressed: the cluster reads as zeros, whatever it holds.
pub(super) const ZERO: u64 = 1;

/// Reads bytes, with zeros for those past the end of the file.
pub(super) fn read(file: &ImageFile, bytes: &mut [u8], offset: u64) -> io::Result<()> {
    let len = file.read_some((&mut *bytes).into(), offset)?;
    bytes[len..].fill(0);
    Ok(())
}

/// The header's cluster.
pub(super) fn header(file: &ImageFile) -> io::Result<Option<Header>> {
    Header::read(|bytes| read(file, bytes, 0))
}

/// Calls `visit` with the index and the value of each entry of a table, but for those that are 0.
pub(super) fn each_entry(
    file: &ImageFile,
    table: u64,
    entries: u64,
    mut visit: impl FnMut(u64, u64) -> io::Result<()>,
) -> io::Result<()> {
    const AT_ONCE: u64 = 8192;
    for first in (0..entries).step_by(AT_ONCE as usize) {
        let mut bytes = vec![0; (entries - first).min(AT_ONCE) as usize * 8];
        read(file, &mut bytes, table + first * 8)?;
        let values = bytes.as_chunks().0.iter().copied().map(u64::from_be_bytes);
        for (index, entry) in (first..).zip(values).filter(|&(_, entry)| entry != 0) {
            visit(index, entry)?;
        }
    }
    Ok(())
}

/// Every number in an image is big-endian.
pub(super) fn number(bytes: &[u8]) -> u64 {
    bytes
        .iter()
        .fold(0, |number, &byte| number << 8 | u64::from(byte))
}

/// The header's fields. Those that imago checks are safe to use once it has accepted the image.
#[derive(Clone, Copy, Debug)]
pub(super) struct Layout {
    pub version: u32,
    pub cluster_bits: u32,
    pub incompatible_features: u64,
    pub autoclear_features: u64,
    pub size: u64,
    pub l1_entries: u64,
    pub l1_offset: u64,
    pub snapshots: u64,
    pub snapshots_offset: u64,
    pub refcount_table_offset: u64,
    refcount_table_clusters: u64,
    refcount_order: u32,
}

/// A cluster whose refcount is 0.
pub(super) struct FreeCluster {
    pub offset: u64,
    /// The offset and the new value of the byte that makes its refcount 1.
    pub claim: (u64, u8),
}

impl Layout {
    pub fn read(file: &ImageFile) -> io::Result<Self> {
        let mut header = [0; 104];
        read(file, &mut header, 0)?;
        let field = |offset: usize, len: usize| number(&header[offset..][..len]);
        let version = field(4, 4) as u32;
        Ok(Self {
            version,
            cluster_bits: field(20, 4) as u32,
            size: field(24, 8),
            snapshots: field(60, 4),
            snapshots_offset: field(64, 8),
            autoclear_features: if version > 2 { field(88, 8) } else { 0 },
            l1_entries: field(36, 4),
            l1_offset: field(40, 8),
            refcount_table_offset: field(48, 8),
            refcount_table_clusters: field(56, 4),
            incompatible_features: if version > 2 { field(72, 8) } else { 0 },
            refcount_order: if version > 2 { field(96, 4) as u32 } else { 4 },
        })
    }

    pub fn cluster_size(&self) -> u64 {
        1 << self.cluster_bits
    }

    pub fn is_dirty(&self) -> bool {
        self.incompatible_features & u64::from(DIRTY) != 0
    }

    /// How many entries a table of one cluster has.
    pub fn entries_per_cluster(&self) -> u64 {
        self.cluster_size() / 8
    }

    /// The bytes of the file that an L2 entry keeps allocated. Compressed data ends somewhere in
    /// the last sector of them.
    pub fn extent(&self, entry: u64) -> Option<Range<u64>> {
        if entry & COMPRESSED == 0 {
            let start = entry & OFFSET_MASK;
            return (start != 0).then(|| start..start + self.cluster_size());
        }
        let offset_bits = 70 - self.cluster_bits;
        let start = entry & ((1 << offset_bits) - 1);
        let sectors = 1 + ((entry & (COMPRESSED - 1)) >> offset_bits);
        Some(start..(start & !511) + sectors * 512)
    }

    pub fn refcount_table_entries(&self) -> u64 {
        self.refcount_table_clusters * self.entries_per_cluster()
    }

    pub fn refcounts_per_block(&self) -> u64 {
        (self.cluster_size() * 8) >> self.refcount_order
    }

    /// One of the refcounts in the bytes of a refcount block.
    pub fn refcount_in(&self, block: &[u8], index: u64) -> u64 {
        let (bit, width) = (index << self.refcount_order, 1 << self.refcount_order);
        let bytes = &block[bit as usize / 8..][..usize::div_ceil(width, 8)];
        number(bytes) >> (bit % 8) & u64::MAX >> (64 - width)
    }

    /// The first free cluster that a refcount block covers.
    pub fn first_free(&self, file: &ImageFile) -> io::Result<Option<FreeCluster>> {
        let (mut found, mut block) = (None, vec![0; self.cluster_size() as usize]);
        let (table, per_block) = (self.refcount_table_offset, self.refcounts_per_block());
        each_entry(file, table, self.refcount_table_entries(), |nth, entry| {
            let start = entry & OFFSET_MASK;
            if found.is_some() || start == 0 {
                return Ok(());
            }
            read(file, &mut block, start)?;
            let free = (0..per_block).find(|&index| self.refcount_in(&block, index) == 0);
            found = free.map(|index| {
                let bit = index << self.refcount_order;
                // A refcount of several bytes has its lowest bit in the last.
                let byte = (bit + (1 << self.refcount_order) - 1) / 8;
                FreeCluster {
                    offset: (nth * per_block + index).saturating_mul(self.cluster_size()),
                    claim: (start + byte, block[byte as usize] | 1 << (bit % 8)),
                }
            });
            Ok(())
        })?;
        Ok(found.filter(|free| free.offset <= OFFSET_MASK))
    }

    /// The refcount of the cluster that holds byte `offset` of the file.
    pub fn refcount(&self, file: &ImageFile, offset: u64) -> io::Result<u64> {
        self.refcount_with(offset, |offset, bytes| read(file, bytes, offset))
    }

    fn refcount_with(
        &self,
        offset: u64,
        mut read: impl FnMut(u64, &mut [u8]) -> io::Result<()>,
    ) -> io::Result<u64> {
        let cluster = offset >> self.cluster_bits;
        let per_block = self.refcounts_per_block();
        let entry = cluster / per_block * 8;
        if entry >= self.refcount_table_clusters << self.cluster_bits {
            return Ok(0);
        }
        let mut bytes = [0; 8];
        read(self.refcount_table_offset + entry, &mut bytes)?;
        let block = number(&bytes) & OFFSET_MASK;
        if block == 0 {
            return Ok(0);
        }
        let (bit, width) = (
            (cluster % per_block) << self.refcount_order,
            1 << self.refcount_order,
        );
        let bytes = &mut bytes[..usize::div_ceil(width, 8)];
        read(block + bit / 8, bytes)?;
        Ok(number(bytes) >> (bit % 8) & u64::MAX >> (64 - width))
    }

    /// Whether the header and the tables that it points to count as in use. If not, an allocation
    /// would overwrite them.
    pub fn reserves_its_tables(&self, file: &ImageFile) -> io::Result<bool> {
        let refcount_table_len = self.refcount_table_clusters << self.cluster_bits;
        let extents = [
            (0, 1),
            (self.l1_offset, self.l1_entries * 8),
            (self.refcount_table_offset, refcount_table_len),
        ];
        for (start, len) in extents {
            for offset in (0..len).step_by(self.cluster_size() as usize) {
                if self.refcount(file, start.saturating_add(offset))? == 0 {
                    return Ok(false);
                }
            }
        }
        Ok(true)
    }

    /// Whether the refcounts agree with every cluster that the active tables point to.
    pub fn refcounts_are_sound(&self, file: &ImageFile) -> io::Result<bool> {
        // Lookups alternate between the refcount table and one block, so two pages catch most.
        let mut pages = [(u64::MAX, [0; 512]); 2];
        let mut refcount = |offset| {
            let mut pages = pages.iter_mut();
            self.refcount_with(offset, |offset, bytes| {
                let (start, page) = pages.next().expect("a lookup reads twice");
                if *start != offset & !511 {
                    *start = offset & !511;
                    read(file, page, *start)?;
                }
                bytes.copy_from_slice(&page[offset as usize & 511..][..bytes.len()]);
                Ok(())
            })
        };
        let table = |offset, len| {
            let mut bytes = vec![0; len as usize];
            read(file, &mut bytes, offset)?;
            io::Result::Ok(
                bytes
                    .chunks(8)
                    .map(number)
                    .filter(|&e| e != 0)
                    .collect::<Vec<_>>(),
            )
        };
        let refcount_table_len = self.refcount_table_clusters << self.cluster_bits;
        let blocks = table(self.refcount_table_offset, refcount_table_len)?;
        for cluster in blocks {
            if refcount(cluster & OFFSET_MASK)? == 0 {
                return Ok(false);
            }
        }
        for l1_entry in table(self.l1_offset, self.l1_entries * 8)? {
            let l2_entries = table(l1_entry & OFFSET_MASK, self.cluster_size())?;
            for entry in l2_entries.into_iter().chain([l1_entry]) {
                let sound = if entry & COMPRESSED != 0 {
                    refcount(entry & u64::MAX >> (self.cluster_bits - 6))? > 0
                } else if entry & OFFSET_MASK == 0 {
                    true
                } else {
                    let count = refcount(entry & OFFSET_MASK)?;
                    if entry & COPIED != 0 {
                        count == 1
                    } else {
                        count > 1
                    }
                };
                if !sound {
                    return Ok(false);
                }
            }
        }
        Ok(true)
    }
}
