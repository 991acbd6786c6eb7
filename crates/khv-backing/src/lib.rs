//! What is read of a disk image before it is served: the [`Signature`] of its format, and the backing
//! files that it names.
//!
//! Whoever made an image chose the names in its header, and a guest can read whatever they lead to.
//! So [`follow`] opens a file only if the user has named it, or a folder that holds it. `khv-blk`
//! serves what it finds, and `khv` checks a guest's file and writes its units by the same rule.

mod chain;
mod error;
mod header;
mod obstacle;
mod signature;
mod storage;

pub use chain::{Layer, check_data_file, follow};
pub use error::{Error, Problem, shell_word};
pub use header::Header;
pub use obstacle::obstacle;
pub use signature::{FirstSector, RAW_ATTRIBUTE, Signature, recognize};
pub use storage::is_in_memory;

/// The most files in a chain, with the image itself.
pub const MAX_DEPTH: usize = 64;
