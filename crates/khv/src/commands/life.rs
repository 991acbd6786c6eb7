//! `khv start`, `stop`, `destroy`, `wait` and `resize`.

use std::process::ExitCode;
use std::time::Duration;

use khv::agent::{Readiness, await_ready};
use khv::config::parse_timeout;
use khv::{Board, Error, ErrorKind, State, Stopped};

use super::output::{DONE, Outcome, note, report};
use super::target::Target;

#[derive(clap::Args)]
pub struct Start {
    #[command(flatten)]
    target: Target,
    /// Pause it at its first instruction, for `khv gdb` or `khv resume`
    #[arg(long)]
    wait: bool,
}

impl Start {
    pub fn run(self) -> Outcome {
        let (board, guest) = self.target.open()?;
        if let Some(pid) = guest.await_daemons(&board)? {
            note(format!(
                "starting without process {pid}, a daemon that has still not attached"
            ));
        }
        match self.wait {
            true => guest.start_paused(&board)?,
            false => guest.start(&board)?,
        }
        DONE
    }
}

#[derive(clap::Args)]
pub struct Stop {
    #[command(flatten)]
    target: Target,
    /// Take its harts away at once, as if the power had failed
    #[arg(long, short)]
    force: bool,
    /// How long the guest has to power off
    #[arg(long, value_name = "TIME", default_value = "30s", value_parser = parse_timeout)]
    timeout: Duration,
}

impl Stop {
    pub fn run(self) -> Outcome {
        let (board, guest) = self.target.open()?;
        if self.force {
            guest.force_stop(&board)?;
        } else if let Some(forced) = guest.stop(&board, self.timeout)? {
            note(format!("{} {forced}", board.title(guest.number())));
        }
        DONE
    }
}

#[derive(clap::Args)]
pub struct Destroy {
    #[command(flatten)]
    target: Target,
}

impl Destroy {
    pub fn run(self) -> Outcome {
        let (board, guest) = self.target.open()?;
        for pid in guest.destroy(&board)? {
            let problem = format!("the guest is gone, but its daemon {pid} has not ended");
            report(&[Error::new(ErrorKind::Busy, problem).remedy("resume it, or kill it")])?;
        }
        DONE
    }
}

#[derive(clap::Args)]
#[command(
    after_help = "Exit status: 0 powered off, 3 asked for a reboot, 4 crashed, \
    5 forced or destroyed, 6 never started, 124 timed out.\nWith --ready: 0 ready, 1 cannot become ready, \
    7 powered off, and the others as before."
)]
pub struct Wait {
    #[command(flatten)]
    target: Target,
    /// Wait until it has booted instead, as its agent tells. It need not have been started yet
    #[arg(long)]
    ready: bool,
    /// Give up after this long
    #[arg(long, value_name = "TIME", value_parser = parse_timeout)]
    timeout: Option<Duration>,
}

impl Wait {
    pub fn run(self) -> Outcome {
        if self.ready {
            return self.until_ready();
        }
        let (board, guest) = self.target.open()?;
        let title = board.title(guest.number());
        let state = guest.wait(self.timeout)?;
        if state != State::Stopped(Stopped::PowerOff) {
            tell(guest.number(), &title, state)?;
        }
        Ok(exit_code(state))
    }

    fn until_ready(self) -> Outcome {
        match await_ready(&Board::open()?, &self.target.guest, self.timeout, note)? {
            Readiness::Ready => DONE,
            Readiness::TimedOut(error) => report(&[error]).map(|_| exit_code(State::Running)),
            Readiness::Stopped(number, title, state) => {
                tell(number, &title, state)?;
                Ok(match state {
                    State::Stopped(Stopped::PowerOff) => ExitCode::from(7),
                    _ => exit_code(state),
                })
            }
        }
    }
}

/// Tells the user what has become of a guest.
fn tell(number: u32, title: &str, state: State) -> Outcome {
    if state != State::Stopped(Stopped::Crash) {
        note(format!("{title} {state}"));
        return DONE;
    }
    let remedy = format!("`khv logs {number}` has its last words");
    report(&[Error::new(ErrorKind::State, format!("{title} {state}")).remedy(remedy)])
}

/// The status with which to exit when a guest ends up in `state`.
pub fn exit_code(state: State) -> ExitCode {
    ExitCode::from(match state {
        State::Stopped(Stopped::PowerOff) => 0,
        State::Stopped(Stopped::Reboot) => 3,
        State::Stopped(Stopped::Crash) => 4,
        State::Stopped(Stopped::Forced) | State::Destroyed => 5,
        State::Running | State::Stopping => 124,
        _ => 6,
    })
}

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("limits").args(["harts", "max_harts"]).required(true).multiple(true))]
pub struct Resize {
    #[command(flatten)]
    target: Target,
    /// How many harts are always there for the guest
    #[arg(long, value_name = "COUNT", alias = "min-harts")]
    harts: Option<u32>,
    /// Most harts that it may run at once
    #[arg(long, value_name = "COUNT")]
    max_harts: Option<u32>,
}

impl Resize {
    pub fn run(self) -> Outcome {
        let (board, guest) = self.target.open()?;
        guest.resize(&board, self.harts, self.max_harts)?;
        DONE
    }
}
