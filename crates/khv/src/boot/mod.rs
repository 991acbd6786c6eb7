//! What a guest finds in its memory when it starts: its images, its command line and its tree.

pub mod cmdline;
mod files;
mod header;
pub mod image;
pub mod map;
mod memory;
pub mod node;
pub mod tree;

pub use files::{Boot, Profile, Shown};
pub(crate) use memory::Memory;
