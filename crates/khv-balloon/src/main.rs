//! The balloon daemon.

use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use clap::builder::BoolishValueParser;
use khv_abi::ioctl::{IOCTL_ALLOW, IOCTL_MOVE_PAGES, IOCTL_USAGE};
use khv_balloon::{Balloon, Goal, Settings, Status};
use khv_daemon::{Daemon, Flags, Result, Sandbox, Value, json};
use khv_units::{parse_duration, parse_size};

/// Moves memory between a guest and its cluster or host, as a virtio balloon
#[derive(clap::Parser)]
#[command(name = "khv-balloon", version)]
struct Arguments {
    /// The memory that the guest should have, such as 256M [default: what it has been promised]
    #[arg(long, value_parser = parse_size)]
    size: Option<u64>,

    /// Keep a VM guest between its minimum and its maximum, by its own statistics
    #[arg(long, conflicts_with_all = ["size", "socket_path", "fd"])]
    auto: bool,

    /// What --auto keeps free in the guest [default: a sixteenth of its maximum, at least 16M]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    headroom: Option<u64>,

    /// Let a guest that runs out of memory take pages back unasked [default: on, but with --guest
    /// only under --auto]
    #[arg(long, value_name = "on|off", value_parser = BoolishValueParser::new())]
    #[arg(hide_possible_values = true)]
    deflate_on_oom: Option<bool>,

    /// How often to ask for the guest's statistics, or off [default: 2s, or 200ms under --auto]
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    stats_interval: Option<Duration>,

    /// For a vhost-user frontend: the size of its guest's memory, which any other size needs
    #[arg(long, value_name = "SIZE", value_parser = parse_size, conflicts_with = "guest")]
    memory: Option<u64>,

    /// For a vhost-user frontend: free the pages that its guest reports as unused [default: on]
    #[arg(long, value_name = "on|off", value_parser = BoolishValueParser::new())]
    #[arg(hide_possible_values = true, conflicts_with = "guest")]
    free_page_reporting: Option<bool>,

    #[command(flatten)]
    daemon: Flags,
}

fn parse_goal(text: &str) -> Result<Goal> {
    match text {
        "auto" => Ok(Goal::Auto),
        _ => Ok(Goal::Size(parse_size(text)?)),
    }
}

fn figures(status: Status) -> Value {
    let guest = status.statistics.map(|(statistics, age)| {
        let age = ("age_ms", age.as_millis() as u64);
        Value::from_iter(statistics.iter().chain([age]))
    });
    json!({
        "auto": status.auto,
        "minimum": status.minimum,
        "maximum": status.maximum,
        "target": status.target,
        "size": status.size,
        "balloon": status.balloon,
        "allowance": status.allowance,
        "held": status.held,
        "pinned": status.pinned,
        "unpromised": status.unpromised,
        "waiting": status.waiting,
        "inflated": status.inflated,
        "deflated": status.deflated,
        "reported": status.reported,
        "ignored": status.ignored,
        "guest": guest,
    })
}

fn run(arguments: Arguments) -> Result<()> {
    let settings = Settings {
        goal: (arguments.size.map(Goal::Size)).or(arguments.auto.then_some(Goal::Auto)),
        headroom: arguments.headroom,
        deflate_on_oom: arguments.deflate_on_oom,
        free_page_reporting: arguments.free_page_reporting,
        stats_interval: arguments.stats_interval,
    };
    let daemon = Daemon::new(arguments.daemon, "balloon")?;
    let balloon = match daemon.guest() {
        Some((guest, slot)) => Balloon::for_guest(slot, settings)
            .map_err(|error| khv_daemon::anyhow!("cannot serve guest {guest}: {error}"))?,
        None => Balloon::new(arguments.memory, settings)?,
    };
    let (shown, steered) = (balloon.clone(), balloon.clone());
    let set_size = move |text: &str| Ok(steered.set_goal(parse_goal(text)?)?);
    // In a slot the balloon keeps its own goal, which gives way to a different --size or --auto.
    let daemon = match daemon.guest() {
        Some(_) => daemon.action("size", set_size),
        None => daemon.setting("size", set_size),
    };
    daemon
        .sandbox(Sandbox::new().ioctls(&[IOCTL_USAGE, IOCTL_ALLOW, IOCTL_MOVE_PAGES]))
        .stats(move || shown.status().map_or(Value::Null, figures))
        .serve(Arc::new(balloon))
}

fn main() -> ExitCode {
    khv_daemon::main("balloon", &[], run)
}
