//! Builds KHV, and runs it on an emulated board. See `docs/development.md`.

pub mod apt;
pub mod board;
pub mod boards;
pub mod cache;
pub mod command;
pub mod cross;
pub mod dist;
pub mod files;
pub mod firmware;
pub mod image;
pub mod kernel;
mod layers;
mod linux;
pub mod opensbi;
pub mod qmp;
mod root;
mod sample;
mod setup;
pub mod suite;
pub mod tasks;
mod u_boot;
pub mod workspace;
