//! What the guest says of its own memory (virtio 1.2, 5.5.6.3).

use khv_transport::Reader;

/// By tag. Those from 10 on are Linux's, since 6.12.
const NAMES: [&str; 16] = [
    "swap_in",
    "swap_out",
    "major_faults",
    "minor_faults",
    "free",
    "total",
    "available",
    "caches",
    "hugetlb_allocations",
    "hugetlb_failures",
    "oom_kills",
    "allocation_stalls",
    "async_scanned",
    "direct_scanned",
    "async_reclaimed",
    "direct_reclaimed",
];
const FREE: usize = 4;
const AVAILABLE: usize = 6;

/// Entries past this many are not read.
const MOST_ENTRIES: usize = 256;

/// One report of the guest's, which may leave out any figure and lie about the rest.
#[derive(Clone, Copy, Debug, Default)]
pub struct Statistics([Option<u64>; NAMES.len()]);

impl Statistics {
    pub(crate) fn read(mut entries: Reader) -> Self {
        let mut figures = Self::default();
        for [low, high, value @ ..] in (0..MOST_ENTRIES).map_while(|_| entries.read_array::<10>()) {
            let tag = u16::from_le_bytes([low, high]);
            if let Some(figure) = figures.0.get_mut(usize::from(tag)) {
                *figure = Some(u64::from_le_bytes(value));
            }
        }
        figures
    }

    /// Bytes that the guest does not use at all.
    pub fn free(&self) -> Option<u64> {
        self.0[FREE]
    }

    /// Bytes that are free, or that it could free by dropping caches.
    pub fn available(&self) -> Option<u64> {
        self.0[AVAILABLE]
    }

    /// Each figure that the guest gave, with its name. Amounts of memory are in bytes.
    pub fn iter(&self) -> impl Iterator<Item = (&'static str, u64)> {
        let named = NAMES.into_iter().zip(self.0);
        named.filter_map(|(name, figure)| Some((name, figure?)))
    }
}
