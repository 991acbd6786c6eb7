//! The header's fields, checked, and the arithmetic that follows from them.
//!
//! The format is described in QEMU's `docs/interop/qcow2.rst`.

use std::io::{self, ErrorKind};
use std::ops::Range;

use khv_backing::Header;

use crate::image::ImageFile;

/// Where the header has the fields that a writer changes. A table's size lies next to its offset,
/// so one write changes both.
pub(super) const SIZE_AT: u64 = 24;
pub(super) const L1_AT: u64 = 36;
pub(super) const REFCOUNT_TABLE_AT: u64 = 48;
/// The last byte of `incompatible_features`.
pub(super) const FEATURES_AT: u64 = 79;
/// `autoclear_features`: each bit vouches for something that a writer must keep up to date.
pub(super) const AUTOCLEAR_AT: u64 = 88;

/// In `incompatible_features`. The first says that the refcounts may be wrong.
pub(super) const DIRTY: u8 = 1;
const EXTERNAL: u8 = 4;
const NOT_DEFLATE: u8 = 8;
const EXTENDED: u8 = 16;

/// In `autoclear_features`: the bitmaps are to be believed, and the data file is a raw image.
pub(super) const BITMAPS: u64 = 1;
const RAW_DATA: u64 = 2;

pub(super) const OFFSET_MASK: u64 = 0x00ff_ffff_ffff_fe00;
/// In L1 and L2 entries: the cluster's refcount is exactly 1, so it may be written in place.
pub(super) const COPIED: u64 = 1 << 63;

/// The largest tables that QEMU opens, in entries.
pub(super) const MAX_L1: u64 = 4 << 20;
pub(super) const MAX_REFCOUNT_TABLE: u64 = 1 << 20;
const MAX_SNAPSHOTS: u64 = 65536;

pub(super) fn invalid(reason: impl Into<String>) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, reason.into())
}

/// Damage that a request has come upon.
#[cold]
pub(super) fn corrupt(what: &str) -> io::Error {
    invalid(format!(
        "the qcow2 image is corrupt, as {what}: see `qemu-img check`"
    ))
}

/// The header's cluster.
pub(super) fn header(file: &ImageFile) -> io::Result<Option<Header>> {
    Header::read(|bytes| file.read_cached(bytes, 0))
}

/// Calls `visit` with each run of a table's words, which is never split inside an L2 entry.
pub(super) fn each_part(
    file: &ImageFile,
    table: u64,
    words: u64,
    mut visit: impl FnMut(&[u64]) -> io::Result<()>,
) -> io::Result<()> {
    const AT_ONCE: u64 = 8192;
    for first in (0..words).step_by(AT_ONCE as usize) {
        let mut bytes = vec![0; (words - first).min(AT_ONCE) as usize * 8];
        file.read_cached(&mut bytes, table + first * 8)?;
        let values = bytes.as_chunks().0.iter().copied().map(u64::from_be_bytes);
        visit(&values.collect::<Vec<_>>())?;
    }
    Ok(())
}

/// Every number in an image is big-endian.
#[inline]
pub(super) fn number(bytes: &[u8]) -> u64 {
    bytes
        .iter()
        .fold(0, |number, &byte| number << 8 | u64::from(byte))
}

pub(super) fn to_bytes(words: &[u64]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_be_bytes()).collect()
}

/// What gives the tables their meaning. It does not change while an image is open.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Geometry {
    pub cluster_bits: u32,
    /// Version 2 has neither features nor a way to mark a cluster as zeros.
    pub is_version_2: bool,
    /// Each L2 entry has a second word, with the states of 32 subclusters.
    pub extended: bool,
    /// The guest's data is in another file, at the guest's own offsets.
    pub external: bool,
    /// That file must stay true as a raw image.
    pub raw_data: bool,
    pub zstd: bool,
}

impl Geometry {
    #[inline]
    pub fn cluster_size(&self) -> u64 {
        1 << self.cluster_bits
    }

    /// The least that can be mapped by itself.
    #[inline]
    pub fn subcluster_bits(&self) -> u32 {
        self.cluster_bits - 5 * u32::from(self.extended)
    }

    /// The base-2 logarithm of an L2 entry's size.
    #[inline]
    pub fn entry_bits(&self) -> u32 {
        3 + u32::from(self.extended)
    }

    /// The base-2 logarithm of how much of the disk one L2 table maps.
    #[inline]
    pub fn table_bits(&self) -> u32 {
        2 * self.cluster_bits - self.entry_bits()
    }

    pub fn words_per_cluster(&self) -> u64 {
        self.cluster_size() / 8
    }

    #[inline]
    pub fn is_aligned(&self, offset: u64) -> bool {
        offset & (self.cluster_size() - 1) == 0
    }

    /// The numbers of the clusters that some bytes touch.
    pub fn clusters(&self, bytes: &Range<u64>) -> Range<u64> {
        bytes.start >> self.cluster_bits..bytes.end.div_ceil(self.cluster_size())
    }

    pub fn bytes(&self, clusters: &Range<u64>) -> Range<u64> {
        clusters.start << self.cluster_bits..clusters.end << self.cluster_bits
    }
}

/// The header as it stood when it was read.
#[derive(Clone, Copy, Debug)]
pub(super) struct Layout {
    pub geometry: Geometry,
    /// The byte at [`FEATURES_AT`].
    pub features: u8,
    pub autoclear_features: u64,
    pub size: u64,
    pub l1_entries: u64,
    pub l1_offset: u64,
    pub snapshots: u64,
    pub snapshots_offset: u64,
    pub refcount_table_offset: u64,
    pub refcount_table_entries: u64,
    pub refcount_order: u32,
}

impl Layout {
    /// Fails with `InvalidData` for a field that is out of range.
    pub fn read(file: &ImageFile) -> io::Result<Self> {
        let mut header = [0; 105];
        file.read_cached(&mut header, 0)?;
        let field = |offset: usize, len: usize| number(&header[offset..][..len]);
        let version = field(4, 4);
        let newer = |offset, len, before| match version {
            2 => before,
            _ => field(offset, len),
        };
        let require = |holds: bool, name: &str, value: u64| match holds {
            true => Ok(()),
            false => Err(invalid(format!("its {name} cannot be {value}"))),
        };
        require((2..=3).contains(&version), "version", version)?;
        let (features, autoclear_features) = (newer(72, 8, 0), newer(88, 8, 0));
        let has = |feature: u8| features & u64::from(feature) != 0;
        require(features < 32, "set of features", features)?;
        let (bits, least) = (field(20, 4), if has(EXTENDED) { 14 } else { 9 });
        let name = "cluster size, as a power of two,";
        require((least..=21).contains(&bits), name, bits)?;
        let (order, len) = (newer(96, 4, 4), newer(100, 4, 104));
        require(order <= 6, "refcount width, as a power of two,", order)?;
        require((104..=1 << bits).contains(&len), "header's length", len)?;
        let compression = if len > 104 { field(104, 1) } else { 0 };
        let known = compression == u64::from(has(NOT_DEFLATE));
        require(known, "type of compression", compression)?;

        let geometry = Geometry {
            cluster_bits: bits as u32,
            is_version_2: version == 2,
            extended: has(EXTENDED),
            external: has(EXTERNAL),
            raw_data: has(EXTERNAL) && autoclear_features & RAW_DATA != 0,
            zstd: has(NOT_DEFLATE),
        };
        let this = Self {
            geometry,
            features: features as u8,
            autoclear_features,
            size: field(24, 8),
            l1_entries: field(36, 4),
            l1_offset: field(40, 8),
            refcount_table_offset: field(48, 8),
            refcount_table_entries: field(56, 4) * geometry.words_per_cluster(),
            snapshots: field(60, 4),
            snapshots_offset: field(64, 8),
            refcount_order: order as u32,
        };
        let l1_sizes = this.size.div_ceil(1 << geometry.table_bits())..=MAX_L1;
        let (refcounts, blocks) = (this.refcount_table_offset, this.refcount_table_entries);
        let (snapshots, count) = (this.snapshots_offset, this.snapshots);
        for (name, offset, entries, sizes) in [
            ("L1", this.l1_offset, this.l1_entries, l1_sizes),
            ("refcount", refcounts, blocks, 1..=MAX_REFCOUNT_TABLE),
            ("snapshot", snapshots, count, 0..=MAX_SNAPSHOTS),
        ] {
            let placed = (1..=OFFSET_MASK).contains(&offset) && geometry.is_aligned(offset);
            let [size, place] = ["size", "offset"].map(|it| format!("{name} table's {it}"));
            require(sizes.contains(&entries), &size, entries)?;
            require(placed || entries == 0, &place, offset)?;
        }
        Ok(this)
    }

    pub fn is_dirty(&self) -> bool {
        self.features & DIRTY != 0
    }

    /// Those of `autoclear_features` that a change by us leaves true.
    pub fn kept_features(&self) -> u64 {
        self.autoclear_features & (BITMAPS | (RAW_DATA * u64::from(self.geometry.raw_data)))
    }

    pub fn refcounts_per_block(&self) -> u64 {
        (self.geometry.cluster_size() * 8) >> self.refcount_order
    }

    /// One of the refcounts in some bytes of a refcount block.
    #[inline]
    pub fn refcount_in(&self, bytes: &[u8], index: u64) -> u64 {
        let (bit, width) = (index << self.refcount_order, 1 << self.refcount_order);
        let bytes = &bytes[bit as usize / 8..][..usize::div_ceil(width, 8)];
        number(bytes) >> (bit % 8) & u64::MAX >> (64 - width)
    }

    pub fn set_refcount_in(&self, bytes: &mut [u8], index: u64, count: u64) {
        let (bit, width) = (index << self.refcount_order, 1 << self.refcount_order);
        let len = usize::div_ceil(width, 8);
        let bytes = &mut bytes[bit as usize / 8..][..len];
        let others = number(bytes) & !(u64::MAX >> (64 - width) << (bit % 8));
        bytes.copy_from_slice(&(others | count << (bit % 8)).to_be_bytes()[8 - len..]);
    }
}
