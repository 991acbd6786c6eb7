//! What KHV's host tests and benchmarks share.
//!
//! Nothing here uses khv-transport, so a mistake about virtio has to be made twice to go unseen.
//! Helpers panic, with the cause, where a test could only `unwrap`.
//!
//! ```no_run
//! use khv_rig::{Buffer, Frontend, Options, Process};
//! use std::process::Command;
//!
//! let mut daemon = Process::spawn(Command::new("khv-rng").args(["--socket-path", "rng.sock"]));
//! daemon.wait_for_socket("rng.sock");
//! let mut guest = Frontend::start("rng.sock", Options::default());
//! let buffer = guest.memory.alloc(64);
//! let written = guest.rings[0].request(&[Buffer::writable(buffer, 64)]);
//! let random = guest.memory.read_vec(buffer, written as usize);
//! ```

pub mod bench;
mod daemon;
mod frontend;
mod memory;
mod netns;
mod process;
mod qemu;
mod ring;
mod wait;

pub use daemon::Daemon;
pub use frontend::{Base, Frontend, Options};
pub use memory::Memory;
pub use netns::in_network_namespace;
pub use process::{Footprint, Process, sh};
pub use qemu::{Guest, Qemu};
pub use ring::{Buffer, Descriptor, Layout, Ring, Used};
pub use vhost;
pub use vhost::vhost_user::VhostUserProtocolFeatures as Protocol;
pub use wait::{DEADLINE, poll_for, wait_for, wait_until};

/// Feature bits that every device shares, as masks.
pub mod feature {
    /// `VHOST_F_LOG_ALL`
    pub const LOG_ALL: u64 = 1 << 26;
    /// `VIRTIO_F_INDIRECT_DESC`
    pub const INDIRECT_DESC: u64 = 1 << 28;
    /// `VIRTIO_F_EVENT_IDX`
    pub const EVENT_IDX: u64 = 1 << 29;
    /// `VHOST_USER_F_PROTOCOL_FEATURES`
    pub const PROTOCOL_FEATURES: u64 = 1 << 30;
    /// `VIRTIO_F_VERSION_1`
    pub const VERSION_1: u64 = 1 << 32;
}
