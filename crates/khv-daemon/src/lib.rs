//! Turns a [`khv_transport::Device`] into a program that serves KHV guests and vhost-user frontends.
//!
//! ```no_run
//! # use std::{process::ExitCode, sync::Arc};
//! # fn open_device() -> khv_daemon::Result<Arc<dyn khv_transport::Device>> { unimplemented!() }
//! use khv_daemon::{Daemon, Flags, json};
//!
//! #[derive(clap::Parser)]
//! #[command(name = "my-device", version)]
//! struct Arguments {
//!     #[command(flatten)]
//!     daemon: Flags,
//! }
//!
//! fn main() -> ExitCode {
//!     khv_daemon::main("rng", &[], |arguments: Arguments| {
//!         let device = open_device()?;
//!         Daemon::new(arguments.daemon, "my-device")?
//!             .stats(|| json!({ "colour": "green" }))
//!             .serve(device)
//!     })
//! }
//! ```
//!
//! [`Daemon::serve`] closes the [`Sandbox`]. Open every file and start every child process before
//! it, and start no thread. `examples/dice.rs` is a whole daemon.
//!
//! [`Error`] can hold any error of yours. If that is a [`khv_client::Error`], or was caused by one,
//! its remedy is printed on a line of its own.

mod control;
mod daemon;
mod frontends;
mod frozen;
mod hosting;
mod log;
mod own_file;
mod program;
mod realtime;
mod report;
mod sandbox;
mod signals;
mod socket;
mod systemd;

pub use anyhow::{Error, Result, anyhow, bail};
pub use daemon::Daemon;
pub use frontends::inherited;
pub use hosting::Member;
pub use khv_options::Flags;
pub use own_file::open_own_file;
pub use program::main;
pub use sandbox::{Dialer, Sandbox};
pub use serde_json::{Value, json};
pub use signals::is_told_to_exit;
pub use socket::{
    accept, link, listen, listen_privately, listen_seqpacket, remove_at_exit_if_empty,
};
