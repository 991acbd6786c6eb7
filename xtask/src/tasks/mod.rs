//! The tasks of `cargo xtask`, one to a file.

pub mod bench;
mod c_style;
pub mod dist;
pub mod exec;
pub mod fuzz;
pub mod lint;
pub mod run;
pub mod soak;
pub mod test;

use std::io::{self, Write};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use lexopt::{Parser, ValueExt};

use crate::board::{Config, Interrupts, Stream};
use crate::command::say;

/// Applies `--option`, if it is one of those that describe the board.
fn board_option(config: &mut Config, option: &str, args: &mut Parser) -> Result<()> {
    let mut value = || args.value()?.string();
    match option {
        "harts" => {
            let text = value()?;
            let harts = text.parse().ok().filter(|harts| (1..=64).contains(harts));
            config.harts = harts
                .with_context(|| format!("--harts takes a number from 1 to 64, not {text:?}"))?;
        }
        "memory" => config.memory = khv_units::parse_size(&value()?).context("--memory")?,
        "cpu" => config.cpu = value()?,
        "interrupts" => {
            config.interrupts = match value()?.as_str() {
                "aplic" => Interrupts::Aplic,
                "imsic" => Interrupts::AplicImsic,
                "plic" => Interrupts::Plic,
                "sifive-u" => Interrupts::SifiveU,
                other => bail!("--interrupts takes aplic, imsic, plic or sifive-u, not {other:?}"),
            }
        }
        "opensbi-src" => config.opensbi = Some(value()?.into()),
        "package" => config.packages.push(value()?),
        _ => return Err(lexopt::Arg::Long(option).unexpected().into()),
    }
    Ok(())
}

/// Prints a script's output as our own.
fn print(stream: Stream, text: &[u8]) {
    // A reader that has seen enough, such as `head`, is no reason to stop the script.
    let _ = match stream {
        Stream::Stdout => io::stdout()
            .write_all(text)
            .and_then(|()| io::stdout().flush()),
        Stream::Stderr => io::stderr().write_all(text),
    };
}

/// Runs steps that do not depend on each other, so that one failure does not hide the next.
#[derive(Default)]
struct Checks {
    summary: Vec<String>,
    failed: Vec<String>,
    total: Duration,
}

impl Checks {
    /// Runs one step, and says whether it passed.
    fn run(&mut self, name: &str, check: impl FnOnce() -> Result<()>) -> bool {
        self.get(name, check).is_some()
    }

    /// Runs one step, and gives its result if it passed.
    fn get<T>(&mut self, name: &str, check: impl FnOnce() -> Result<T>) -> Option<T> {
        say(&format!("--- {name}"));
        let start = Instant::now();
        let outcome = check();
        if let Err(error) = &outcome {
            say(&format!("{error:#}"));
            self.failed.push(name.into());
        }
        self.total += start.elapsed();
        let verdict = if outcome.is_ok() { "ok" } else { "FAILED" };
        self.summary.push(format!(
            "{verdict:6} {:4} s  {name}",
            start.elapsed().as_secs()
        ));
        outcome.ok()
    }

    fn finish(self) -> Result<()> {
        self.summary.iter().for_each(|line| say(line));
        say(&format!("{:11} s  in all", self.total.as_secs()));
        ensure!(self.failed.is_empty(), "failed: {}", self.failed.join(", "));
        Ok(())
    }
}
