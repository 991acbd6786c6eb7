//! The control socket: a line of JSON in, a line of JSON out.
//!
//! | request | reply |
//! |---|---|
//! | `{"command":"stats"}` | `{"ok":{...}}` |
//! | `{"command":"set","name":"rate","value":"1M"}` | `{"ok":null}` |
//! | anything refused | `{"error":"why"}` |

pub(crate) mod answers;
mod client;
pub(crate) mod courier;
pub(crate) mod server;
pub(crate) mod settings;
mod witness;

use std::path::{Path, PathBuf};

pub use client::{set, stats};

/// Where the daemon in a guest's slot listens, unless it is given `--control`.
pub fn slot_path(guest: u32, slot: u32) -> PathBuf {
    crate::run_dir(guest).join(format!("{slot}.sock"))
}

/// Where a daemon with this `--socket-path` listens, unless it is given `--control`.
pub(crate) fn beside(socket_path: &Path) -> PathBuf {
    let mut path = socket_path.as_os_str().to_owned();
    path.push(".ctl");
    path.into()
}
