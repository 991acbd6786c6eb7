//! The module's interface: one structure for each ioctl.
//!
//! `/dev/khv` manages harts and guests. `/dev/khvN` exists while guest N does, and reaches that
//! guest only: a daemon needs nothing else. Polling it gives `POLLIN` when the guest's state or a
//! slot's holder has changed since this file's last [`Status`], and `POLLHUP` once the guest is
//! destroyed. From then on its mappings raise `SIGBUS`.

use crate::refusal::Refusal;
use crate::{MAX_CLUSTERS, MAX_HARTS, MAX_RANGES, MAX_SLOTS};

/// `mmap` offset in `/dev/khvN` of the guest's memory. Seeking to the end gives its size.
pub const MAP_MEMORY: u64 = 0;
/// `mmap` offset of the guest page. Read-only.
pub const MAP_GUEST_PAGE: u64 = 0x1_0000_0000_0000;
/// `mmap` offset of the log ring. Read-only.
pub const MAP_LOG: u64 = 0x1_0000_0004_0000;
/// `mmap` offset of slot 0's pages. A file can map only the slot that it holds.
pub const MAP_SLOTS: u64 = 0x1_0000_0008_0000;

/// Longest note, in bytes.
pub const NOTE_SIZE: u32 = 0x1_0000;
/// Size of a device's identity, with its closing NUL.
pub const IDENTITY_SIZE: usize = 256;

/// `/dev/khv`: describes the board. Works even where no guest can be run.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Info {
    /// Out: why no guest can be run, or zeros. Of the rest, only `abi_version` is then valid.
    pub problem: Refusal,
    /// Out: the module's ABI version.
    pub abi_version: u32,
    /// Out: PMP entries that a partition can use.
    pub pmp_entries: u32,
    /// Out: 1 if the board has a doorbell, 0 if the module polls.
    pub doorbell: u32,
    /// Out: bit N is set if guest N exists.
    pub guests: u32,
    /// Out: address of the device window in every bare-metal guest.
    pub window_base: u64,
    /// Out: size of the pool.
    pub pool_size: u64,
    /// Out: bytes of the pool that are free.
    pub pool_free: u64,
    /// Out: size of the largest free range.
    pub largest_free: u64,
}

/// Where one hart is.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct HartInfo {
    /// A `HART_` constant.
    pub place: u32,
    /// The guest that it runs, or 0.
    pub runs: u32,
    /// The guest that it is reserved for, or 0.
    pub reserved_for: u32,
    /// The root's CPU number for it, or -1.
    pub cpu: i32,
}

/// `/dev/khv`: lists the harts.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Harts {
    /// Out: indexed by hart ID.
    pub harts: [HartInfo; MAX_HARTS],
}

/// `/dev/khv`: moves harts between the root and the pool until this many are spare.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct SetPool {
    /// Out.
    pub refusal: Refusal,
    /// Harts that are to be parked and reserved for no guest.
    pub spare: u64,
}

/// Flag of [`Create`]: the memory must start at `memory_base`.
pub const CREATE_FIXED_BASE: u32 = 1;
/// Flag of [`Create`]: while the guest runs, the root reaches only its shared memory, and cannot
/// stop it, take its harts or reset the machine.
pub const CREATE_SEALED: u32 = 2;

/// `/dev/khv`: makes a guest with zeroed memory and reserved harts, spare ones before the root's.
///
/// Closing the file before [`Commit`] destroys the guest again.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Create {
    /// Out.
    pub refusal: Refusal,
    /// The guest's number, or 0 for the lowest free one. Out: the number.
    pub guest: u32,
    /// `CREATE_` flags.
    pub flags: u32,
    /// Harts to reserve. Ignored if `hart_ids` is given.
    pub min_harts: u32,
    /// Most harts that the guest may run at once.
    pub max_harts: u32,
    /// Exactly which harts to reserve, or 0.
    pub hart_ids: u64,
    /// With [`CREATE_FIXED_BASE`], where the memory starts. Out: where it does.
    pub memory_base: u64,
    /// A multiple of `MEMORY_GRAIN`.
    pub memory_size: u64,
    /// The cluster of a VM guest, or 0 for a bare-metal guest.
    pub cluster: u64,
    /// For a VM guest: the part of its memory that the cluster always keeps for it, which is also
    /// its first allowance; it gets frames as it first touches its pages. With 0 there is no such
    /// part, and it starts with all its memory.
    pub min_memory: u64,
    /// For a sealed guest: how much at the end of its memory it shares with the root, for I/O. A
    /// multiple of `MEMORY_GRAIN`, which may be 0.
    pub shared_size: u64,
}

/// `/dev/khv`: stores the tools' note on a guest, and makes a new guest last.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Commit {
    /// Out.
    pub refusal: Refusal,
    /// The guest.
    pub guest: u32,
    /// Length of the note, which replaces any earlier one. The module does not look inside.
    pub length: u32,
    /// Address of the note.
    pub note: u64,
}

/// `/dev/khv`: reads a guest's note.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct ReadNote {
    /// Out.
    pub refusal: Refusal,
    /// The guest.
    pub guest: u32,
    /// Size of the buffer. Out: length of the note.
    pub length: u32,
    /// Address of the buffer.
    pub note: u64,
}

/// `/dev/khv`: readies a guest that does not run for loading. Waits for its daemons to reset their
/// devices, so that no late I/O lands in the new image, and empties the slots that have no daemon.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Prepare {
    /// Out.
    pub refusal: Refusal,
    /// The guest.
    pub guest: u32,
    /// Must be 0.
    pub flags: u32,
}

/// `/dev/khv`: starts a guest's hart 0 in S-mode, with `a0` = 0 and `a1` = `argument`.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Start {
    /// Out.
    pub refusal: Refusal,
    /// The guest.
    pub guest: u32,
    /// Must be 0.
    pub flags: u32,
    /// Address of the first instruction.
    pub entry: u64,
    /// By convention, the address of the device tree.
    pub argument: u64,
}

/// Flag of [`Stop`]: take the harts away, and wait until they have left.
pub const STOP_FLAG_FORCE: u32 = 1;

/// `/dev/khv`: presses a guest's power button, or forces it to stop. Succeeds if it does not run.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Stop {
    /// Out.
    pub refusal: Refusal,
    /// The guest.
    pub guest: u32,
    /// 0 or [`STOP_FLAG_FORCE`].
    pub flags: u32,
}

/// `/dev/khv`: stops a guest by force, hangs up on its daemons, scrubs its memory, and returns its
/// harts to where they came from.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Destroy {
    /// Out.
    pub refusal: Refusal,
    /// The guest.
    pub guest: u32,
    /// Out: 1 if something still refers to its pages. They return to the pool when that ends.
    pub lingers: u32,
}

/// `/dev/khv`: changes a guest's limits, also while it runs.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Resize {
    /// Out.
    pub refusal: Refusal,
    /// The guest.
    pub guest: u32,
    /// Must be 0.
    pub flags: u32,
    /// Harts to keep reserved.
    pub min_harts: u32,
    /// Most harts that the guest may run at once.
    pub max_harts: u32,
}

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
    /// Out: how much at the end of its memory daemons may map: all of it, unless it is sealed. While
    /// a sealed guest runs, the rest raises `SIGBUS`.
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

/// `/dev/khvN`: ties an eventfd to the slot that this file holds, in place of any earlier one.
///
/// A new notify or control eventfd is signalled at once if its bit is already in the FIFO.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Bind {
    /// A `BIND_` constant.
    pub what: u32,
    /// A queue or a bit, by `what`; else 0.
    pub index: u32,
    /// The eventfd.
    pub fd: i32,
}

/// Size of a cluster's name, with its closing NUL.
pub const CLUSTER_NAME_SIZE: usize = 40;

/// A range of physical addresses.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Range {
    /// The first address.
    pub base: u64,
    /// The size, or 0 for no range.
    pub size: u64,
}

/// `/dev/khv`: makes a cluster, from one range of the pool if one is large enough, else from several.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct CreateCluster {
    /// Out.
    pub refusal: Refusal,
    /// Out: the cluster's number.
    pub cluster: u64,
    /// A multiple of `MEMORY_GRAIN`.
    pub size: u64,
    /// Its name.
    pub name: [u8; CLUSTER_NAME_SIZE],
}

/// `/dev/khv`: scrubs a cluster that has no guest, and returns its memory to the pool.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct DestroyCluster {
    /// Out.
    pub refusal: Refusal,
    /// The cluster.
    pub cluster: u64,
}

/// One cluster. Sizes are in bytes.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct ClusterInfo {
    /// Its name, or zeros if there is no such cluster.
    pub name: [u8; CLUSTER_NAME_SIZE],
    /// Its memory.
    pub ranges: [Range; MAX_RANGES],
    /// What is set aside for the hypervisor's code, stacks and tables.
    pub hypervisor: u64,
    /// What backs no guest's page.
    pub free: u64,
    /// What is part of no guest's allowance.
    pub unpromised: u64,
}

/// `/dev/khv`: lists the clusters.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Clusters {
    /// Out: cluster N is at N - 1.
    pub clusters: [ClusterInfo; MAX_CLUSTERS],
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

/// Most ranges of registers that a device can have.
pub const DEVICE_RANGES: usize = 6;
/// Size of a device's name, with its closing NUL.
pub const DEVICE_NAME_SIZE: usize = 64;
/// Flag of [`AddDevice`]: refuse the device unless its DMA can be fenced. If it can, it is anyway.
pub const DEVICE_NEEDS_FENCE: u32 = 1;

/// `/dev/khv`: unbinds the root's driver from a device, and gives the device to a guest that is not
/// committed yet. The driver gets it back when the guest is destroyed. If this fails after the
/// device was found free, the guest can no longer be committed.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct AddDevice {
    /// Out.
    pub refusal: Refusal,
    /// The guest.
    pub guest: u32,
    /// [`DEVICE_NEEDS_FENCE`], or 0.
    pub flags: u32,
    /// The device's name in `/sys/bus/platform/devices` or `/sys/bus/pci/devices`.
    pub name: [u8; DEVICE_NAME_SIZE],
    /// Out: the source of its first interrupt in the guest's PLIC, or 0.
    pub source: u64,
    /// Out: its registers, by `reg` entry or BAR. The guest has them at the same addresses, rounded
    /// out to pages.
    pub ranges: [Range; DEVICE_RANGES],
}

/// The number for [`Info`].
pub const IOCTL_INFO: u32 = 0xC040_BB00;
/// The number for [`Harts`].
pub const IOCTL_HARTS: u32 = 0xC400_BB01;
/// The number for [`SetPool`].
pub const IOCTL_SET_POOL: u32 = 0xC018_BB02;
/// The number for [`Create`].
pub const IOCTL_CREATE: u32 = 0xC050_BB03;
/// The number for [`Commit`].
pub const IOCTL_COMMIT: u32 = 0xC020_BB04;
/// The number for [`ReadNote`].
pub const IOCTL_READ_NOTE: u32 = 0xC020_BB05;
/// The number for [`Prepare`].
pub const IOCTL_PREPARE: u32 = 0xC018_BB06;
/// The number for [`Start`].
pub const IOCTL_START: u32 = 0xC028_BB07;
/// The number for [`Stop`].
pub const IOCTL_STOP: u32 = 0xC018_BB08;
/// The number for [`Destroy`].
pub const IOCTL_DESTROY: u32 = 0xC018_BB09;
/// The number for [`Resize`].
pub const IOCTL_RESIZE: u32 = 0xC020_BB0A;
/// The number for [`CreateCluster`].
pub const IOCTL_CREATE_CLUSTER: u32 = 0xC048_BB0B;
/// The number for [`DestroyCluster`].
pub const IOCTL_DESTROY_CLUSTER: u32 = 0xC018_BB0C;
/// The number for [`Clusters`].
pub const IOCTL_CLUSTERS: u32 = 0xC300_BB0D;
/// The number for [`AddDevice`].
pub const IOCTL_ADD_DEVICE: u32 = 0xC0C0_BB0E;
/// The number for [`Status`].
pub const IOCTL_STATUS: u32 = 0xD278_BB20;
/// The number for [`Attach`].
pub const IOCTL_ATTACH: u32 = 0xC118_BB21;
/// The number for [`Bind`].
pub const IOCTL_BIND: u32 = 0xC00C_BB22;
/// The number for [`Usage`].
pub const IOCTL_USAGE: u32 = 0xC038_BB23;
/// The number for [`Allow`].
pub const IOCTL_ALLOW: u32 = 0xC018_BB24;
/// The number for [`MovePages`].
pub const IOCTL_MOVE_PAGES: u32 = 0xC818_BB25;

mod sealed {
    pub trait Sealed {}
}

/// The argument of an ioctl. Its default is all zeros.
pub trait Request: Default + sealed::Sealed {
    /// The ioctl's number.
    const NUMBER: u32;
}

/// A request that holds no address, so that the kernel touches only the structure itself.
pub trait Plain: Request {}

macro_rules! requests {
    ($($name:ident = $number:ident $(: $plain:ident)?,)*) => {$(
        impl Default for $name {
            fn default() -> Self {
                // SAFETY: the structure holds only integers.
                unsafe { core::mem::zeroed() }
            }
        }
        impl sealed::Sealed for $name {}
        impl Request for $name {
            const NUMBER: u32 = $number;
        }
        $(impl $plain for $name {})?
        // The module copies as many bytes as the number says.
        const _: () = assert!(($number >> 16 & 0x3fff) as usize == size_of::<$name>());
    )*};
}

requests! {
    Info = IOCTL_INFO: Plain,
    Harts = IOCTL_HARTS: Plain,
    SetPool = IOCTL_SET_POOL: Plain,
    Create = IOCTL_CREATE: Plain,
    Commit = IOCTL_COMMIT,
    ReadNote = IOCTL_READ_NOTE,
    Prepare = IOCTL_PREPARE: Plain,
    Start = IOCTL_START: Plain,
    Stop = IOCTL_STOP: Plain,
    Destroy = IOCTL_DESTROY: Plain,
    Resize = IOCTL_RESIZE: Plain,
    Status = IOCTL_STATUS: Plain,
    Attach = IOCTL_ATTACH: Plain,
    Bind = IOCTL_BIND: Plain,
    CreateCluster = IOCTL_CREATE_CLUSTER: Plain,
    DestroyCluster = IOCTL_DESTROY_CLUSTER: Plain,
    Clusters = IOCTL_CLUSTERS: Plain,
    AddDevice = IOCTL_ADD_DEVICE: Plain,
    Usage = IOCTL_USAGE: Plain,
    Allow = IOCTL_ALLOW: Plain,
    MovePages = IOCTL_MOVE_PAGES: Plain,
}

/// Makes an ioctl. The module writes `request` back whether or not it succeeds.
#[cfg(feature = "std")]
pub fn call<R: Plain>(file: impl std::os::fd::AsFd, request: &mut R) -> std::io::Result<()> {
    // SAFETY: a plain request holds no address.
    unsafe { call_unchecked(file, request) }
}

/// Makes any ioctl, as [`call`] does.
///
/// # Safety
///
/// An address in `request` must be valid for the length beside it.
#[cfg(feature = "std")]
pub unsafe fn call_unchecked<R: Request>(
    file: impl std::os::fd::AsFd,
    request: &mut R,
) -> std::io::Result<()> {
    use std::os::fd::AsRawFd;

    // SAFETY: the number encodes the size of `R`, for which any bytes are valid.
    match unsafe { libc::ioctl(file.as_fd().as_raw_fd(), R::NUMBER as _, request as *mut R) } {
        -1 => Err(std::io::Error::last_os_error()),
        _ => Ok(()),
    }
}
