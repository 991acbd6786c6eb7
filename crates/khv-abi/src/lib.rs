//! What KHV's firmware, kernel module, tools and guests agree on.
//!
//! This crate is the one source: the C header is generated from it, with `KHV_` before each name.
//! `docs/abi.md` says who may make each call, and how it can fail.

#![cfg_attr(not(feature = "std"), no_std)]

pub mod channel;
pub mod ioctl;
pub mod pages;
pub mod records;
pub mod refusal;
pub mod sbi;
pub mod traits;
pub mod virt;
pub mod vm;
pub mod window;

/// Changes only when something is taken away or gets another meaning. What is added gets a
/// `FEATURE_` bit, so that firmware, module and tools of different releases work together.
pub const ABI_VERSION: u32 = 1;

/// The module can make clusters and VM guests.
pub const FEATURE_VM_GUESTS: u64 = 1;
/// The module can give a guest the root's devices.
pub const FEATURE_PASS_THROUGH: u64 = 2;
/// The firmware counts `GuestPage::calls`.
pub const FEATURE_CALL_COUNT: u64 = 4;
/// A guest's PLIC has sources up to `SOURCE_LAST`, not only to `SOURCE_LAST_NARROW`.
pub const FEATURE_WIDE_PLIC: u64 = 8;
/// Guests have [`traits`], a clock, a 16550 in the firmware, and a `HartRecord` for each hart.
pub const FEATURE_TRAITS: u64 = 16;
/// The firmware tells the root its `Layout`, fences aliases of memory, and can ring by an IPI.
pub const FEATURE_LAYOUT: u64 = 32;
/// The firmware and the module have [channels](channel).
pub const FEATURE_CHANNELS: u64 = 64;
/// The firmware and the module can hold a guest's harts, for a pause or a debugger.
pub const FEATURE_DEBUGGING: u64 = 128;
/// The firmware and the module can give a guest a watchdog.
pub const FEATURE_WATCHDOG: u64 = 256;
/// The firmware and the module can give a guest a PCI bus, and tell it when its slots change.
pub const FEATURE_PCI: u64 = 512;
/// The firmware and the module can give a guest its harts' interrupt files, on a board with IMSICs.
pub const FEATURE_IMSIC: u64 = 1024;
/// The features of a module that does not know the `Features` request.
pub const FEATURES_UNASKED: u64 = 3;

/// `KHV-POOL`. In the firmware's image, the 64 bits after these give the size of the pool that it
/// sets aside where its device tree has none.
pub const POOL_SETTING: u64 = 0x4c4f_4f50_2d56_484b;
/// That setting as it is built: a quarter of the board's memory.
pub const POOL_BY_DEFAULT: u64 = 1;

/// Guests are numbered from 1 to this.
pub const MAX_GUESTS: u32 = 16;
/// Clusters are numbered from 1 to this.
pub const MAX_CLUSTERS: usize = 4;
/// Separate ranges of the pool in one cluster.
pub const MAX_RANGES: usize = 8;
/// Device slots of one guest, numbered from 0.
pub const MAX_SLOTS: usize = 16;
/// Queues of one device.
pub const MAX_QUEUES: u32 = 32;
/// Only harts with an ID below this can be lent. Sets of harts are masks of their IDs.
pub const MAX_HARTS: usize = 64;
/// A guest numbers its own harts from 0, below this, whichever of the board's harts run them.
pub const MAX_GUEST_HARTS: u32 = 32;
/// Guest memory starts and ends at a multiple of this.
pub const MEMORY_GRAIN: u64 = 0x20_0000;

/// There is no such guest.
pub const STATE_NONE: u32 = 0;
/// The guest has its memory and harts, and has never run.
pub const STATE_CREATED: u32 = 1;
/// At least one of the guest's harts runs.
pub const STATE_RUNNING: u32 = 2;
/// The guest's harts are on their way out.
pub const STATE_STOPPING: u32 = 3;
/// The guest ran and runs no more. It can be started again.
pub const STATE_STOPPED: u32 = 4;
/// Module only: the guest's creator has not committed it yet.
pub const STATE_CREATING: u32 = 5;

/// The guest has not stopped.
pub const STOP_NONE: u32 = 0;
/// The guest powered off, or stopped its last hart.
pub const STOP_POWER_OFF: u32 = 1;
/// The guest asked for a cold reboot.
pub const STOP_REBOOT: u32 = 2;
/// The guest reported a system failure, asked for a warm reboot (as Linux does on a panic under
/// `panic=-1 reboot=panic_warm`), took a trap with no handler that it could run, or did not pet its
/// watchdog.
pub const STOP_CRASH: u32 = 3;
/// The root stopped the guest.
pub const STOP_FORCED: u32 = 4;
