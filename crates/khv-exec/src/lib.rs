//! The protocol between `khv exec` and `khv-agent` in a guest, and the root's end of it.
//!
//! Each command has a vsock connection of its own, which carries [frames](frame::Frame). The agent
//! greets, the root sends the command, and input and output flow until the agent sends the status.
//! If the root hangs up before that, the agent ends the command.

mod client;
pub mod frame;
mod terminal;

pub use client::Agent;
pub use terminal::Escaped;

/// The agent's vsock port. It is below 1024, so no unprivileged process in the guest can take it.
pub const PORT: u32 = 859;
