//! KHV's channels: shared memory with a doorbell for each member. `docs/channels.md` introduces them.
//!
//! A Linux program, in the root or in a guest, opens a `Channel`. A bare-metal program gets its own
//! from khv-guest. Both give a [`Region`], in which a [`Sender`] and a [`Receiver`] keep a queue.

#![cfg_attr(not(feature = "linux"), no_std)]

#[cfg(feature = "linux")]
mod linux;
mod members;
mod queue;
mod region;

#[cfg(feature = "linux")]
pub use linux::Channel;
pub use members::{Doorbell, Members, Peer, Rung};
pub use queue::{Error, Message, Receiver, Sender};
pub use region::Region;
pub use zerocopy;
