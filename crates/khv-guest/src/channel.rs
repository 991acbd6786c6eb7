//! Channels: memory that the guest shares with other guests and the root. See `docs/channels.md`.
//!
//! Nothing here waits, and nothing needs the root.

use core::ops::Range;

use khv_abi::channel::*;
use khv_abi::window::{SOURCE_CHANNELS, WINDOW_CHANNELS, WINDOW_SLOT_SIZE};
pub use khv_channel::{
    Doorbell, Error, Members, Message, Peer, Receiver, Region, Rung, Sender, zerocopy,
};

use crate::machine::{is_compatible, range, source};
use crate::{Machine, io};

/// A channel that the guest is a member of, by `--channel`.
#[derive(Clone, Copy, Debug)]
pub struct Channel {
    index: u32,
    region: Region<'static>,
}

impl Channel {
    /// The guest's channel with this name.
    pub fn find(machine: &Machine, name: &str) -> Option<Self> {
        let mut nodes = machine.fdt().all_nodes();
        let node = nodes.find(|node| {
            is_compatible(*node, "khv,channel")
                && node.property("label").and_then(|it| it.as_str()) == Some(name)
        })?;
        let Range { start, end } = range(node)?;
        // SAFETY: the memory is open to the guest for as long as it runs, and is used only through
        // atomics.
        let words = unsafe { core::slice::from_raw_parts(start as *const _, (end - start) / 8) };
        Some(Self {
            index: source(node)?.checked_sub(SOURCE_CHANNELS)?,
            region: Region::new(words, node.property("read-only").is_none()),
        })
    }

    /// All of its memory.
    pub fn region(&self) -> Region<'static> {
        self.region
    }

    /// Its source in the [`Plic`](crate::Plic). A guest that leaves that disabled is never interrupted.
    pub fn source(&self) -> u32 {
        SOURCE_CHANNELS + self.index
    }

    /// The guest's own number among the members.
    pub fn member(&self) -> u32 {
        self.read(CHANNEL_MEMBER)
    }

    /// What has happened since the last call. A member that has rung interrupts again only after this.
    ///
    /// It also withdraws the channel's interrupt, so a loop with no handler need not claim that.
    pub fn take(&self) -> Rung {
        Rung::from_bits(self.read(CHANNEL_TAKE))
    }

    /// Has these members' rings, and with `changes` the news of peers, wait until they are unmasked.
    pub fn mask(&self, members: Members, changes: bool) {
        self.write(
            CHANNEL_MASK,
            Rung {
                members,
                changed: changes,
            }
            .to_bits(),
        );
    }

    /// What the firmware says of a member.
    pub fn peer(&self, member: u32) -> Peer {
        let exists = member < MAX_MEMBERS as u32;
        Peer::from_bits(if exists {
            self.read(CHANNEL_PEERS + 4 * member)
        } else {
            0
        })
    }

    fn register(&self, offset: u32) -> u32 {
        WINDOW_CHANNELS + self.index * WINDOW_SLOT_SIZE + offset
    }

    fn read(&self, offset: u32) -> u32 {
        io::read(self.register(offset), 4).expect("the guest is no member of a channel in its tree")
    }

    fn write(&self, offset: u32, value: u32) {
        // SAFETY: these registers reach no memory.
        unsafe { io::write(self.register(offset), 4, value) }
            .expect("the guest is no member of a channel in its tree")
    }
}

impl Doorbell for Channel {
    fn ring(&self, members: Members) {
        self.write(CHANNEL_RING, members.0);
    }
}
