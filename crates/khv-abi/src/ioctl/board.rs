//! The requests of `/dev/khv`.

use crate::refusal::Refusal;
use crate::{MAX_CLUSTERS, MAX_HARTS, MAX_RANGES};

/// Longest note, in bytes.
pub const NOTE_SIZE: u32 = 0x1_0000;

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

/// `/dev/khv`: tells what the firmware and the module can do beyond the first release's ABI.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Features {
    /// Out: `FEATURE_` bits.
    pub bits: u64,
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
/// Flag of [`Create`], with `FEATURE_TRAITS`: daemons are told that they reach only `shared_size`,
/// as for a sealed guest, but nothing is sealed.
pub const CREATE_SEAL_OFF: u32 = 4;
/// The flags of [`Create`] hold the guest's `TRAIT_` bits from this bit on.
pub const CREATE_TRAITS_SHIFT: u32 = 16;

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
    /// `TRAIT_` bits.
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

/// Most ranges of registers that a device can have.
pub const DEVICE_RANGES: usize = 6;
/// Size of a device's name, with its closing NUL.
pub const DEVICE_NAME_SIZE: usize = 64;
/// Flag of [`AddDevice`]: refuse the device unless its DMA can be fenced. If it can, it is anyway.
pub const DEVICE_NEEDS_FENCE: u32 = 1;
/// Flag of [`AddDevice`], with `FEATURE_PCI`: a function that has MSI or MSI-X goes without its INTx,
/// if that cannot be had.
pub const DEVICE_MESSAGES_SUFFICE: u32 = 2;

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
    /// `DEVICE_` flags.
    pub flags: u32,
    /// The device's name in `/sys/bus/platform/devices` or `/sys/bus/pci/devices`.
    pub name: [u8; DEVICE_NAME_SIZE],
    /// Out: the source of its first interrupt in the guest's PLIC, or 0.
    pub source: u64,
    /// Out: its registers, by `reg` entry or BAR. The guest has them at the same addresses, rounded
    /// out to pages.
    pub ranges: [Range; DEVICE_RANGES],
}

/// `/dev/khv`: tells where the firmware has what. It works even if Linux has not reserved that memory.
/// Each list ends at its first empty range.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Layout {
    /// Out: the control region.
    pub control: Range,
    /// Out: the pool.
    pub pool: [Range; MAX_RANGES],
    /// Out, with `FEATURE_LAYOUT`: what the root cannot write while a sealed guest runs.
    pub guarded: [Range; MAX_RANGES],
    /// Out, with `FEATURE_LAYOUT`: the second views of memory, which are closed to the root.
    pub aliases: [Range; MAX_RANGES],
}

/// `/dev/khv`: accesses a physical address on the calling CPU, and tells only whether that faults.
/// It needs `CAP_SYS_RAWIO`.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Touch {
    /// Out.
    pub refusal: Refusal,
    /// A multiple of 4.
    pub address: u64,
    /// 1 to store a zero there, and 0 to load.
    pub store: u32,
    /// Out: 1 if the access faulted.
    pub faulted: u32,
}

/// Most clocks that a guest's device can have.
pub const DEVICE_CLOCKS: usize = 16;

/// `/dev/khv`: tells how fast a device's clocks run.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Clocks {
    /// Out.
    pub refusal: Refusal,
    /// As in [`AddDevice`].
    pub name: [u8; DEVICE_NAME_SIZE],
    /// Out: how many it has.
    pub count: u64,
    /// Out: in hertz, in the order of its node's `clocks`.
    pub rates: [u64; DEVICE_CLOCKS],
}

/// `/dev/khv`: gives a guest a watchdog from its next start on. It needs `FEATURE_WATCHDOG`.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct SetWatchdog {
    /// Out.
    pub refusal: Refusal,
    /// The guest.
    pub guest: u32,
    /// How long it waits for the next pet, or 0 for no watchdog.
    pub milliseconds: u32,
}
