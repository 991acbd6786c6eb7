//! The settings and limits that a device's library shares with its command line.

pub mod balloon;
pub mod console;
pub mod disk;
pub mod net;
pub mod vsock;

/// The heading of the flags that are no keys of guest.toml.
#[cfg(feature = "clap")]
pub const BY_HAND: &str = "Only on the command line";
