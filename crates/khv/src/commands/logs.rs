//! `khv logs`.

use std::io::IsTerminal;
use std::time::Duration;

use khv::{LogReader, Result, State, note};

use super::{DONE, Outcome, Target, output};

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
        let mut log = guest.log();
        loop {
            // The state is read first, so that the last words of a guest that stops are not missed.
            let state = guest.state()?;
            let more = match print_new(&mut log) {
                Err(_) if self.follow && guest.state()? == State::Destroyed => false,
                printed => printed?,
            };
            if !more || !self.follow || matches!(state, State::Stopped(_)) {
                return DONE;
            }
            guest.changed(Some(LOG_INTERVAL))?;
        }
    }
}

/// Prints what the guest has logged since the last call, and tells whether anyone still reads it.
pub fn print_new(log: &mut LogReader<'_>) -> Result<bool> {
    let (lost, mut bytes) = log.read()?;
    if lost != 0 {
        note(format!("{lost} bytes of the log have been overwritten"));
    }
    bytes.retain(|&byte| byte != b'\r');
    if std::io::stdout().is_terminal() {
        bytes = output::visible(&String::from_utf8_lossy(&bytes), &['\n', '\t']).into();
    }
    output::write(&bytes)
}
