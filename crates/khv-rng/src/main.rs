//! The entropy daemon.

use std::process::ExitCode;
use std::sync::Arc;

use khv_daemon::{Daemon, Flags, json};
use khv_rng::Rng;
use khv_units::parse_byte_rate;

/// Gives a guest random bytes, as a virtio entropy device
#[derive(clap::Parser)]
#[command(name = "khv-rng", version)]
struct Arguments {
    /// Most bytes a second, such as 64K, or off
    #[arg(long, default_value = "1M", value_parser = parse_byte_rate)]
    rate: u64,

    #[command(flatten)]
    daemon: Flags,
}

fn main() -> ExitCode {
    khv_daemon::main("rng", &[], |Arguments { rate, daemon }| {
        let rng = Rng::new(rate);
        let (shown, changed) = (rng.clone(), rng.clone());
        Daemon::new(daemon, "rng")?
            .stats(move || json!({ "rate": shown.rate() }))
            .limit("rate", rate, parse_byte_rate, move |rate| {
                changed.set_rate(rate)
            })
            .serve(Arc::new(rng))
    })
}
