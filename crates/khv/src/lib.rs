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

mod board;
pub mod cluster;
pub mod config;
pub mod doctor;
mod error;
mod guest;
pub mod harts;
mod lifecycle;
mod names;
mod passthrough;
mod pending;
mod record;
mod refusal;
pub mod run;
pub mod signals;
mod spec;
mod sys;

// Not part of the library: the command, the tests and the fuzz targets reach in here.
#[doc(hidden)]
pub mod cmdline;
#[doc(hidden)]
pub mod cpu;
#[doc(hidden)]
pub mod dump;
#[doc(hidden)]
pub mod image;
#[doc(hidden)]
pub mod service;
#[doc(hidden)]
pub mod tree;
#[doc(hidden)]
pub mod virtio;

pub use board::Board;
pub use error::{Context, Error, Result, note};
pub use guest::{Counters, Guest, LogReader, Slot, State, Stopped};
pub use lifecycle::Forced;
pub use names::{GuestRef, Name};
pub use passthrough::Owned;
pub use record::{Boot, Policy, Record};
pub use spec::Spec;
#[doc(hidden)]
pub use sys::poll;
