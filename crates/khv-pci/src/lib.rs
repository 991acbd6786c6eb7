//! The configuration space of a PCI function, as the guest that owns the function may use it.
//!
//! Reads show the real function. A write reaches it only for the bits that concern nobody but that
//! guest. Some other bits are kept here, so that a driver reads back what it wrote, and the rest
//! are read-only. So the guest cannot move a BAR, put the function to sleep, or change its link.

mod config;
mod function;
#[cfg(any(test, fuzzing))]
pub mod mock;
mod rules;
#[cfg(test)]
mod tests;

pub use config::Config;
pub use function::Function;

/// Size of the part that a guest sees. The extended space, which has SR-IOV and ATS, is left out.
pub const SIZE: usize = 256;
