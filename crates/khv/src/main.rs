//! The `khv` command.

mod commands;

use std::process::ExitCode;

use clap::{Parser, Subcommand};
use commands::{
    attach, backup, board, channel, check, cluster, console, create, debug, detach, digest, doctor,
    dump, exec, harts, life, list, logs, metrics, output, reload, run, service, set, stats, top,
};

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
    /// Create and start a guest, supervise its daemons, attach its console, and clean up after it
    Run(Box<run::Run>),
    /// Find every problem in guests' files, and change nothing
    Check(check::Check),
    /// Apply the edited file of a guest under `khv run` or systemd, as far as that can be done live
    Reload(reload::Reload),
    /// Give a new guest harts and memory, and load its kernel
    Create(create::Create),
    /// Start a guest, once its daemons have attached
    Start(life::Start),
    /// Ask a guest to power off, and force it if it does not
    Stop(life::Stop),
    /// Stop a guest by force, end its daemons, and take back its harts and memory
    Destroy(life::Destroy),
    /// Have every hart of a guest wait, and its watchdog too
    Pause(debug::Pause),
    /// Let a paused guest go on
    Resume(debug::Pause),
    /// Serve gdb's remote protocol for a guest, on a Unix socket
    Gdb(debug::Gdb),
    /// Wait until a guest stops; succeed if it powered off. Or wait until it has booted
    Wait(life::Wait),
    /// Run a command in a guest, and give its output and status
    Exec(exec::Exec),
    /// Change a guest's minimum and maximum of harts, also while it runs
    Resize(life::Resize),
    /// List the guests
    #[command(visible_alias = "ls")]
    List(list::List),
    /// Describe a guest and its devices
    Show(list::Show),
    /// Print a guest's kernel log, which needs no daemon
    Logs(logs::Logs),
    /// Print a guest's counters and its daemons', or those of the daemon at a socket
    Stats(stats::Stats),
    /// Print or serve the figures of guests and daemons for Prometheus
    Metrics(metrics::Metrics),
    /// Change the settings of a running daemon, such as a disk's size or a rate limit
    Set(set::Set),
    /// Copy a running guest's disks as they are at one instant, or export that instant over NBD
    Backup(backup::Backup),
    /// Give a guest any vhost-user backend, or a folder through virtiofsd; runs as its daemon
    Attach(attach::Attach),
    /// Have a guest let go of a device, end its daemon, and empty its slot
    Detach(detach::Detach),
    /// Connect this terminal to a guest's console
    Console(console::Console),
    /// Write a guest's memory and registers as an ELF core, for gdb
    Dump(dump::Dump),
    /// Print the digest that a sealed guest will have, without creating it
    Digest(digest::Digest),
    /// List the harts, or move some between the root and the pool
    Harts(harts::Harts),
    /// Manage clusters, whose memory VM guests share
    #[command(subcommand)]
    Cluster(cluster::Cluster),
    /// Manage channels, which are memory that guests and the root share
    #[command(subcommand)]
    Channel(channel::Channel),
    /// Set how much memory a VM guest has
    Balloon(cluster::Balloon),
    /// Show live which guest holds which hart, and each device's rates
    Top(top::Top),
    /// Check the board's firmware, module and set-up, and say how to fix them
    Doctor(doctor::Doctor),
    /// Prove on this board that guests are fenced in and served, and time the basic steps
    Selftest(doctor::Selftest),
    /// Prepare a board's firmware and device trees
    #[command(subcommand)]
    Board(board::Board),
    /// What KHV's systemd units run
    #[command(subcommand)]
    Service(service::Service),
}

fn main() -> ExitCode {
    let outcome = match khv_manual::parse::<Khv>().command {
        Command::Run(command) => command.run(),
        Command::Check(command) => command.run(),
        Command::Reload(command) => command.run(),
        Command::Create(command) => command.run(),
        Command::Start(command) => command.run(),
        Command::Stop(command) => command.run(),
        Command::Destroy(command) => command.run(),
        Command::Pause(command) => command.pause(),
        Command::Resume(command) => command.resume(),
        Command::Gdb(command) => command.run(),
        Command::Wait(command) => command.run(),
        Command::Exec(command) => command.run(),
        Command::Resize(command) => command.run(),
        Command::List(command) => command.run(),
        Command::Show(command) => command.run(),
        Command::Logs(command) => command.run(),
        Command::Stats(command) => command.run(),
        Command::Metrics(command) => command.run(),
        Command::Set(command) => command.run(),
        Command::Backup(command) => command.run(),
        Command::Attach(command) => command.run(),
        Command::Detach(command) => command.run(),
        Command::Console(command) => command.run(),
        Command::Dump(command) => command.run(),
        Command::Digest(command) => command.run(),
        Command::Harts(command) => command.run(),
        Command::Cluster(command) => command.run(),
        Command::Channel(command) => command.run(),
        Command::Balloon(command) => command.run(),
        Command::Top(command) => command.run(),
        Command::Doctor(command) => command.run(),
        Command::Selftest(command) => command.run(),
        Command::Board(command) => command.run(),
        Command::Service(command) => command.run(),
    };
    outcome
        .or_else(|error| output::report(&[error]))
        .unwrap_or(ExitCode::FAILURE)
}
