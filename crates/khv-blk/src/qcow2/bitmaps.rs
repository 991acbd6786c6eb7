//! Keeping an image's dirty bitmaps true, since incremental backups copy only what they mark.
//!
//! QEMU holds bitmaps in memory and marks them as in use in the file, so a crash spoils them. We set
//! the bits in the file before the write that they record, which keeps them true at every moment.
//! The layout is in QEMU's `docs/interop/qcow2.rst`, under "Bitmaps".

use std::io::{self, ErrorKind};
use std::ops::Range;

use super::layout::{self, Layout, OFFSET_MASK, number};
use crate::image::ImageFile;
use crate::{Error, error};

const EXTENSION: u32 = 0x2385_2875;
/// In `autoclear_features`: the extension is to be believed.
const CONSISTENT: u64 = 1;

/// The part of a directory entry that has a fixed size, and where in it the table's size is.
const ENTRY_LEN: usize = 24;
pub(super) const TABLE_SIZE_AT: u64 = 8;
const MAX_BITMAPS: u64 = 65535;

/// A bitmap's flags: spoilt by a writer that crashed, recording, and usable despite extra data.
const IN_USE: u64 = 1;
pub(super) const AUTO: u64 = 2;
const EXTRA_DATA_COMPATIBLE: u64 = 4;
const DIRTY_TRACKING: u64 = 1;
/// What QEMU allows: a bit stands for 512 bytes to 2 GiB.
const GRANULARITY_BITS: Range<u64> = 9..32;

/// One entry of the bitmap directory.
#[derive(Clone, Copy, Debug)]
pub(super) struct Bitmap {
    /// Where the entry is.
    pub at: u64,
    pub table: u64,
    pub entries: u64,
    pub flags: u64,
    /// Each bit stands for 2 to this power bytes of the disk.
    pub granularity_bits: u32,
    /// Whether its type, flags and granularity are ones that QEMU has.
    understood: bool,
}

impl Bitmap {
    /// How many table entries a disk of this size needs.
    pub fn entries_for(&self, size: u64, layout: &Layout) -> u64 {
        (size.div_ceil(1 << self.granularity_bits)).div_ceil(layout.cluster_size() * 8)
    }
}

/// Every bitmap that the image has.
pub(super) fn directory(file: &ImageFile, layout: &Layout) -> io::Result<Vec<Bitmap>> {
    let header = layout::header(file)?.filter(|_| layout.autoclear_features & CONSISTENT != 0);
    let Some(extension) = header.iter().flat_map(|it| it.extensions(EXTENSION)).next() else {
        return Ok(Vec::new());
    };
    let damaged = || io::Error::new(ErrorKind::InvalidData, "its bitmap directory is damaged");
    let extension: &[u8; 24] = extension.first_chunk().ok_or_else(damaged)?;
    let [count, len, mut at] = [0..4, 8..16, 16..24].map(|field| number(&extension[field]));
    let end = at.saturating_add(len);
    if count > MAX_BITMAPS || at == 0 || !at.is_multiple_of(layout.cluster_size()) {
        return Err(damaged());
    } else if end > file.len()? {
        return Err(ErrorKind::UnexpectedEof.into());
    }
    let next = |_| {
        let mut entry = [0; ENTRY_LEN];
        layout::read(file, &mut entry, at)?;
        let field = |offset: usize, len: usize| number(&entry[offset..][..len]);
        let (flags, extra_data) = (field(12, 4), field(20, 4));
        let bitmap = Bitmap {
            at,
            table: field(0, 8),
            entries: field(TABLE_SIZE_AT as usize, 4),
            flags,
            granularity_bits: field(17, 1) as u32,
            understood: field(16, 1) == DIRTY_TRACKING
                && GRANULARITY_BITS.contains(&field(17, 1))
                && flags & !(IN_USE | AUTO | EXTRA_DATA_COMPATIBLE) == 0
                && (extra_data == 0 || flags & EXTRA_DATA_COMPATIBLE != 0),
        };
        at += (ENTRY_LEN as u64 + extra_data + field(18, 2)).next_multiple_of(8);
        let placed = bitmap.table & OFFSET_MASK == bitmap.table
            && bitmap.table != 0
            && bitmap.table.is_multiple_of(layout.cluster_size());
        (placed && at <= end).then_some(bitmap).ok_or_else(damaged)
    };
    (0..count).map(next).collect()
}

/// What a writer of an image must keep up to date.
#[derive(Debug, Default)]
pub(super) struct Bitmaps {
    /// All but the spoilt ones.
    pub valid: Vec<Bitmap>,
    /// What `autoclear_features` must become before the first change, if not what it is.
    pub autoclear: Option<u64>,
    /// Whether bits may have been set since the last flush.
    pub unflushed: bool,
}

impl Bitmaps {
    pub fn load(file: &ImageFile, layout: &Layout) -> Result<Self, Error> {
        let refuse = |reason: &str| {
            let remedy = "use --read-only, or make a copy without bitmaps with `qemu-img convert`";
            error::image(file.path(), reason, remedy)
        };
        let mut valid = directory(file, layout).map_err(|error| match error.raw_os_error() {
            Some(_) => error::io("read", file.path())(error),
            None => refuse("its bitmap directory is damaged"),
        })?;
        valid.retain(|bitmap| bitmap.flags & IN_USE == 0);
        let fit = |it: &Bitmap| it.understood && it.entries >= it.entries_for(layout.size, layout);
        if !valid.iter().all(fit) {
            return Err(refuse(
                "it has a bitmap of an unknown kind or size, which a write would make untrue",
            ));
        }
        let known = layout.autoclear_features & CONSISTENT;
        Ok(Self {
            // A daemon that was killed may have set some.
            unflushed: !valid.is_empty(),
            valid,
            autoclear: (known != layout.autoclear_features).then_some(known),
        })
    }
}
