//! `khv console`.

use std::os::fd::AsFd;
use std::path::PathBuf;
use std::time::Duration;

use khv::config::parse_timeout;
use khv::signals::{ENDING, Signals};
use khv::{Error, Guest, Result, Slot, State, note};

use super::relay::{Event, Relay};
use super::{DONE, Outcome, Target};

#[derive(clap::Args)]
#[command(after_help = "Ctrl-] detaches, and leaves the guest running.")]
pub struct Console {
    #[command(flatten)]
    target: Target,
    /// Use the 16550, even if there is a virtio console
    #[arg(long)]
    uart: bool,
    /// Use this extra port of the virtio console
    #[arg(long, value_name = "NAME", conflicts_with = "uart")]
    port: Option<String>,
    /// Once piped input has ended, leave when the guest has been quiet for this long
    #[arg(long, value_name = "TIME", default_value = "5s", value_parser = parse_timeout)]
    linger: Duration,
}

impl Console {
    pub fn run(self) -> Outcome {
        let (board, guest) = self.target.open()?;
        guest.await_daemons(&board)?;
        let title = board.title(guest.number());
        let ending = Signals::catch(ENDING)?;
        let mut relay = Relay::new(self.socket(&guest)?)?;
        if relay.is_interactive() {
            note(format!("on the console of {title}; Ctrl-] detaches"));
        }

        let mut timeout = Some(Duration::ZERO);
        loop {
            let event = relay.step(&guest, &[guest.as_fd(), ending.as_fd()], timeout)?;
            if event != Event::Nothing || ending.take() {
                return DONE;
            }
            let state = guest.state()?;
            if matches!(state, State::Stopped(_) | State::Destroyed) {
                relay.drain()?;
                note(format!("{title} {state}"));
                return DONE;
            }
            timeout = relay
                .quiet_after_input()
                .map(|quiet| self.linger.saturating_sub(quiet));
            if timeout == Some(Duration::ZERO) {
                return DONE;
            }
        }
    }

    fn socket(&self, guest: &Guest) -> Result<PathBuf> {
        let (number, slots) = (guest.number(), Slot::all(&guest.status()?));
        let served = |kind| {
            slots
                .iter()
                .any(|slot| slot.kind == kind && slot.state == "ready")
        };
        let (name, flags) = match &self.port {
            Some(port) => (format!("port-{port}"), format!(" --port {port}")),
            None if self.uart || served("uart") && !served("console") => {
                ("uart".into(), " --uart".into())
            }
            None => ("console".into(), String::new()),
        };
        let path = khv_daemon::run_dir(number).join(&name);
        if !served(if name == "uart" { "uart" } else { "console" }) || !path.exists() {
            return Err(Error::new(format!("no daemon serves guest {number}'s {name}")).remedy(format!(
                "run `khv-console --guest {number}{flags} &`; `khv logs {number}` needs no daemon"
            )));
        }
        Ok(path)
    }
}
