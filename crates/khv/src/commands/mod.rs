//! Each subcommand's arguments and output. The work is the library's.

pub mod attach;
pub mod check;
pub mod cluster;
pub mod console;
pub mod create;
pub mod doctor;
pub mod dump;
pub mod harts;
pub mod life;
pub mod list;
pub mod logs;
mod output;
mod relay;
pub mod run;
pub mod service;
pub mod stats;
pub mod top;

use std::process::ExitCode;

use khv::{Board, Guest, GuestRef};

pub type Outcome = khv::Result<ExitCode>;
const DONE: Outcome = Ok(ExitCode::SUCCESS);

/// The guest that a subcommand is about.
#[derive(clap::Args)]
struct Target {
    /// The guest's number or name
    guest: GuestRef,
}

impl Target {
    fn open(&self) -> khv::Result<(Board, Guest)> {
        let board = Board::open()?;
        let guest = board.guest(&self.guest)?;
        Ok((board, guest))
    }
}
