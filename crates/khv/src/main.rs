//! The `khv` command.

mod commands;

use std::process::ExitCode;

use clap::{Parser, Subcommand};
use commands::{create, life, list, logs, stats};

/// Splits a RISC-V machine into several operating systems at run time.
///
/// A guest is named by its number, from 1 to 16, or by its name.
#[derive(Parser)]
#[command(name = "khv", version)]
struct Khv {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Give a new guest harts and memory, and load its kernel
    Create(create::Create),
    /// Start a guest, once its daemons have attached
    Start(life::Start),
    /// Ask a guest to power off, and force it if it does not
    Stop(life::Stop),
    /// Stop a guest by force, end its daemons, and take back its harts and memory
    Destroy(life::Destroy),
    /// Wait until a guest stops; succeed if it powered off
    Wait(life::Wait),
    /// Change a guest's minimum and maximum of harts, also while it runs
    Resize(life::Resize),
    /// List the guests
    #[command(visible_alias = "ls")]
    List(list::List),
    /// Describe a guest and its devices
    Show(list::Show),
    /// Print a guest's kernel log, which needs no daemon
    Logs(logs::Logs),
    /// Print a guest's counters, and its daemons'
    Stats(stats::Stats),
}

fn main() -> ExitCode {
    let outcome = match Khv::parse().command {
        Command::Create(command) => command.run(),
        Command::Start(command) => command.run(),
        Command::Stop(command) => command.run(),
        Command::Destroy(command) => command.run(),
        Command::Wait(command) => command.run(),
        Command::Resize(command) => command.run(),
        Command::List(command) => command.run(),
        Command::Show(command) => command.run(),
        Command::Logs(command) => command.run(),
        Command::Stats(command) => command.run(),
    };
    outcome.unwrap_or_else(|error| {
        khv::note(error);
        ExitCode::FAILURE
    })
}
