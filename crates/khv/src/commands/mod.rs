//! Each subcommand's arguments and output. The work is the library's.

pub mod attach;
pub mod board;
pub mod channel;
pub mod check;
pub mod cluster;
pub mod console;
pub mod create;
pub mod debug;
pub mod digest;
pub mod doctor;
pub mod dump;
pub mod exec;
pub mod harts;
pub mod life;
pub mod list;
pub mod logs;
pub mod output;
mod relay;
pub mod reload;
pub mod run;
mod runtime;
mod screen;
pub mod service;
pub mod set;
pub mod stats;
mod target;
pub mod top;
