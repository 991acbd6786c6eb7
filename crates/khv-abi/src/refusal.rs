//! Why the firmware or the module refused a request.
//!
//! A refused SBI call returns one of these as its value, and a refused ioctl leaves one in its
//! [`Refusal`]. Nothing has changed then, except where the request's own description says so.

/// Filled in by the module when an ioctl fails.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Refusal {
    /// One of the `REFUSED_` constants, or 0 when `errno` says it all.
    pub reason: u64,
    /// The number that the reason names, if it names one.
    pub detail: u64,
}

/// The firmware has no KHV extension.
pub const REFUSED_NO_FIRMWARE: u64 = 1;
/// The firmware has another ABI version, given as the detail.
pub const REFUSED_ABI_VERSION: u64 = 2;
/// The device tree has no usable `khv,root` node with a control region and a pool.
pub const REFUSED_NO_POOL: u64 = 3;
/// The harts have no PMP that KHV can use.
pub const REFUSED_NO_PMP: u64 = 4;
/// An argument is out of range.
pub const REFUSED_ARGUMENT: u64 = 5;
/// The caller may not make this call.
pub const REFUSED_CALLER: u64 = 6;
/// There is no guest with this number.
pub const REFUSED_NO_GUEST: u64 = 7;
/// A guest with this number exists.
pub const REFUSED_GUEST_EXISTS: u64 = 8;
/// The guest's state, given as the detail, does not allow this.
pub const REFUSED_STATE: u64 = 9;
/// No free range of the pool is large enough. The detail is the largest, in bytes.
pub const REFUSED_NO_MEMORY: u64 = 10;
/// The range is not aligned, is not inside the pool, or is in use.
pub const REFUSED_RANGE: u64 = 11;
/// The partition's ranges would need more PMP entries than the harts have.
pub const REFUSED_PMP_ENTRIES: u64 = 12;
/// Too few harts are to be had. The detail is how many are.
pub const REFUSED_NO_HARTS: u64 = 13;
/// The hart named by the detail does not exist, or cannot run in S-mode.
pub const REFUSED_HART_UNUSABLE: u64 = 14;
/// The hart named by the detail runs a guest, or is reserved for one.
pub const REFUSED_HART_IN_USE: u64 = 15;
/// The hart named by the detail is the root's last.
pub const REFUSED_HART_LAST: u64 = 16;
/// The root could not offline or online the hart named by the detail.
pub const REFUSED_HART_HOTPLUG: u64 = 17;
/// The guest runs more harts than the new maximum. The detail is how many.
pub const REFUSED_HARTS_RUNNING: u64 = 18;
/// Every slot of the guest holds a device.
pub const REFUSED_NO_SLOT: u64 = 19;
/// A daemon, or I/O that a dead one left in flight, holds the slot named by the detail.
pub const REFUSED_SLOT_HELD: u64 = 20;
/// The slot named by the detail holds another device, which a running guest may be using.
pub const REFUSED_SLOT_OTHER: u64 = 21;
/// The daemon of the slot named by the detail has not reset its device since the guest stopped.
pub const REFUSED_SLOT_UNSETTLED: u64 = 22;
/// A destroyed guest with this number still has pages that a process or its I/O refers to.
pub const REFUSED_GUEST_LINGERS: u64 = 23;
/// The harts lack the H extension.
pub const REFUSED_NO_H: u64 = 24;
/// The kernel's firmware loader finds no `khv-hypervisor.bin` of this ABI version.
pub const REFUSED_NO_HYPERVISOR: u64 = 25;
/// There is no cluster with this number, or the guest is in none.
pub const REFUSED_NO_CLUSTER: u64 = 26;
/// A cluster has this name; or, with detail 0, there are as many as there can be.
pub const REFUSED_CLUSTER_EXISTS: u64 = 27;
/// The guest named by the detail lives in the cluster.
pub const REFUSED_CLUSTER_IN_USE: u64 = 28;
/// The cluster has promised too much to its other guests. The detail is what is left, in bytes.
pub const REFUSED_CLUSTER_FULL: u64 = 29;
/// The hypervisor's share of the cluster has no room for the tables of a guest this large.
pub const REFUSED_CLUSTER_TABLES: u64 = 30;
/// The guest is sealed, and runs.
pub const REFUSED_SEALED: u64 = 31;
/// The root's harts have too few PMP entries left to shut them out of this as well.
pub const REFUSED_ROOT_PMP: u64 = 32;
/// The root's bus has no device of this name.
pub const REFUSED_NO_DEVICE: u64 = 33;
/// The device, or a page of its registers, is in use: by the guest named by the detail, if not 0.
pub const REFUSED_DEVICE_OWNED: u64 = 34;
/// The firmware cannot take the interrupt named by the detail from the board's controller.
pub const REFUSED_NO_ROUTE: u64 = 35;
/// Another device uses the interrupt named by the detail.
pub const REFUSED_INTERRUPT_SHARED: u64 = 36;
/// Something of the root still refers to memory that sealing would shut it out of.
pub const REFUSED_PAGES_PINNED: u64 = 37;
/// The device tree has no `khv,guarded`, so no guest can be sealed.
pub const REFUSED_NO_SEALING: u64 = 38;
/// No IOMMU or IOPMP can confine the device's DMA to this guest.
pub const REFUSED_NO_FENCE: u64 = 39;
/// Detail of [`REFUSED_NO_FENCE`]: the device has no fence. A trusted guest could own it.
pub const NO_FENCE_FOUND: u64 = 0;
/// Detail of [`REFUSED_NO_FENCE`]: the device is behind an IOPMP, which cannot open this guest's
/// memory to it. Trusting the guest does not help.
pub const NO_FENCE_IN_IOPMP: u64 = 1;
/// The IOMMU's tables, or the IOPMP's domains, are all in use.
pub const REFUSED_FENCE_FULL: u64 = 40;
/// A VM guest cannot both own a device that does DMA and do without some of its pages.
pub const REFUSED_NOT_PINNED: u64 = 41;
/// The module was built without the feature whose `FEATURE_` bit is the detail.
pub const REFUSED_NOT_BUILT: u64 = 42;
/// A later module made a guest that still exists. The detail is the version of its records.
pub const REFUSED_LATER_RECORDS: u64 = 43;
/// The platform's code has locked PMP entries in a way that leaves KHV no safe use of the rest.
pub const REFUSED_PMP_LOCKED: u64 = 44;
/// Linux has not reserved the firmware's control region or pool. The detail is that region's address.
pub const REFUSED_NOT_RESERVED: u64 = 45;
/// The device cannot be reset, and may still hold orders of a guest that has run.
pub const REFUSED_NOT_RESET: u64 = 46;
/// There is no channel with this name.
pub const REFUSED_NO_CHANNEL: u64 = 47;
/// A channel has this name; or, with detail 0, there are as many as there can be.
pub const REFUSED_CHANNEL_EXISTS: u64 = 48;
/// The guest named by the detail is a member of the channel; or, with detail 0, a program has it open.
pub const REFUSED_CHANNEL_IN_USE: u64 = 49;
/// With this channel, the guest would need more PMP entries than the harts have. The detail is how
/// many. The firmware gives it in the upper half of its value.
pub const REFUSED_CHANNEL_ENTRIES: u64 = 50;
/// Another file is the guest's debugger.
pub const REFUSED_DEBUGGED: u64 = 51;
/// The guest cannot have interrupt files: its harts have none for its kind, or are not a fixed set.
pub const REFUSED_NO_FILES: u64 = 52;
/// The guest has its harts' interrupt files, so it keeps exactly those harts.
pub const REFUSED_HAS_FILES: u64 = 53;
