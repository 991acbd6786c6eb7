//! Creates, runs and inspects KHV guests: the library behind the `khv` command.
//!
//! The module is the only source of truth. What the tools know of a guest is a [`Record`] that the
//! module keeps with it, so there are no state files to go stale.
//!
//! ```no_run
//! use khv::{Board, Boot, Spec};
//!
//! let board = Board::open()?;
//! let guest = board.create(&Spec::new(Boot::new("/usr/share/khv/Image")))?;
//! guest.start(&board)?;
//! println!("{}", guest.wait(None)?);
//! guest.destroy(&board)?;
//! # Ok::<(), khv::Error>(())
//! ```

// Each uses only those before it: board, boot, guest, metrics, config, supervise, agent, bringup. The hidden ones are
// for the command, the tests and the fuzz targets, and change freely.
#[doc(hidden)]
pub mod agent;
#[doc(hidden)]
pub mod board;
#[doc(hidden)]
pub mod boot;
#[doc(hidden)]
pub mod bringup;
#[doc(hidden)]
pub mod config;
#[doc(hidden)]
pub mod guest;
#[doc(hidden)]
pub mod metrics;
#[doc(hidden)]
pub mod supervise;

#[doc(inline)]
pub use board::channels::{Channel, Joined, Member, Membership};
#[doc(inline)]
pub use board::{Board, Cluster};
#[doc(inline)]
pub use boot::{Boot, Interrupts, Profile, Transport};
#[doc(inline)]
pub use guest::{Backing, Counters, Forced, Guest, Log, Policy, Record, Spec};
pub use khv_client::{
    Context, Error, ErrorKind, GuestRef, Name, Result, Slot, SlotKind, SlotState, State, Stopped,
};
