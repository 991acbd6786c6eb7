//! `khv console`.

use std::path::PathBuf;
use std::time::Duration;

use khv::config::parse_timeout;
use khv::supervise::{Watch, note};
use khv::{Error, ErrorKind, Guest, Result, SlotKind, SlotState, State};
use khv_client::{DeviceType, paths};
use tokio::select;
use tokio::time::sleep;

use super::output::{DONE, Outcome};
use super::relay::{BACKLOG, Event, Relay};
use super::runtime;
use super::target::Target;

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
        let is_foreign = board
            .record(guest.number())
            .is_ok_and(|it| it.boot.is_foreign());
        let (title, socket) = (
            board.title(guest.number()),
            self.socket(&guest, is_foreign)?,
        );
        runtime::run(async |ending, out| {
            let (watch, mut relay) = (Watch::new(&guest)?, Relay::new(socket)?);
            if relay.is_interactive() {
                note(format!("on the console of {title}; Ctrl-] detaches"));
            }
            let mut stopped =
                std::pin::pin!(watch.until(|state| matches!(state, State::Stopped(_))));
            loop {
                let left = relay
                    .quiet_since()
                    .map(|since| self.linger.saturating_sub(since.elapsed()));
                // While output waits for its reader, it is not the guest that is quiet.
                let lingered = async {
                    (
                        out.drained_to(0).await,
                        sleep(left.unwrap_or_default()).await,
                    )
                };
                select! {
                    biased;
                    _ = ending.next() => return DONE,
                    event = relay.step(&guest, out) => if event != Event::Nothing {
                        return DONE;
                    },
                    state = &mut stopped => {
                        select! {
                            () = relay.drain(out, BACKLOG) => {}
                            _ = ending.next() => {}
                        }
                        note(format!("{title} {}", state?));
                        return DONE;
                    }
                    _ = lingered, if left.is_some() => return DONE,
                }
            }
        })
    }

    fn socket(&self, guest: &Guest, is_foreign: bool) -> Result<PathBuf> {
        let (number, slots) = (guest.number(), guest.slots()?);
        let served = |kind| {
            slots
                .iter()
                .any(|slot| slot.kind == kind && slot.state == SlotState::Ready)
        };
        let (uart, console) = (
            served(SlotKind::Uart),
            served(SlotKind::Virtio(DeviceType::CONSOLE)),
        );
        let (name, flags) = match &self.port {
            Some(port) => (format!("port-{port}"), format!(" --port {port}")),
            None if self.uart || is_foreign && (uart || !console) || uart && !console => {
                ("uart".into(), " --uart".into())
            }
            None => ("console".into(), String::new()),
        };
        let path = paths::run_dir(number).join(&name);
        if !(if name == "uart" { uart } else { console }) || !path.exists() {
            return Err(Error::new(
                ErrorKind::NotFound,
                format!("no daemon serves guest {number}'s {name}"),
            )
            .remedy(format!(
                "run `khv-console --guest {number}{flags} &`; `khv logs {number}` needs no daemon"
            )));
        }
        Ok(path)
    }
}
