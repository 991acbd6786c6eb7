//! The little of the qcow2 layout that we read ourselves, as it stands in the file.

use std::io;
use std::ops::Range;

use crate::image::ImageFile;

pub(crate) const MAGIC: &[u8] = b"QFI\xfb";

/// The last byte of `incompatible_features`, and its flag for "refcounts may be wrong".
pub(super) const DIRTY_BYTE: u64 = 79;
pub(super) const DIRTY: u8 = 1;

/// The header's bytes that say what the rest means: magic and version, the cluster size, and the
/// width of a refcount.
pub(super) const FIXED: [Range<u64>; 3] = [0..8, 20..24, 96..100];

const OFFSET_MASK: u64 = 0x00ff_ffff_ffff_fe00;
/// In L1 and L2 entries: the cluster's refcount is exactly 1.
const COPIED: u64 = 1 << 63;
const COMPRESSED: u64 = 1 << 62;

/// Reads bytes, with zeros for those past the end of the file.
pub(super) fn read(file: &ImageFile, bytes: &mut [u8], offset: u64) -> io::Result<()> {
    let len = file.read_some((&mut *bytes).into(), offset)?;
    bytes[len..].fill(0);
    Ok(())
}

fn number(bytes: &[u8]) -> u64 {
    bytes
        .iter()
        .fold(0, |number, &byte| number << 8 | u64::from(byte))
}

/// The header's fields. Those that imago checks are safe to use once it has accepted the image.
#[derive(Clone, Copy, Debug)]
pub(super) struct Layout {
    pub is_qcow2: bool,
    pub version: u32,
    pub cluster_bits: u32,
    pub encrypted: bool,
    pub incompatible_features: u64,
    l1_entries: u64,
    l1_offset: u64,
    refcount_table_offset: u64,
    refcount_table_clusters: u64,
    refcount_order: u32,
}

impl Layout {
    pub fn read(file: &ImageFile) -> io::Result<Self> {
        let mut header = [0; 104];
        read(file, &mut header, 0)?;
        let field = |offset: usize, len: usize| number(&header[offset..][..len]);
        let version = field(4, 4) as u32;
        Ok(Self {
            is_qcow2: header.starts_with(MAGIC),
            version,
            cluster_bits: field(20, 4) as u32,
            encrypted: field(32, 4) != 0,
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
        let per_block = (self.cluster_size() * 8) >> self.refcount_order;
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
