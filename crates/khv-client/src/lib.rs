//! What every KHV program needs to talk to the others.
//!
//! | to | use |
//! |---|---|
//! | report or inspect a failure | [`Error`], [`ErrorKind`] |
//! | ask the kernel module | [`BoardNode`] for `/dev/khv`, [`GuestNode`] for `/dev/khvN` |
//! | ask a daemon | [`control`] |
//! | read a disk as it was at one instant | [`backup`] |
//! | find a socket, a name or a program | [`paths`] |
//!
//! ```no_run
//! use khv_client::{GuestNode, control, paths};
//!
//! let guest = GuestNode::open(1)?;
//! for slot in guest.slots()? {
//!     let stats = control::stats(&paths::control_socket(1, slot.slot))?;
//!     println!("{}: {} queues", slot.kind, stats.queues.len());
//! }
//! # Ok::<(), khv_client::Error>(())
//! ```

pub mod backup;
mod board;
pub mod control;
mod error;
mod guest;
pub mod handover;
mod names;
pub mod paths;
mod refusal;
pub mod service;
mod slot;
mod state;
#[doc(hidden)]
pub mod sys;
mod virtio;

pub use board::{BoardNode, Hart, Place};
pub use error::{Context, Error, ErrorKind, Result};
pub use guest::GuestNode;
pub use names::{GuestRef, Name};
pub use refusal::explain;
pub use slot::{Slot, SlotKind, SlotState};
pub use state::{State, Stopped};
pub use virtio::DeviceType;
