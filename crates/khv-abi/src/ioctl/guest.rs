//! The requests and mappings of `/dev/khvN`.

use crate::MAX_SLOTS;
use crate::refusal::Refusal;

/// `mmap` offset in `/dev/khvN` of the guest's memory. Seeking to the end gives its size.
pub const MAP_MEMORY: u64 = 0;
/// `mmap` offset of the guest page. Read-only.
pub const MAP_GUEST_PAGE: u64 = 0x1_0000_0000_0000;
/// `mmap` offset of the harts' records. Read-only.
pub const MAP_HARTS: u64 = 0x1_0000_0001_d000;
/// `mmap` offset of the 16550's ring. Read-only.
pub const MAP_SERIAL: u64 = 0x1_0000_0002_0000;
/// `mmap` offset of the log ring. Read-only.
pub const MAP_LOG: u64 = 0x1_0000_0004_0000;
/// `mmap` offset of slot 0's pages. A file can map only the slot that it holds.
pub const MAP_SLOTS: u64 = 0x1_0000_0008_0000;

/// Size of a device's identity, with its closing NUL.
pub const IDENTITY_SIZE: usize = 256;

/// What one slot holds.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct SlotInfo {
    /// A `SLOT_` kind. A held slot is empty until its daemon is ready.
    pub kind: u32,
    /// The virtio device ID.
    pub device_id: u32,
    /// 1 while a file holds the slot.
    pub held: u32,
    /// The process that attached, while it holds the slot and is visible to the caller; else 0.
    pub pid: u32,
    /// Writes to QueueNotify.
    pub notifies: u64,
    /// Interrupts injected.
    pub interrupts: u64,
    /// What the daemon gave to [`Attach`].
    pub identity: [u8; IDENTITY_SIZE],
}

/// `/dev/khvN`: describes the guest.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Status {
    /// Out: a `STATE_` constant.
    pub state: u32,
    /// Out: a `STOP_` constant.
    pub stop_reason: u32,
    /// Out: how many harts are reserved for the guest.
    pub min_harts: u32,
    /// Out: most harts that it may run at once.
    pub max_harts: u32,
    /// Out: IDs of the harts reserved for it.
    pub reserved_harts: u64,
    /// Out: IDs of the harts that run it.
    pub running_harts: u64,
    /// Out: the guest's address for offset [`MAP_MEMORY`].
    pub memory_base: u64,
    /// Out: size of its memory.
    pub memory_size: u64,
    /// Out: how much at the end of its memory daemons may map: all of it, unless it is sealed or
    /// has its seal off. While a sealed guest runs, the rest raises `SIGBUS`.
    pub shared_size: u64,
    /// Out: 1 if it is sealed.
    pub sealed: u32,
    /// Out: 1 if `digest` is valid, which it is from shortly after a sealed guest's start.
    pub measured: u32,
    /// Out: the SHA-256 of what was last started.
    pub digest: [u8; 32],
    /// Out: its cluster, or 0.
    pub cluster: u64,
    /// Out: the address of its device window.
    pub window_base: u64,
    /// Out: how often it has been started.
    pub starts: u64,
    /// Out.
    pub slots: [SlotInfo; MAX_SLOTS],
}

/// `Attach::slot`: the slot that has this identity, or else the first empty one.
pub const SLOT_ANY: u32 = 0xffff_ffff;

/// `/dev/khvN`: makes this file the holder of a slot, until its last reference is gone.
///
/// Mappings and io_uring's fixed files are references, so a successor cannot attach while a dead
/// daemon's I/O is in flight.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Attach {
    /// Out.
    pub refusal: Refusal,
    /// The slot, or [`SLOT_ANY`]. Out: the slot.
    pub slot: u32,
    /// Out: 1 if the slot's pages are as a daemon with this identity left them, 0 if they are zeroed.
    pub resumed: u32,
    /// Names the device, such as `blk:/srv/root.img`, so that a restarted daemon finds its slot.
    pub identity: [u8; IDENTITY_SIZE],
}

/// `Bind::what`: signal the eventfd when queue `index` enters the FIFO.
pub const BIND_NOTIFY: u32 = 1;
/// `Bind::what`: signal the eventfd when `FIFO_CONTROL` enters the FIFO.
pub const BIND_CONTROL: u32 = 2;
/// `Bind::what`: when the eventfd is written, set bit `index` of InterruptStatus (0 for used
/// buffers, 1 for a configuration change) and interrupt the guest, in the writer's own context.
pub const BIND_INTERRUPT: u32 = 3;
/// `Bind::what`, with `FEATURE_PCI`: when the eventfd is written, do what `SlotPage::messages` says
/// at `index`, in the writer's own context.
pub const BIND_MESSAGE: u32 = 4;

/// `/dev/khvN`: ties an eventfd to the slot that this file holds, in place of any earlier one.
///
/// A new notify or control eventfd is signalled at once if its bit is already in the FIFO.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Bind {
    /// A `BIND_` constant.
    pub what: u32,
    /// A queue, a bit or a message, by `what`; else 0.
    pub index: u32,
    /// The eventfd.
    pub fd: i32,
}

/// `/dev/khvN`: how a VM guest's memory is backed. All counts are of 4 KiB pages.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Usage {
    /// Out.
    pub refusal: Refusal,
    /// Out: the least allowance.
    pub minimum: u32,
    /// Out: frames that the cluster keeps for the guest, whether or not it holds them.
    pub allowance: u32,
    /// Out: frames that it holds, those that are pinned included.
    pub held: u32,
    /// Out: frames of pages that it has given up, but which I/O still refers to.
    pub pinned: u32,
    /// Out: pages that it has given up.
    pub holes: u32,
    /// Out: pages that it has not touched yet, and that have no frame.
    pub lazy: u32,
    /// Out: frames of the cluster that are part of no allowance.
    pub unpromised: u32,
    /// Out: physically contiguous runs that its memory consists of.
    pub extents: u32,
    /// Out: exits to the hypervisor since the last start.
    pub exits: u64,
}

/// `/dev/khvN`: brings a VM guest's allowance as near to `pages` as can be.
///
/// It is never less than the minimum or than what the guest holds, and never more than the guest's
/// size or than the cluster can back. A guest can always take back pages up to its allowance.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Allow {
    /// Out.
    pub refusal: Refusal,
    /// The allowance wanted. Out: the allowance now.
    pub pages: u64,
}

/// Most runs in one [`MovePages`].
pub const MAX_RUNS: usize = 256;

/// Consecutive pages of a VM guest, counted from the start of its memory.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Run {
    /// The first.
    pub first: u32,
    /// How many.
    pub count: u32,
}

/// `MovePages::action`: the pages become holes. Each frame returns to the cluster, zeroed, once it
/// has left every G-stage table, mapping and I/O. In a mapping of the root, a hole is a dummy page.
pub const PAGES_GIVE_UP: u32 = 1;
/// `MovePages::action`: holes get zeroed frames. Where the allowance runs out it is raised; if the
/// cluster cannot back that, the request stops there, with `REFUSED_CLUSTER_FULL`.
pub const PAGES_TAKE_BACK: u32 = 2;

/// `/dev/khvN`: inflates or deflates a VM guest's balloon. Repeating a request changes nothing.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct MovePages {
    /// Out.
    pub refusal: Refusal,
    /// A `PAGES_` action.
    pub action: u32,
    /// How many of `runs` count. If one leaves the guest's memory, nothing is done.
    pub count: u32,
    /// The pages.
    pub runs: [Run; MAX_RUNS],
}
