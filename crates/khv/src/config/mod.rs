//! A guest's file, `guest.toml`: the guest, its devices, and what follows when it stops.

mod arrange;
mod changes;
mod channel;
mod check;
mod device;
mod model;
mod options;
mod parse;
mod room;
mod text;
mod value;

pub(crate) use changes::{differences, fixed_at_creation, pair_up};
pub use check::check;
pub use device::Device;
pub use model::Config;
pub use options::{GuestOptions, RunOptions, parse_timeout};
