//! The tasks of `cargo xtask`, one to a file.

pub mod exec;

use anyhow::{Context, Result};
use lexopt::{Parser, ValueExt};

use crate::board::Config;

/// Applies `--option`, if it is one of those that describe the board.
fn board_option(config: &mut Config, option: &str, args: &mut Parser) -> Result<()> {
    match option {
        "harts" => config.harts = args.value()?.parse().context("--harts takes a number")?,
        "memory" => config.memory = args.value()?.parse_with(khv_units::parse_size)?,
        "cpu" => config.cpu = args.value()?.string()?,
        "package" => config.packages.push(args.value()?.string()?),
        _ => return Err(lexopt::Arg::Long(option).unexpected().into()),
    }
    Ok(())
}
