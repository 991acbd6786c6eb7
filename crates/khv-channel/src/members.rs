//! A channel's members. Each has its guest's number, and the root has 0.

use khv_abi::channel::*;

/// A set of members.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Members(pub u32);

impl Members {
    /// Nobody.
    pub const NONE: Self = Self(0);
    /// Everybody.
    pub const ALL: Self = Self((1 << MAX_MEMBERS) - 1);

    /// The member with this number, or nobody if there can be none.
    pub fn only(member: u32) -> Self {
        Self(1u32.checked_shl(member).unwrap_or(0) & Self::ALL.0)
    }

    /// Whether this member is among them.
    pub fn contains(self, member: u32) -> bool {
        self.0 & Self::only(member).0 != 0
    }
}

/// What has happened since a member last asked.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Rung {
    /// Those who have rung, once or more.
    pub members: Members,
    /// Another member has joined, started, stopped or left.
    pub changed: bool,
}

impl Rung {
    /// Its bits in `CHANNEL_TAKE` and `CHANNEL_MASK`.
    pub fn to_bits(self) -> u32 {
        self.members.0 | if self.changed { CHANNEL_CHANGED } else { 0 }
    }

    /// Reads the register `CHANNEL_TAKE`.
    pub fn from_bits(bits: u32) -> Self {
        Self {
            members: Members(bits & Members::ALL.0),
            changed: bits & CHANNEL_CHANGED != 0,
        }
    }
}

/// What the firmware says of a member. No member can forge it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Peer {
    /// It has joined, and has not been destroyed since.
    pub is_member: bool,
    /// It runs. The root always counts as running.
    pub is_running: bool,
    /// Its last run ended in a crash, or by its watchdog.
    pub has_crashed: bool,
    /// It cannot write to the memory.
    pub is_read_only: bool,
    /// How often it has started, so that a quick restart shows.
    pub starts: u32,
}

impl Peer {
    /// Reads one of the registers at `CHANNEL_PEERS`.
    pub fn from_bits(bits: u32) -> Self {
        Self {
            is_member: bits & PEER_MEMBER != 0,
            is_running: bits & PEER_RUNNING != 0,
            has_crashed: bits & PEER_CRASHED != 0,
            is_read_only: bits & PEER_READ_ONLY != 0,
            starts: bits >> PEER_STARTS_SHIFT,
        }
    }
}

/// What a [`Sender`](crate::Sender) rings.
pub trait Doorbell {
    /// Interrupts these members, who then see all that the caller has stored. It never waits.
    fn ring(&self, members: Members);
}
