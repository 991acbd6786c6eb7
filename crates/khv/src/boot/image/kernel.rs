//! How a kernel lies in memory.

use std::ops::Range;

use khv_abi::MEMORY_GRAIN;

/// Part of a file, and the zeros that follow it in memory.
pub struct Segment {
    /// From the kernel's base.
    pub offset: u64,
    pub file: Range<u64>,
    pub zeros: u64,
}

/// How a kernel lies in memory. Offsets count from its base, a multiple of 2 MiB.
pub struct Kernel {
    /// It has Linux's header.
    pub linux: bool,
    /// The only base at which it runs, if it is not position-independent.
    pub base: Option<u64>,
    /// If it has no such base: how far into the memory of QEMU's `virt` it is put.
    pub lift: u64,
    /// Where the table is that leads to its relocations, if it is an ELF file that is linked for 0.
    pub dynamic: Option<Range<u64>>,
    pub entry: u64,
    /// Where it ends, with the memory that it clears for itself.
    pub extent: u64,
    pub segments: Vec<Segment>,
}

impl Kernel {
    /// A file that is copied as it is, and entered at its first byte.
    pub fn contiguous(linux: bool, offset: u64, len: u64, size: u64) -> Self {
        let segments = vec![Segment {
            offset,
            file: 0..len,
            zeros: 0,
        }];
        Self {
            linux,
            base: None,
            lift: MEMORY_GRAIN,
            dynamic: None,
            entry: offset,
            extent: offset.saturating_add(size),
            segments,
        }
    }
}
