//! What a guest finds in its memory when it starts: its images, its command line and its tree.

pub mod cmdline;
mod files;
pub mod image;
mod memory;
pub mod tree;

pub use files::Boot;
pub(crate) use memory::Memory;
