//! A guest's daemons as systemd units (`docs/systemd.md`).
//!
//! The templates in `packaging/systemd` reach nothing. What one instance may reach is written as a
//! drop-in once the guest exists: a generator would run too early to know the guest's number, and
//! would go stale when its file is edited.

mod access;
mod drop_in;
mod launcher;
mod program;
mod sockets;
mod switches;

pub use launcher::Units;
