//! The requests about channels.
//!
//! A channel's file, `/dev/khv-channels/NAME`, is the same in the root and in a Linux guest. A shared
//! mapping of it gives the memory. Writing 32 bits rings that set of members. Reading 32 bits waits
//! for `CHANNEL_TAKE` to have any, and each open file gets them all.

use super::Range;
use crate::channel::{CHANNEL_NAME_SIZE, MAX_CHANNELS, MAX_MEMBERS};
use crate::refusal::Refusal;

/// `/dev/khv`: makes a channel of zeroed memory from the pool.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct CreateChannel {
    /// Out.
    pub refusal: Refusal,
    /// Its size, and a base that is a multiple of `MEMORY_GRAIN`, or 0 for any.
    pub memory: Range,
    /// A letter, and then letters, digits, `-`, `_` and `.`.
    pub name: [u8; CHANNEL_NAME_SIZE],
}

/// `/dev/khv`: zeroes a channel that no guest is a member of and no program has open, and frees it.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct DestroyChannel {
    /// Out.
    pub refusal: Refusal,
    /// The channel.
    pub name: [u8; CHANNEL_NAME_SIZE],
}

/// `/dev/khv`: makes a guest that is not committed yet a member, until it is destroyed.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct JoinChannel {
    /// Out.
    pub refusal: Refusal,
    /// The guest.
    pub guest: u32,
    /// 1 if it may only read the memory.
    pub read_only: u32,
    /// The channel.
    pub name: [u8; CHANNEL_NAME_SIZE],
    /// Out: the memory, as the guest addresses it.
    pub memory: Range,
}

/// One channel.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct ChannelInfo {
    /// Its name, or zeros if there is no such channel.
    pub name: [u8; CHANNEL_NAME_SIZE],
    /// Its memory.
    pub memory: Range,
    /// Each member's `PEER_` bits.
    pub peers: [u32; MAX_MEMBERS],
    /// The number of the member that asks.
    pub member: u32,
}

/// `/dev/khv`: lists the channels.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Channels {
    /// Out.
    pub channels: [ChannelInfo; MAX_CHANNELS],
}

/// A channel's file: describes the channel.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct DescribeChannel {
    /// Out.
    pub channel: ChannelInfo,
}

/// A channel's file: writes `CHANNEL_MASK`, for all files of this member until the last is closed.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct MaskChannel {
    /// The bits.
    pub mask: u32,
}
