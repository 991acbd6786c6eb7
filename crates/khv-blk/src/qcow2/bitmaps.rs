//! An image's dirty bitmaps, which must stay true, since incremental backups copy only what they mark.
//!
//! QEMU holds bitmaps in memory and marks them as in use in the file, so a crash spoils them. We set
//! the bits in the file before the write that they record, which keeps them true at every moment.
//! The layout is in QEMU's `docs/interop/qcow2.rst`, under "Bitmaps".

use std::io::{self, ErrorKind};
use std::ops::Range;

use super::layout::{self, BITMAPS, Layout, OFFSET_MASK, invalid, number};
use crate::image::ImageFile;
use crate::{Error, error};

pub(super) const EXTENSION: u32 = 0x2385_2875;

/// The part of a directory entry that has a fixed size, and where in it the table's size is,
/// which the flags follow.
const ENTRY_LEN: usize = 24;
pub(super) const TABLE_SIZE_AT: u64 = 8;
const MAX_BITMAPS: u64 = 65535;
const MAX_DIRECTORY: u64 = 1024 * MAX_BITMAPS;

/// A bitmap's flags: spoilt by a writer that crashed, recording, and usable despite extra data.
pub(super) const IN_USE: u64 = 1;
const AUTO: u64 = 2;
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
        (size.div_ceil(1 << self.granularity_bits)).div_ceil(layout.geometry.cluster_size() * 8)
    }
}

/// Where the image lists its bitmaps, and every one of them.
pub(super) fn directory(
    file: &ImageFile,
    layout: &Layout,
) -> io::Result<(Range<u64>, Vec<Bitmap>)> {
    let header = layout::header(file)?.filter(|_| layout.autoclear_features & BITMAPS != 0);
    let Some(extension) = header.iter().flat_map(|it| it.extensions(EXTENSION)).next() else {
        return Ok((0..0, Vec::new()));
    };
    let damaged = || invalid("its bitmap directory is damaged");
    let extension: &[u8; 24] = extension.first_chunk().ok_or_else(damaged)?;
    let [count, len, mut at] = [0..4, 8..16, 16..24].map(|field| number(&extension[field]));
    let (start, end) = (at, at.saturating_add(len));
    if count > MAX_BITMAPS
        || len > MAX_DIRECTORY
        || at == 0
        || !at.is_multiple_of(layout.geometry.cluster_size())
    {
        return Err(damaged());
    } else if end > file.len()? {
        let reason = "its bitmap directory lies past its end";
        return Err(io::Error::new(ErrorKind::UnexpectedEof, reason));
    }
    let next = |_| {
        let mut entry = [0; ENTRY_LEN];
        file.read_cached(&mut entry, at)?;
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
            && bitmap.table.is_multiple_of(layout.geometry.cluster_size());
        (placed && at <= end).then_some(bitmap).ok_or_else(damaged)
    };
    Ok((start..end, (0..count).map(next).collect::<io::Result<_>>()?))
}

/// The bitmaps that must record each change. Spoilt and disabled ones need not.
pub(super) fn recording(file: &ImageFile, layout: &Layout) -> Result<Vec<Bitmap>, Error> {
    let refuse = |reason: &str| {
        let remedy = "use --read-only, or make a copy without bitmaps with `qemu-img convert`";
        error::image(file.path(), reason, remedy)
    };
    let (_, mut valid) = directory(file, layout).map_err(|error| match error.raw_os_error() {
        Some(_) => error::io("read", file.path())(error),
        None => refuse("its bitmap directory is damaged"),
    })?;
    valid.retain(|bitmap| bitmap.flags & IN_USE == 0);
    let fit = |it: &Bitmap| {
        it.understood
            && it.entries >= it.entries_for(layout.size, layout)
            && it.table + it.entries * 8 <= file.known_len()
    };
    if !valid.iter().all(fit) {
        return Err(refuse(
            "it has a bitmap of an unknown kind or size, which a write would make untrue",
        ));
    }
    valid.retain(|bitmap| bitmap.flags & AUTO != 0);
    Ok(valid)
}
