//! Daemons as child processes.

use std::collections::BTreeMap;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::SocketAddr;
use std::process::Stdio;
use std::sync::Arc;
use std::time::{Duration, Instant};

use khv_client::{Error, ErrorKind, Result, State, paths, service};
use khv_units::Time;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tokio::net::UnixDatagram;
use tokio::process::{Child, Command};
use tokio::select;
use tokio::sync::{Notify, watch};
use tokio::time::{sleep, timeout};

use super::back_off::BackOff;
use super::launcher::Launcher;
use super::outlet::{complain, note};
use crate::config::Device;
use crate::guest::Guest;

/// A daemon gets this long to be ready, and to end when it is told to.
const PATIENCE: Duration = Duration::from_secs(60);

/// The launcher of `khv run`. If this process dies, the daemons carry on untended.
#[derive(Default)]
pub struct Children(BTreeMap<u32, Arc<Daemon>>);

#[derive(Clone, PartialEq)]
enum Health {
    Starting,
    Ready,
    /// It was ready once, but its last process never was. It is tried again.
    Faltering,
    /// It has never been ready. Its configuration is at fault, and trying again would not help.
    Failed(Error),
    Dismissed,
}

struct Daemon {
    device: Device,
    guest: Arc<Guest>,
    health: watch::Sender<Health>,
    dismissal: Notify,
    /// Cuts the pause before the next try short.
    haste: Notify,
}

/// How one process of a daemon ended.
struct Exit {
    how: String,
    /// It gave up by itself, before it was ready.
    refused: bool,
}

impl Launcher for Children {
    const OUTLIVES_SUPERVISOR: bool = false;
    const DEFAULTS: &[(&str, &str)] = &[("log_level", "warn")];

    async fn launch(&mut self, guest: &Arc<Guest>, devices: &[Device]) -> Result<()> {
        self.0
            .retain(|_, it| !matches!(*it.health.borrow(), Health::Failed(_) | Health::Dismissed));
        let mut waits = tokio::task::JoinSet::new();
        for device in devices {
            // What a daemon has refused a running guest, such as another image, it may well give
            // to one that starts afresh.
            let entry = self.0.entry(device.slot).and_modify(|it| {
                if *it.health.borrow() != Health::Ready {
                    it.health.send_replace(Health::Starting);
                    it.haste.notify_one();
                }
            });
            let daemon = entry
                .or_insert_with(|| Daemon::spawn(device, guest))
                .clone();
            waits.spawn(async move {
                match daemon.until(|it| *it != Health::Starting).await {
                    Health::Failed(error) => Err(error),
                    Health::Faltering => Err(Error::new(
                        ErrorKind::Busy,
                        format!("the daemon of {} does not start", daemon.device),
                    )
                    .remedy("its own message says why; mend that, or change the guest's file")),
                    _ => Ok(()),
                }
            });
        }
        while let Some(outcome) = waits.join_next().await {
            outcome.unwrap_or(Ok(()))?;
        }
        Ok(())
    }

    async fn keep_only(&mut self, guest: u32, devices: &[Device]) -> Result<bool> {
        let is_wanted = |it: &Daemon| {
            devices
                .iter()
                .any(|device| device.command(guest) == it.device.command(guest))
        };
        let leaving: Vec<_> = self
            .0
            .values()
            .filter(|it| !is_wanted(it))
            .cloned()
            .collect();
        leaving.iter().for_each(|it| it.dismissal.notify_one());
        for daemon in &leaving {
            daemon
                .until(|it| matches!(it, Health::Failed(_) | Health::Dismissed))
                .await;
            self.0.remove(&daemon.device.slot);
        }
        Ok(!leaving.is_empty())
    }

    async fn end(&mut self, slot: u32) {
        self.0.remove(&slot).inspect(|it| it.dismissal.notify_one());
    }

    async fn dismiss(&mut self) {
        self.0.values().for_each(|it| it.dismissal.notify_one());
    }

    async fn finish(&mut self, _: bool) {
        let _ = self.keep_only(0, &[]).await;
    }
}

impl Daemon {
    fn spawn(device: &Device, guest: &Arc<Guest>) -> Arc<Self> {
        let daemon = Arc::new(Self {
            device: device.clone(),
            guest: guest.clone(),
            health: watch::Sender::new(Health::Starting),
            dismissal: Notify::new(),
            haste: Notify::new(),
        });
        let tended = daemon.clone();
        tokio::spawn(async move { tended.health.send_replace(tended.tend().await) });
        daemon
    }

    async fn until(&self, wanted: impl Fn(&Health) -> bool) -> Health {
        let mut health = self.health.subscribe();
        health
            .wait_for(wanted)
            .await
            .map_or(Health::Dismissed, |it| it.clone())
    }

    /// Runs one process after another, and gives the daemon's last health.
    async fn tend(&self) -> Health {
        let (mut back_off, mut has_been_ready, mut refusing) = (BackOff::default(), false, false);
        loop {
            let (began, mut was_ready) = (Instant::now(), false);
            let exit = self.run(|| {
                (has_been_ready, was_ready) = (true, true);
                if std::mem::take(&mut refusing) {
                    note(format!("the daemon of {} runs again", self.device));
                }
            });
            let exit = exit.await.unwrap_or_else(|error| {
                Some(Exit {
                    how: format!("cannot be run ({})", error.message()),
                    refused: true,
                })
            });
            self.health
                .send_replace(match has_been_ready && !was_ready {
                    true => Health::Faltering,
                    false => Health::Starting,
                });
            // A destroyed guest's daemons end as they should.
            let Some(Exit { how, refused }) =
                exit.filter(|_| self.guest.state() != Ok(State::Destroyed))
            else {
                return Health::Dismissed;
            };
            let ended = format!("the daemon of {} {how}", self.device);
            if !has_been_ready {
                return Health::Failed(
                    Error::new(ErrorKind::Other, ended).remedy("its own message, above, says why"),
                );
            } else if !refused {
                note(format!("{ended}; starting it again"));
            } else if !std::mem::replace(&mut refusing, true) {
                let longest = Time(BackOff::LONGEST_AFTER_REFUSAL);
                complain(
                    &Error::new(
                        ErrorKind::Other,
                        format!("{ended} before it was ready; its own message, above, says why"),
                    )
                    .remedy(format!(
                        "the device waits, and its daemon is tried again, at least every {longest}"
                    )),
                );
            }
            select! {
                () = sleep(if refused { back_off.after_refusal() } else { back_off.after(began.elapsed()) }) => {}
                () = self.haste.notified() => back_off = BackOff::default(),
                () = self.dismissal.notified() => return Health::Dismissed,
            }
        }
    }

    /// Runs one process until it ends. Gives nothing if it was dismissed.
    async fn run(&self, mut on_ready: impl FnMut()) -> Result<Option<Exit>> {
        let (mut child, notices) = self.start()?;
        let (mut ready, mut notice) = (false, [0; 512]);
        let mut patience = std::pin::pin!(sleep(PATIENCE));
        loop {
            select! {
                biased;
                Ok(len) = notices.recv(&mut notice), if !ready => {
                    ready = notice[..len].split(|&byte| byte == b'\n').any(|line| line == service::READY);
                    if ready {
                        on_ready();
                        self.health.send_replace(Health::Ready);
                    }
                }
                () = self.dismissal.notified() => break,
                status = child.wait() => {
                    let status = status?;
                    return Ok(Some(Exit { how: format!("has ended ({status})"), refused: !ready && status.code().is_some() }));
                }
                () = &mut patience, if !ready => {
                    child.start_kill()?;
                    return Ok(Some(Exit { how: format!("is still not ready after {}", Time(PATIENCE)), refused: false }));
                }
            }
        }
        for (pid, signal) in child
            .id()
            .into_iter()
            .cycle()
            .zip([Signal::SIGTERM, Signal::SIGCONT])
        {
            let _ = kill(Pid::from_raw(pid as i32), signal);
        }
        if timeout(PATIENCE, child.wait()).await.is_err() {
            note(format!(
                "killing the daemon of {}, which does not end",
                self.device
            ));
            let _ = child.start_kill();
        }
        Ok(None)
    }

    /// Starts the process, with a socket to which it says `READY=1` as it would to systemd.
    fn start(&self) -> Result<(Child, UnixDatagram)> {
        let (guest, words) = (
            self.guest.number(),
            self.device.command(self.guest.number()),
        );
        let name = format!(
            "khv-run/{}/{guest}/{}",
            std::process::id(),
            self.device.slot
        );
        let notices =
            std::os::unix::net::UnixDatagram::bind_addr(&SocketAddr::from_abstract_name(&name)?)?;
        notices.set_nonblocking(true)?;

        let mut command = Command::new(paths::find_program(&words[0])?);
        command
            .args(&words[1..])
            .stdin(Stdio::null())
            .stdout(Stdio::null());
        for (name, value) in Children::DEFAULTS {
            let key = self
                .device
                .kind
                .keys()
                .get(name)
                .filter(|_| self.device.given(name).is_empty());
            command.args(key.and_then(|key| key.word(value)));
        }
        command.env("NOTIFY_SOCKET", format!("@{name}"));
        // Ctrl-C must not take the disk away from a guest that is about to flush it.
        command.process_group(0);
        Ok((command.spawn()?, UnixDatagram::from_std(notices)?))
    }
}
