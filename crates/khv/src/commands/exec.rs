//! `khv exec`.

use std::error::Error as _;
use std::ffi::OsString;
use std::io::{self, IsTerminal, Write};
use std::process::ExitCode;

use khv::{Context, Result};
use khv_exec::Escaped;

use super::output::{Outcome, report};
use super::target::Target;

/// As for timeout(1) and env(1), so that a script can tell it from the command's own failure.
const OWN_FAILURE: u8 = 125;
/// What a shell reports for a command that SIGPIPE has ended.
const NO_READER: u8 = 141;

#[derive(clap::Args)]
#[command(
    after_help = "The guest needs the package khv-guest-tools, or to be the sample guest. The command \
    runs as root, with no shell and no terminal.\nExit status: the command's, or 128 plus the signal \
    that ended it; 127 if it is not found, 126 if it cannot be run, and 125 if khv itself fails."
)]
pub struct Exec {
    #[command(flatten)]
    target: Target,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

impl Exec {
    pub fn run(self) -> Outcome {
        let is_unread = |cause: &io::Error| cause.kind() == io::ErrorKind::BrokenPipe;
        Ok(ExitCode::from(self.status().unwrap_or_else(|error| {
            let cause = error.source().and_then(|it| it.downcast_ref());
            if cause.is_some_and(is_unread) {
                return NO_READER;
            }
            let _ = report(&[error]);
            OWN_FAILURE
        })))
    }

    fn status(&self) -> Result<u8> {
        let (board, guest) = self.target.open()?;
        let title = board.title(guest.number());
        let agent = khv::agent::reach(&board, &guest);
        let agent = agent.context(|| format!("cannot run a command in {title}"))?;
        let (output, errors) = (safely(io::stdout()), safely(io::stderr()));
        (agent.run(&self.command, io::stdin(), output, errors)).context(|| title)
    }
}

fn safely(stream: impl Write + IsTerminal + 'static) -> Box<dyn Write> {
    match stream.is_terminal() {
        true => Box::new(Escaped::new(stream)),
        false => Box::new(stream),
    }
}
