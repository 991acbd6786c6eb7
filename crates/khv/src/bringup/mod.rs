//! Bringing KHV up on a board: its firmware's setting, its overlay, and a proof that it works.

pub mod firmware;
pub mod overlay;
pub mod selftest;
