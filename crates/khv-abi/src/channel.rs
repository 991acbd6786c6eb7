//! Channels: shared memory with a doorbell for each member. They need `FEATURE_CHANNELS`.
//!
//! A member's number is its guest's, or 0 for the root. A set of members has bit N for member N.
//! Each member has registers of 32 bits. A guest's are at `WINDOW_CHANNELS`.

/// Channels are numbered from 0, below this.
pub const MAX_CHANNELS: usize = 32;
/// Channels of one guest. It numbers its own from 0, in the order in which it joined them.
pub const MAX_GUEST_CHANNELS: usize = 8;
/// The root, and each guest.
pub const MAX_MEMBERS: usize = 17;
/// A channel's size is a multiple of this.
pub const CHANNEL_GRAIN: u64 = 0x1000;
/// Size of a channel's name, with its closing NUL.
pub const CHANNEL_NAME_SIZE: usize = 40;

/// Read: the reader's own number.
pub const CHANNEL_MEMBER: u32 = 0x00;
/// Write: rings this set of members, after all of the writer's earlier stores.
pub const CHANNEL_RING: u32 = 0x04;
/// Read: the members that have rung since the last read, and [`CHANNEL_CHANGED`]. Until this is
/// read, a further ring by the same member raises no interrupt. The read withdraws an interrupt that
/// has not been claimed, except in a guest that uses the PLIC's mirror.
pub const CHANNEL_TAKE: u32 = 0x08;
/// Write: these bits of [`CHANNEL_TAKE`] raise no interrupt, and wait there until they are unmasked.
pub const CHANNEL_MASK: u32 = 0x0c;
/// Read: the `PEER_` bits of member 0. The other members' follow.
pub const CHANNEL_PEERS: u32 = 0x40;

/// Bit of [`CHANNEL_TAKE`]: another member has joined, started, stopped or left.
pub const CHANNEL_CHANGED: u32 = 0x8000_0000;

/// It is a member.
pub const PEER_MEMBER: u32 = 1;
/// It runs. The root always counts as running.
pub const PEER_RUNNING: u32 = 2;
/// Its last run ended in a crash. This stays until a guest with its number starts as a member.
pub const PEER_CRASHED: u32 = 4;
/// It cannot write to the memory.
pub const PEER_READ_ONLY: u32 = 8;
/// The bits from this one on count its starts, so that a quick restart shows.
pub const PEER_STARTS_SHIFT: u32 = 8;

const _: () = assert!(MAX_MEMBERS == crate::MAX_GUESTS as usize + 1);
