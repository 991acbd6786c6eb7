//! What a guest finds in its memory when it starts: its images, its command line and its tree.

pub mod cmdline;
mod files;
mod header;
pub mod image;
mod interrupts;
pub mod map;
mod memory;
pub mod node;
mod pci;
pub mod tree;

pub use files::{Boot, Interrupts, Profile, Shown, Transport};
pub(crate) use memory::Memory;
