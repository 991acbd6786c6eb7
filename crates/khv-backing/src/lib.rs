//! The backing files that a qcow2 image names, followed only where the user allows.
//!
//! Whoever made an image chose the names in its header, and a guest can read whatever they lead to.
//! So [`follow`] opens a file only if the user has named it, or a folder that holds it. `khv-blk`
//! serves what it finds, and `khv` checks a guest's file and writes its units by the same rule.

mod chain;
mod error;
mod header;

pub use chain::{Layer, MAX_DEPTH, follow};
pub use error::{Error, Problem, shell_word};
pub use header::Header;
