//! Each daemon's command line, and what `khv` makes of it.

pub mod attach;
pub mod balloon;
pub mod console;
pub mod disk;
mod flags;
mod key;
mod kind;
pub mod net;
mod options;
pub mod pci;
mod resource;
pub mod rng;
pub mod user_data;
pub mod vsock;

pub use flags::{Flags, LogLevel, within};
pub use key::{Form, Key, Keys};
pub use kind::{FUNCTION, KINDS, Kind};
pub use options::Options;
pub use resource::Resource;
