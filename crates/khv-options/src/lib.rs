//! Every option of every device, each in one place.
//!
//! A device's `Options` is its daemon's command line. Its guest.toml keys, the checks of
//! `khv check`, its systemd unit and its table in the manual are all made from that, so an option
//! that is added here needs only the code that uses it.
//!
//! [`library`] has the parts that a device's library takes, and needs no clap. The feature `clap`
//! adds the rest.

#[cfg(feature = "clap")]
mod daemon;
pub mod library;

#[cfg(feature = "clap")]
pub use daemon::*;
