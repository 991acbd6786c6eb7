//! What an open image keeps for its I/O: its alignments, and what has been seen of its length.

use std::fs::File;
use std::io;
use std::sync::atomic::AtomicU64;
use std::sync::{Mutex, OnceLock};

use khv_client::sys::{self, AtFlags, StatxFlags};
use nix::unistd::{Whence, lseek};

/// What I/O on an image needs besides its file.
#[derive(Debug)]
pub(super) struct IoState {
    /// What direct I/O needs offsets and lengths to be multiples of. Otherwise 1.
    pub(super) block_alignment: usize,
    /// Likewise for addresses.
    pub(super) memory_alignment: usize,
    /// The logical block size of a block device. Otherwise 1.
    pub(super) device_block: u64,
    pub(super) length: Length,
    /// See [`ImageFile::open_cached`](super::ImageFile::open_cached).
    pub(super) cached: OnceLock<File>,
}

impl IoState {
    pub fn new(file: &File, direct: bool) -> io::Result<Self> {
        let (block_alignment, memory_alignment) = if direct {
            direct_alignment(file)
        } else {
            (1, 1)
        };
        Ok(Self {
            block_alignment,
            memory_alignment,
            device_block: sys::ioctl_blksszget(file).map_or(1, u64::from),
            length: Length::new(file)?,
            cached: OnceLock::new(),
        })
    }
}

/// Where devices do not snoop the caches, Linux discards a buffer's cache blocks around its DMA. So
/// a buffer must share none with other data, though NVMe takes any multiple of 4.
const CACHE_BLOCK: usize = if cfg!(target_arch = "x86_64") { 1 } else { 128 };

/// The alignment of offsets and of addresses that direct I/O needs.
fn direct_alignment(file: &File) -> (usize, usize) {
    match sys::statx(file, "", AtFlags::EMPTY_PATH, StatxFlags::DIOALIGN) {
        Ok(stat) if stat.stx_dio_offset_align > 1 && stat.stx_dio_mem_align > 0 => (
            stat.stx_dio_offset_align as usize,
            (stat.stx_dio_mem_align as usize).max(CACHE_BLOCK),
        ),
        // Before Linux 6.1, and on some file systems. No common storage needs more than 4 KiB.
        _ => {
            let size = sys::ioctl_blksszget(file).map_or(4096, |size| size as usize);
            (size, size)
        }
    }
}

pub(super) const UNCUT: u64 = u64::MAX;

/// What has been seen of an image's length.
#[derive(Debug)]
pub(super) struct Length {
    pub(super) greatest: AtomicU64,
    /// Everything from here on has been missing at some time.
    pub(super) cut_at: AtomicU64,
    /// Held to change `greatest`, and while we shorten the file ourselves.
    pub(super) changing: Mutex<()>,
}

impl Length {
    pub fn new(file: &File) -> io::Result<Self> {
        Ok(Self {
            greatest: end_of(file)?.into(),
            cut_at: UNCUT.into(),
            changing: Mutex::default(),
        })
    }
}

/// Unlike `stat`, this also measures a block device. No I/O uses the file's position.
pub(super) fn end_of(file: &File) -> io::Result<u64> {
    Ok(lseek(file, 0, Whence::SeekEnd)? as u64)
}
