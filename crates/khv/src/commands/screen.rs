//! What `khv run` shows: the guest's log and its console.

use std::convert::Infallible;
use std::sync::Arc;

use khv::config::Config;
use khv::supervise::{Outlet, blocking, note};
use khv::{Guest, Result};
use khv_client::paths;
use khv_options::console;
use nix::sys::signal::{Signal, raise};

use super::logs::{LOG_INTERVAL, printable};
use super::relay::{BACKLOG, Event, Relay};

pub struct Screen<'a> {
    out: &'a Outlet,
    /// With the name of the console's socket.
    relay: Option<(Relay, &'static str)>,
    /// The terminal is raw whenever somebody reads its keys.
    is_interactive: bool,
    /// How far the log has been shown. It is not if the console has it too.
    position: Option<u64>,
    shows_log: bool,
}

impl<'a> Screen<'a> {
    pub fn new(config: &Config, title: &str, out: &'a Outlet) -> Result<Self> {
        let consoles = config
            .devices
            .iter()
            .filter_map(|it| it.options::<console::Options>());
        let is_kernels = |it: &&console::Options| {
            config.spec.boot.append.contains(if it.uart {
                "console=ttyS"
            } else {
                "console=hvc"
            })
        };
        let kernels = consoles.clone().find(is_kernels);
        let trees = consoles
            .clone()
            .find(|it| it.uart && config.spec.boot.is_foreign());
        let name = kernels
            .or(trees)
            .or(consoles.clone().next())
            .map(console::Options::name);
        let relay = name
            .map(|name| Relay::new(name.into()).map(|it| (it, name)))
            .transpose()?;
        let is_interactive = relay.as_ref().is_some_and(|(it, _)| it.is_interactive());
        if is_interactive {
            note(format!("on the console of {title}; Ctrl-] stops the guest"));
        }
        Ok(Self {
            out,
            relay,
            is_interactive,
            position: None,
            shows_log: kernels.is_none(),
        })
    }

    pub fn shows_log(&self) -> bool {
        self.shows_log
    }

    /// Shows a guest for as long as this is polled.
    pub async fn show(&mut self, guest: &Arc<Guest>) -> Infallible {
        let on_uart = self.relay.as_ref().is_some_and(|(_, name)| *name == "uart");
        self.position = (self.shows_log && !(on_uart && guest.logs_to_uart())).then_some(0);
        let (out, position) = (self.out, &mut self.position);
        let log = async {
            while position.is_some() && out.drained_to(BACKLOG).await {
                show_log(guest, position, out).await;
                tokio::time::sleep(LOG_INTERVAL).await;
            }
        };
        let console = async {
            let (relay, name) = self.relay.as_mut()?;
            relay.set_raw(self.is_interactive);
            relay.path = paths::run_dir(guest.number()).join(name);
            loop {
                match relay.step(guest, out).await {
                    Event::Nothing => {}
                    Event::Escape => drop(raise(Signal::SIGINT)),
                    Event::OutputClosed => break,
                }
            }
            self.relay.take().map(drop)
        };
        tokio::join!(log, console);
        std::future::pending().await
    }

    /// Shows the rest of what a guest has said, before it goes.
    pub async fn finish(&mut self, guest: &Arc<Guest>) {
        show_log(guest, &mut self.position, self.out).await;
        self.relay
            .iter_mut()
            .for_each(|(relay, _)| relay.set_raw(false));
        if let Some((relay, _)) = self
            .relay
            .as_mut()
            .filter(|_| guest.state().is_ok_and(|it| !it.is_active()))
        {
            // No reader may keep the guest from being cleared away.
            relay.drain(self.out, usize::MAX).await;
        }
    }
}

async fn show_log(guest: &Arc<Guest>, position: &mut Option<u64>, out: &Outlet) {
    let (Some(from), guest) = (*position, guest.clone()) else {
        return;
    };
    if let Ok(log) = blocking(move || guest.log(from)).await {
        *position = Some(log.end);
        out.write(printable(log, note));
    }
}
