//! `cargo xtask`: picks the task.

use std::process::ExitCode;

use anyhow::{Result, bail};
use lexopt::{Arg, Parser};
use xtask::tasks;

const USAGE: &str = "\
cargo xtask exec [BOARD] [--copy FILE]... SCRIPT
";

/// Tells our own failure from that of a script, as `env` and `timeout` do.
const FAILED: u8 = 125;

fn main() -> ExitCode {
    ExitCode::from(dispatch().unwrap_or_else(|error| {
        eprintln!("xtask: {error:#}");
        FAILED
    }))
}

fn dispatch() -> Result<u8> {
    let mut args = Parser::from_env();
    let help = std::env::args_os().any(|arg| arg == "--help" || arg == "-h");
    let task = match args.next()? {
        Some(Arg::Value(task)) if !help => task,
        _ => "help".into(),
    };
    match task.to_string_lossy().as_ref() {
        "exec" => return tasks::exec::main(args),
        "help" => print!("{USAGE}"),
        other => bail!("there is no task {other:?}\n\n{USAGE}"),
    }
    Ok(0)
}
