//! A virtio vsock device whose host side is Unix sockets, as in Firecracker.
//!
//! A host program reaches a guest's port by connecting to a listener and sending `CONNECT <port>`.
//! A guest reaches the host's port through the Unix socket `<uds_path>_<port>`.
//!
//! ```no_run
//! use std::os::unix::net::UnixListener;
//! use khv_vsock::{Config, Vsock};
//!
//! let mut device = Vsock::new(Config::new(3, "vm.vsock"))?;
//! device.accept_from(UnixListener::bind("vm.vsock")?)?;
//! // `device` is a `khv_transport::Device`.
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! One thread does everything. `switch` routes each packet to its `link`, which moves the payload
//! to or from a `socket` as the `connection`, a pure state machine, allows.

mod backlog;
mod connection;
mod device;
mod greeting;
mod ledger;
mod linger;
mod link;
mod packet;
mod recovery;
mod routes;
mod socket;
mod switch;

pub use device::Vsock;
pub use khv_client::{Error, ErrorKind};
pub use khv_options::library::vsock::Config;
pub use ledger::Stats;
