//! The `khv-hartd` daemon, the same for guests and the root.

mod guest;
mod root;
mod spare;
mod system;

use std::convert::Infallible;
use std::fs;
use std::io::{self, Write};
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use clap::{Parser, value_parser};
use guest::Guest;
use khv_hartd::load::Reading;
use khv_hartd::policy::{Move, Policy, Settings};
use khv_units::parse_duration;
use system::System;

/// Takes KHV's spare harts under load, and gives them back when idle.
///
/// Run it in each guest that should share harts, and in the root if that should too.
#[derive(Parser)]
#[command(name = "khv-hartd", version)]
struct Arguments {
    /// Keep at least this many harts [default: a guest's minimum; 1 in the root]
    #[arg(long, value_name = "COUNT", value_parser = value_parser!(u32).range(1..))]
    min: Option<u32>,
    /// Take no more than this many [default: all that it can get]
    #[arg(long, value_name = "COUNT", value_parser = value_parser!(u32).range(1..))]
    max: Option<u32>,
    /// Take a hart when tasks wait for a CPU for this share of the time
    #[arg(long, value_name = "PERCENT", default_value = "20", value_parser = parse_percent)]
    pressure: f64,
    /// ... for this long
    #[arg(long, value_name = "TIME", default_value = "400ms", value_parser = parse_duration)]
    take_after: Duration,
    /// Give a hart back when it has been surplus for this long
    #[arg(long, value_name = "TIME", default_value = "600ms", value_parser = parse_duration)]
    give_after: Duration,
    /// How often to measure the load; at least 100ms
    #[arg(long, value_name = "TIME", default_value = "200ms", value_parser = parse_duration)]
    interval: Duration,
}

fn parse_percent(text: &str) -> Result<f64> {
    let percent = text.trim_end_matches('%').trim().parse::<f64>().ok();
    let percent = percent.filter(|percent| (1.0..=100.0).contains(percent));
    Ok(percent.context("give a percentage from 1 to 100")? / 100.0)
}

fn main() -> ExitCode {
    let Err(error) = run(khv_manual::parse());
    say(format_args!("{error:#}"));
    ExitCode::FAILURE
}

fn say(message: impl std::fmt::Display) {
    let _ = io::stderr().write_all(format!("khv-hartd: {message}\n").as_bytes());
}

fn run(arguments: Arguments) -> Result<Infallible> {
    let Arguments {
        min,
        max,
        pressure,
        take_after,
        give_after,
        interval,
    } = arguments;
    let max = max.unwrap_or(u32::MAX);
    if let Some(min) = min {
        ensure!(min <= max, "--min {min} is above --max {max}");
    }
    // The kernel counts idle time in hundredths of a second.
    ensure!(
        interval.as_millis() >= 100,
        "--interval must be at least 100ms, not {interval:?}"
    );

    let (mut system, reserved): (Box<dyn System>, _) = match Guest::is_this_system() {
        true => (Box::new(Guest::open()?), Guest::harts_at_boot()),
        false => (Box::new(root::Root::open()?), None),
    };
    let min = min.or(reserved).unwrap_or(1).clamp(1, max);
    let mut policy = Policy::new(Settings {
        min,
        max,
        pressure,
        take_after,
        give_after,
    });

    let mut last = read()?;
    loop {
        std::thread::sleep(interval);
        let now = read()?;
        let load = now.1.since(&last.1, now.0 - last.0);
        last = now;
        let Some((load, step)) = load.and_then(|load| Some((load, policy.decide(load)?))) else {
            continue;
        };
        match (system.make(step), step) {
            (Ok(false), _) => continue,
            (Ok(true), Move::Take) => say(format_args!("took a hart, and has {}", load.harts + 1)),
            (Ok(true), Move::Give) => {
                say(format_args!("gave a hart back, and has {}", load.harts - 1))
            }
            (Err(_), _) => policy.refused(),
        }
        // The move's own work is not load.
        last = read()?;
    }
}

fn read() -> Result<(Instant, Reading)> {
    let pressure = fs::read_to_string("/proc/pressure/cpu").map_err(|error| {
        anyhow!("cannot read /proc/pressure/cpu: {error}\n  the kernel needs CONFIG_PSI, and perhaps psi=1")
    })?;
    let stat = fs::read_to_string("/proc/stat").context("cannot read /proc/stat")?;
    let reading = Reading::parse(&stat, &pressure).context("/proc/pressure/cpu has no total")?;
    Ok((Instant::now(), reading))
}
