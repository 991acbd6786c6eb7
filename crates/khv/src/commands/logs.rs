//! `khv logs`.

use std::io::IsTerminal;
use std::time::Duration;

use khv::{Log, State};
use khv_units::escape;

use super::output::{self, DONE, Outcome};
use super::target::Target;

/// The firmware rings no bell for the log, so that logging costs the root nothing.
pub const LOG_INTERVAL: Duration = Duration::from_millis(100);

#[derive(clap::Args)]
pub struct Logs {
    #[command(flatten)]
    target: Target,
    /// Go on printing until the guest stops
    #[arg(long, short)]
    follow: bool,
}

impl Logs {
    pub fn run(self) -> Outcome {
        let (_, guest) = self.target.open()?;
        let mut position = 0;
        loop {
            // The state is read first, so that the last words of a guest that stops are not missed.
            let state = guest.state()?;
            let log = match guest.log(position) {
                Err(_) if self.follow && guest.state()? == State::Destroyed => return DONE,
                log => log?,
            };
            position = log.end;
            let more = output::write(&printable(log, output::note))?;
            if !more || !self.follow || matches!(state, State::Stopped(_)) {
                return DONE;
            }
            guest.changed(Some(LOG_INTERVAL));
        }
    }
}

/// A log's bytes as they go to standard output. A gap before them is told to `note`.
pub fn printable(log: Log, note: fn(String)) -> Vec<u8> {
    if log.lost != 0 {
        note(format!(
            "{} bytes of the log have been overwritten",
            log.lost
        ));
    }
    match std::io::stdout().is_terminal() {
        true => escape(&String::from_utf8_lossy(&log.bytes), &['\n', '\t']).into(),
        false => log.bytes,
    }
}
