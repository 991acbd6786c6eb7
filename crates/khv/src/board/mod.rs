//! The board: its harts, its pool of memory, its clusters and channels, and the devices that guests can own.

mod census;
pub mod channels;
pub mod cpus;
pub mod doctor;
pub mod files;
mod handle;
pub mod harts;
mod holders;
pub mod layout;
mod lock;
pub mod owned;
pub mod resets;
pub mod tree;

pub use census::{Cluster, Range};
pub use handle::Board;
pub(crate) use handle::check_size;
pub(crate) use lock::Lock;
