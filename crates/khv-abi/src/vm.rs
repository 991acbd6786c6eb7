//! What the module and the hypervisor share about a VM guest, in its cluster's memory.
//!
//! The module owns the page map, and keeps a copy that it trusts. The hypervisor's G-stage tables
//! are a cache of that map, rebuilt one chunk of 2 MiB at a time.

use core::sync::atomic::{AtomicU32, AtomicU64};

/// Where a VM guest's memory starts, whatever backs it.
pub const VM_MEMORY_BASE: u64 = 0x8000_0000;
/// Most memory that a VM guest can have.
pub const VM_MEMORY_MAX: u64 = 0x10_0000_0000;
/// Where a VM guest's device window starts.
pub const VM_WINDOW_BASE: u64 = 0x7f00_0000;
/// Where a VM guest has the interrupt file of its hart 0, if it has files. The others follow.
pub const VM_FILES_BASE: u64 = 0x7ef0_0000;
/// Where a VM guest's first channel starts. Each further one is at the next multiple of 2 MiB.
pub const VM_CHANNELS_BASE: u64 = 0x20_0000_0000;
/// Size of the pages that a cluster lends.
pub const VM_PAGE_SIZE: u64 = 0x1000;
/// Pages in a chunk.
pub const VM_CHUNK_PAGES: u32 = 512;
/// Size and alignment of the root G-stage table.
pub const VM_ROOT_SIZE: u64 = 0x4000;
/// Size of the hypervisor's stack for one hart.
pub const VM_STACK_SIZE: u64 = 0x2000;

/// In the page map: the guest has given the page up. Any value above these two is a frame number.
pub const VM_PAGE_HOLE: u32 = 0;
/// In the page map: the page gets a frame when it is first touched.
pub const VM_PAGE_LAZY: u32 = 1;

/// The 32-bit word at offset 8 of the hypervisor's image. `ABI_VERSION` follows it.
///
/// The image is flat and position-independent. Each hart enters it at offset 0, with its number in
/// `a0` and the address of the [`VmPage`] in `a1`.
pub const HYPERVISOR_MAGIC: u32 = 0x4856_484b;
/// The word at offset 4 of a hypervisor that knows `TRAIT_VIRT`.
pub const HYPERVISOR_KNOWS_VIRT: u32 = 0x7472_6976;
/// The word at offset 16 of a hypervisor that knows `TRAIT_PCI` and `TRAIT_IMSIC`.
pub const HYPERVISOR_KNOWS_PCI: u32 = 0x2069_6370;

/// One hart of a VM guest.
#[repr(C)]
#[derive(Debug, Default)]
pub struct VmHart {
    /// The guest's address at which the hart starts.
    pub entry: AtomicU64,
    /// Its `a1` there.
    pub argument: AtomicU64,
    /// The generation that the hart's translations are good for, or 0 while it uses none.
    pub seen: AtomicU64,
    /// The number, plus 1, of the lazy page that the hart waits for; else 0.
    pub wanted: AtomicU64,
}

/// A VM guest. The module zeroes all its tables, and fills this in, before each start.
#[repr(C)]
#[derive(Debug, Default)]
pub struct VmPage {
    /// Address of the stacks. The hypervisor's first instructions expect this at offset 0.
    pub stacks: u64,
    /// Address of the page map: 32 bits for each page.
    pub map: u64,
    /// Address of 32 bits for each chunk, which the module sets after it takes pages out.
    pub stale: u64,
    /// Address of the root table.
    pub root: u64,
    /// Address of the middle tables: an entry for each chunk, rounded up to whole pages.
    pub middle: u64,
    /// Address of the leaf tables: an entry for each page.
    pub leaves: u64,
    /// Size of the guest's memory, in pages.
    pub pages: u32,
    /// How many harts there are stacks for.
    pub hart_count: u32,
    /// Raised, from 1, after chunks are marked stale. The module then kicks the guest, and reuses
    /// no frame until every hart's `seen` is this or 0.
    pub generation: AtomicU64,
    /// Times a hart has left the guest for the hypervisor.
    pub exits: AtomicU64,
    /// The hypervisor's own lock.
    pub lock: AtomicU32,
    /// Bit N: the software interrupt on its way to hart N is the guest's IPI, not only a kick.
    pub ipis: AtomicU32,
    /// By the guest's numbers.
    pub harts: [VmHart; 32],
    /// Not 0 while a hart's page gets no frame. The module kicks the guest after each further try,
    /// so a hart that waits can sleep.
    pub starved: AtomicU32,
    /// The guest's `TRAIT_` bits.
    pub traits: u32,
}

const _: () = assert!(crate::MAX_GUEST_HARTS == 32 && size_of::<VmPage>() as u64 <= VM_PAGE_SIZE);
