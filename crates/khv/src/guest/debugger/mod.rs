//! A guest's debugger: gdb's remote protocol, over harts that the firmware holds.

mod connection;
mod registers;
mod server;
mod session;
pub mod step;
mod target;
mod view;
pub mod walk;

pub use server::Server;
