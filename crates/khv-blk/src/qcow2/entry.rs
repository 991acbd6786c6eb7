//! What an L2 entry says of one cluster of the disk.

use std::io;
use std::ops::Range;

use super::layout::{COPIED, Geometry, OFFSET_MASK, corrupt};

const COMPRESSED: u64 = 1 << 62;
/// In a plain entry: the cluster reads as zeros, whatever it holds.
const ZERO: u64 = 1;
/// In an extended entry's second word: the subclusters that hold data. The rest mark zeros.
const HOLDS: u64 = u32::MAX as u64;

/// Where one file of a chain has some bytes of the disk.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Place {
    /// In the next file.
    Below,
    Zero,
    /// `own` says that no snapshot shares them.
    Data {
        offset: u64,
        own: bool,
    },
    /// In the cluster that these bytes of the file unpack to.
    Compressed(Range<u64>),
}

impl Place {
    /// Whether `next` is what this place would be `len` bytes further on.
    #[inline]
    pub fn leads_to(&self, len: u64, next: &Self) -> bool {
        match *self {
            Self::Data { offset, own } => {
                let offset = offset + len;
                *next == Self::Data { offset, own }
            }
            Self::Compressed(_) => false,
            _ => self == next,
        }
    }
}

/// The second word is 0 unless the image has extended entries.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Entry(pub [u64; 2]);

impl Entry {
    /// A cluster of the file that is all data, and that nothing shares.
    pub fn data(geometry: &Geometry, host: u64) -> Self {
        Self([host | COPIED, HOLDS * u64::from(geometry.extended)])
    }

    /// Zeros that hide the backing file, and that keep the space at `host` if there is one.
    pub fn zeros(geometry: &Geometry, host: Option<u64>) -> Self {
        let word = host.map_or(0, |host| host | COPIED);
        Self(match geometry.extended {
            true => [word, !HOLDS],
            false => [word | ZERO, 0],
        })
    }

    /// This entry once the subclusters of `bytes`, which lie in its cluster, are data at `host`.
    pub fn with_data(self, geometry: &Geometry, host: u64, bytes: &Range<u64>) -> Self {
        if !geometry.extended {
            return Self::data(geometry, host);
        }
        let unit = geometry.subcluster_bits();
        let (first, last) = ((bytes.start >> unit) % 32, ((bytes.end - 1) >> unit) % 32);
        let mask = (2 << last) - (1 << first);
        Self([host | COPIED, self.0[1] & !(mask << 32) | mask])
    }

    pub fn is_compressed(self) -> bool {
        self.0[0] & COMPRESSED != 0
    }

    pub fn is_sole(self) -> bool {
        self.0[0] & COPIED != 0
    }

    /// The cluster of the file that it has, unless that is compressed.
    #[inline]
    pub fn host(self, geometry: &Geometry) -> Option<u64> {
        let offset = self.0[0] & OFFSET_MASK;
        // A data file has no header, so its first cluster can be in use.
        let is_set = offset != 0 || geometry.external && self.is_sole();
        (is_set && !self.is_compressed()).then_some(offset)
    }

    /// The bytes of the file that it keeps allocated. Compressed data ends somewhere in the last
    /// sector of them.
    pub fn extent(self, geometry: &Geometry) -> Option<Range<u64>> {
        if !self.is_compressed() {
            return (self.host(geometry)).map(|start| start..start + geometry.cluster_size());
        }
        let offset_bits = 70 - geometry.cluster_bits;
        let start = self.0[0] & ((1 << offset_bits) - 1);
        let sectors = 1 + ((self.0[0] & (COMPRESSED - 1)) >> offset_bits);
        Some(start..(start & !511) + sectors * 512)
    }

    /// How far into its plain cluster there is data to read.
    pub fn data_len(self, geometry: &Geometry) -> u64 {
        let units = match geometry.extended {
            true => 32 - (self.0[1] as u32).leading_zeros(),
            false => u32::from(self.0[0] & ZERO == 0),
        };
        u64::from(units) << geometry.subcluster_bits()
    }

    /// Refuses an entry that QEMU would take for damage. `offset` lies in its cluster of the disk.
    #[inline]
    pub fn check(self, geometry: &Geometry, offset: u64) -> io::Result<()> {
        let [word, states] = self.0;
        let sound = match self.host(geometry) {
            _ if self.is_compressed() => !geometry.external,
            _ if geometry.is_version_2 && word & ZERO != 0 => false,
            None => states & HOLDS == 0,
            Some(host) => {
                geometry.is_aligned(host)
                    && states & states >> 32 == 0
                    && (!geometry.external || (host ^ offset) < geometry.cluster_size())
            }
        };
        match sound {
            true => Ok(()),
            false => Err(corrupt("an entry of an L2 table is impossible")),
        }
    }

    /// Where the disk's byte `offset` is, and how many bytes of the cluster lie likewise from there.
    /// The entry must have been checked.
    #[inline]
    pub fn place(self, geometry: &Geometry, offset: u64) -> (Place, u64) {
        let within = offset & (geometry.cluster_size() - 1);
        let rest = geometry.cluster_size() - within;
        if self.is_compressed() {
            let bytes = self.extent(geometry).unwrap_or_default();
            return (Place::Compressed(bytes), rest);
        }
        let (is_zero, is_data, len) = if geometry.extended {
            let unit = geometry.subcluster_bits();
            let index = (within >> unit) as u32;
            let [holds, zeros] = [0, 32].map(|half| (self.0[1] >> half) as u32 >> index);
            let alike = |bits: u32| bits.trailing_ones().max(bits.trailing_zeros());
            let end = u64::from(index + alike(holds).min(alike(zeros))) << unit;
            (zeros & 1 != 0, holds & 1 != 0, rest.min(end - within))
        } else {
            (self.0[0] & ZERO != 0, true, rest)
        };
        let place = match self.host(geometry) {
            _ if is_zero => Place::Zero,
            Some(host) if is_data => Place::Data {
                offset: host + within,
                own: self.is_sole(),
            },
            _ => Place::Below,
        };
        (place, len)
    }
}
