//! The balloon daemon.

use std::process::ExitCode;
use std::sync::Arc;

use khv_abi::ioctl::{IOCTL_ALLOW, IOCTL_MOVE_PAGES, IOCTL_USAGE};
use khv_balloon::{Balloon, Goal, Status};
use khv_client::Context;
use khv_client::control::BalloonSizes;
use khv_daemon::{Daemon, Result, Sandbox, Value, json};
use khv_options::balloon::Options;
use khv_units::parse_size;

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
    let mut sizes = BalloonSizes::default();
    (sizes.size, sizes.target) = (status.size, status.target);
    (sizes.minimum, sizes.maximum) = (Some(status.minimum), status.maximum);
    (sizes.allowance, sizes.held) = (status.allowance, status.held);
    let others = json!({
        "auto": status.auto,
        "balloon": status.balloon,
        "pinned": status.pinned,
        "unpromised": status.unpromised,
        "waiting": status.waiting,
        "inflated": status.inflated,
        "deflated": status.deflated,
        "reported": status.reported,
        "ignored": status.ignored,
        "guest": guest,
    });
    [json!(sizes), others]
        .iter()
        .filter_map(Value::as_object)
        .flat_map(Clone::clone)
        .collect()
}

fn run(options: Options) -> Result<()> {
    let daemon = Daemon::for_options(&options)?;
    let balloon = match daemon.guest() {
        Some((guest, slot)) => Balloon::for_guest(slot, options.settings)
            .context(|| format!("cannot serve guest {guest}"))?,
        None => Balloon::new(options.memory, options.settings)?,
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
