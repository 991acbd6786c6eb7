//! What the feature `start` adds: the entry point, stacks and their guard, and traps.

mod entry;
mod guard;
mod home;
pub mod interrupts;
mod stacks;
mod trap;

pub use entry::start;
pub use stacks::Stacks;
