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
        let (board, guest) = self.target.open()?;
        let (mut position, mut ends_line) = (0, true);
        loop {
            // The state is read first, so that the last words of a guest that stops are not missed.
            let state = guest.state()?;
            let log = match guest.log(position) {
                Err(_) if self.follow && guest.state()? == State::Destroyed => return DONE,
                log => log?,
            };
            position = log.end;
            ends_line = log.bytes.last().map_or(ends_line, |&it| it == b'\n');
            let more = output::write(&printable(log, output::note))?;
            if more && matches!(state, State::Stopped(_)) {
                let ending = guest.ending(&board).unwrap_or_default();
                let lines = ending.iter().map(|line| format!("khv: {line}\n"));
                let open = if ends_line || ending.is_empty() {
                    ""
                } else {
                    "\n"
                };
                output::write((open.to_owned() + &String::from_iter(lines)).as_bytes())?;
            }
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
