//! `khv start`, `stop`, `destroy`, `wait` and `resize`.

use std::process::ExitCode;
use std::time::Duration;

use khv::config::parse_timeout;
use khv::{Error, ErrorKind, State, Stopped};

use super::output::{DONE, Outcome, note, report};
use super::target::Target;

#[derive(clap::Args)]
pub struct Start {
    #[command(flatten)]
    target: Target,
}

impl Start {
    pub fn run(self) -> Outcome {
        let (board, guest) = self.target.open()?;
        if let Some(pid) = guest.await_daemons(&board)? {
            note(format!(
                "starting without process {pid}, a daemon that has still not attached"
            ));
        }
        guest.start(&board)?;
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
    5 forced or destroyed, 6 never started, 124 timed out."
)]
pub struct Wait {
    #[command(flatten)]
    target: Target,
    /// Give up after this long
    #[arg(long, value_name = "TIME", value_parser = parse_timeout)]
    timeout: Option<Duration>,
}

impl Wait {
    pub fn run(self) -> Outcome {
        let (board, guest) = self.target.open()?;
        let title = board.title(guest.number());
        let state = guest.wait(self.timeout)?;
        match state {
            State::Stopped(Stopped::PowerOff) => {}
            State::Stopped(Stopped::Crash) => {
                let remedy = format!("`khv logs {}` has its last words", guest.number());
                report(&[Error::new(ErrorKind::State, format!("{title} {state}")).remedy(remedy)])?;
            }
            _ => note(format!("{title} {state}")),
        }
        Ok(exit_code(state))
    }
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
