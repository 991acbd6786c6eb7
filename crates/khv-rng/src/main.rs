//! The entropy daemon.

use std::process::ExitCode;
use std::sync::Arc;

use khv_daemon::{Daemon, json};
use khv_options::rng::Options;
use khv_rng::Rng;
use khv_units::parse_byte_rate;

fn main() -> ExitCode {
    khv_daemon::main("rng", &[], |options: Options| {
        let rng = Rng::new(options.rate);
        let (shown, changed) = (rng.clone(), rng.clone());
        Daemon::for_options(&options)?
            .stats(move || json!({ "rate": shown.rate() }))
            .limit("rate", options.rate, parse_byte_rate, move |rate| {
                changed.set_rate(rate)
            })
            .serve(Arc::new(rng))
    })
}
