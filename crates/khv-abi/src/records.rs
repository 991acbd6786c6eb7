//! What the module knows of a guest and the firmware does not.
//!
//! It lies in the guest's block of the control region, so it outlasts a kexec of the root, and the
//! module of the next kernel reads it. That module may be of another release.

use crate::MAX_SLOTS;
use crate::channel::CHANNEL_NAME_SIZE;
use crate::ioctl::{IDENTITY_SIZE, MAX_BREAKPOINTS, NOTE_SIZE, Range};

/// The form of [`Records`] that this release writes. A module that finds a later one leaves every
/// guest alone, and refuses requests with `REFUSED_LATER_RECORDS`.
///
/// Version 0 has the same fields: its module left `version` as zeroed padding. A field that can
/// start as zero is added at the end, and needs no new version.
pub const RECORDS_VERSION: u32 = 1;

/// The form of the JSON that `khv` stores as a guest's note, in its field `version`. A note
/// without that field has version 0, and lacks only fields that may be absent.
pub const NOTE_VERSION: u32 = 1;

/// The module's records of one guest, at `BLOCK_RECORDS`.
#[repr(C)]
#[derive(Debug)]
pub struct Records {
    /// The guest's address of its memory.
    pub memory_base: u64,
    /// The size of that.
    pub memory_size: u64,
    /// How much of it the root is shut out of, if the guest is sealed.
    pub private_size: u64,
    /// The harts that were taken from the root for this guest.
    pub root_ids: u64,
    /// How many harts the root is still owed.
    pub from_root: u32,
    /// [`RECORDS_VERSION`].
    pub version: u32,
    /// How often the guest has been started.
    pub starts: u64,
    /// Most harts that it may run at once.
    pub max_harts: u32,
    /// `LIMIT_` flags.
    pub limit_flags: u32,
    /// Its cluster, or 0.
    pub cluster: u32,
    /// How much of `note` counts.
    pub note_length: u32,
    /// 1 once its creator has committed it.
    pub committed: u8,
    /// 1 if it owns a device whose DMA is fenced in.
    pub fences_dma: u8,
    /// What each slot's daemon calls its device.
    pub identities: [[u8; IDENTITY_SIZE]; MAX_SLOTS],
    /// The tools' note.
    pub note: [u8; NOTE_SIZE as usize],
    /// What `private_size` would be, if the guest was made with its seal off.
    pub unsealed_size: u64,
    /// 1 while it has a debugger.
    pub debugged: u8,
    /// 1 if that debugger catches `ebreak`.
    pub catch_breaks: u8,
    /// How many of `undo` count.
    pub undo_count: u32,
    /// That debugger's breakpoints, as it gave them.
    pub undo: [u64; MAX_BREAKPOINTS],
    /// How many devices have come into its slots.
    pub arrivals: u32,
    /// 1 if Linux's own IOMMU driver fences one of its devices, which ends with that kernel.
    pub fenced_by_linux: u8,
}

/// The module's record of one channel, at `CHANNEL_RECORDS`. It counts if the firmware has the channel.
#[repr(C)]
#[derive(Debug)]
pub struct ChannelRecord {
    /// Its name.
    pub name: [u8; CHANNEL_NAME_SIZE],
    /// Its memory.
    pub memory: Range,
}

// Where version 0 has them.
const _: () = {
    use core::mem::offset_of;

    use crate::pages::{BLOCK_HELD, BLOCK_RECORDS};

    assert!(offset_of!(Records, starts) == 40 && offset_of!(Records, committed) == 64);
    assert!(offset_of!(Records, note) == 4162);
    assert!(size_of::<Records>() as u64 <= BLOCK_HELD - BLOCK_RECORDS);
};
