//! Two consoles for a guest: a virtio [`Console`] (virtio 1.2, 5.3), and a 16550 [`Uart`].
//!
//! Each moves bytes to and from a [`Port`], and leaves the other end of that to its user.
//!
//! ```
//! use std::sync::Arc;
//! use khv_console::{Console, Port};
//!
//! let port = Arc::new(Port::new(64 << 10)?);
//! let console = Console::new(port.clone(), Vec::new())?;
//! // Hand `console` to a `khv_transport::Runner`. Then type,
//! port.write_input(b"uname -a\n");
//! // and whenever `port.changed()` is readable, collect what the guest wrote.
//! let mut output = Vec::new();
//! port.acknowledge();
//! let next = port.read_output(0, 4096, &mut output) + output.len() as u64;
//! # Ok::<(), std::io::Error>(())
//! ```

mod console;
mod line;
mod multiport;
mod port;
mod spool;
mod store;
mod uart;

pub use console::Console;
pub use khv_options::library::console::WindowSize;
pub use line::Line;
pub use port::{Port, Totals, Waiting};
pub use uart::Uart;
