//! `khv reload`: applying a guest's edited file while the guest runs.

use std::convert::Infallible;
use std::fs::{self, DirBuilder};
use std::os::unix::fs::DirBuilderExt;
use std::time::Duration;

use khv_abi::MAX_SLOTS;
use khv_client::control::{self, Reply};
use khv_client::{Context, Error, ErrorKind, Result, paths};
use khv_options::{Resource, console, vsock};
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};
use tokio::time::timeout;

use super::launcher::Launcher;
use super::life::Life;
use super::outlet::note;
use super::watch::blocking;
use crate::config::{Config, Device, differences, pair_up};

/// Long enough for several daemons to start on a slow board.
const PATIENCE: Duration = Duration::from_secs(300);

#[derive(Serialize, Deserialize)]
#[serde(tag = "command", rename_all = "kebab-case")]
enum Request {
    Reload,
    /// From a khv-vsock that was started by hand, and needs the guest's one vsock device.
    ReleaseVsock,
    /// From `khv detach`.
    Release {
        slot: u32,
    },
}

/// What became of each change in a guest's file.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Reloaded {
    /// What is wrong with the file. If anything is, nothing has changed.
    pub problems: Vec<Error>,
    /// The changes that are in effect now.
    pub applied: Vec<String>,
    /// Those that wait for the guest's next boot.
    pub waiting: Vec<String>,
}

/// Has the supervisor of a guest read its file again.
pub fn reload(guest: u32) -> Result<Reloaded> {
    control::ask(&paths::supervisor_socket(guest), &Request::Reload, PATIENCE).map_err(|error| {
        match error.kind() {
            ErrorKind::NotFound => error
                .reworded("no `khv run` and no unit supervises it")
                .remedy("change it with `khv set` and `khv resize`, or start a daemon for it"),
            ErrorKind::Protocol | ErrorKind::TimedOut => error
                .reworded("its supervisor did not answer, as when the guest stops meanwhile")
                .remedy("see `khv show`, and try again"),
            _ => error,
        }
    })
}

/// Has the supervisor of a guest, if it has one, end the daemon that it has in a slot, if any.
pub fn release(guest: u32, slot: u32) -> Result<()> {
    match control::ask::<Reloaded>(
        &paths::supervisor_socket(guest),
        &Request::Release { slot },
        PATIENCE,
    ) {
        Err(error) if error.kind() != ErrorKind::NotFound => Err(error),
        _ => Ok(()),
    }
}

/// The supervisor's socket.
pub(super) struct Requests(UnixListener);

impl Requests {
    pub fn listen(guest: u32) -> Result<Self> {
        let path = paths::supervisor_socket(guest);
        let _ = fs::remove_file(&path);
        fs::create_dir_all(paths::RUN_DIR)
            .and_then(|()| {
                DirBuilder::new()
                    .recursive(true)
                    .mode(0o700)
                    .create(paths::folder(&path))
            })
            .and_then(|()| UnixListener::bind(&path).map(Self))
            .context(|| {
                format!(
                    "`khv reload` will not work: cannot listen at {}",
                    path.display()
                )
            })
    }

    async fn next(this: Option<&Self>) -> (Request, UnixStream) {
        let Some(Self(listener)) = this else {
            return std::future::pending().await;
        };
        loop {
            let Ok((mut stream, _)) = listener.accept().await else {
                tokio::time::sleep(Duration::from_millis(100)).await;
                continue;
            };
            let (mut line, mut reader) = (Vec::new(), BufReader::new((&mut stream).take(4096)));
            let _ = timeout(Duration::from_secs(5), reader.read_until(b'\n', &mut line)).await;
            match serde_json::from_slice(&line) {
                Ok(request) => return (request, stream),
                Err(error) => answer(stream, Err(error.into())).await,
            }
        }
    }

    /// Serves requests for as long as it is polled.
    pub async fn serve<L: Launcher>(this: Option<&Self>, life: &mut Life<L>) -> Infallible {
        loop {
            let (request, stream) = Self::next(this).await;
            let outcome = match request {
                Request::Reload => life.reload().await,
                Request::Release { slot } => {
                    life.release(slot).await;
                    Ok(Reloaded::default())
                }
                Request::ReleaseVsock => {
                    life.release_vsock().await;
                    Ok(Reloaded::default())
                }
            };
            answer(stream, outcome).await;
        }
    }

    /// Refuses requests for as long as it is polled.
    pub async fn put_off(this: Option<&Self>) -> Infallible {
        let error = Error::new(ErrorKind::State, "it is about to boot")
            .remedy("every try to boot reads its file anyway");
        loop {
            answer(Self::next(this).await.1, Err(error.clone())).await;
        }
    }
}

async fn answer(mut stream: UnixStream, outcome: Result<Reloaded>) {
    let line = serde_json::to_string(&Reply::from(outcome)).unwrap_or_default() + "\n";
    let _ = timeout(Duration::from_secs(5), stream.write_all(line.as_bytes())).await;
}

impl Reloaded {
    fn add(&mut self, change: String, outcome: Result<bool>) {
        match outcome {
            Ok(true) => self.applied.push(change),
            Ok(false) => self.waiting.push(change),
            Err(error) => self.waiting.push(format!("{change} ({})", error.message())),
        }
    }
}

impl<L: Launcher> Life<L> {
    async fn reload(&mut self) -> Result<Reloaded> {
        if self.config.spec.file.is_none() {
            return Err(
                Error::new(ErrorKind::NotFound, "it was started with no file")
                    .remedy("run it with `khv run FILE`"),
            );
        }
        let mut report = Reloaded::default();
        match self.read_file().await {
            Ok(new) => {
                self.reload_guest(&new, &mut report).await;
                self.reload_devices(&new.devices, &mut report).await;
            }
            Err(problems) => report.problems = problems,
        }
        self.save();
        report
            .applied
            .iter()
            .for_each(|change| note(format!("{} has a change in effect: {change}", self.title)));
        Ok(report)
    }

    async fn reload_guest(&mut self, new: &Config, report: &mut Reloaded) {
        if std::mem::replace(&mut self.config.stop_timeout, new.stop_timeout) != new.stop_timeout {
            report.applied.push("stop_timeout".into());
        }
        let (made, new) = (self.made.clone(), new.guest());
        for key in differences(&made, &new) {
            let mut spec = self.made.clone();
            match key.as_str() {
                "on_reboot" => spec.on_reboot = new.on_reboot,
                "on_crash" => spec.on_crash = new.on_crash,
                "harts" | "max_harts" if made.hart_ids == new.hart_ids => {
                    (spec.harts, spec.max_harts) = (new.harts, new.max_harts)
                }
                _ => {
                    report.waiting.push(key);
                    continue;
                }
            }
            let (wanted, resizes) = (spec.clone(), key.ends_with("harts"));
            let outcome = self
                .with_guest(move |board, guest| match resizes {
                    true => guest.resize(
                        board,
                        Some(wanted.harts),
                        wanted.max_harts.or(Some(wanted.harts)),
                    ),
                    false => guest.amend(board, &wanted),
                })
                .await;
            if outcome.is_ok() {
                let own = &mut self.config.spec;
                (own.harts, own.max_harts, own.on_reboot, own.on_crash) =
                    (spec.harts, spec.max_harts, spec.on_reboot, spec.on_crash);
                self.made = spec;
            }
            report.add(key, outcome.map(|()| true));
        }
    }

    async fn reload_devices(&mut self, new: &[Device], report: &mut Reloaded) {
        let pairs = pair_up(&self.config.devices, new);
        for (_, device) in self
            .config
            .devices
            .iter()
            .enumerate()
            .filter(|(index, _)| !pairs.contains(&Some(*index)))
        {
            report.waiting.push(format!("the removal of {device}"));
        }
        for (device, old) in new.iter().zip(pairs) {
            let Some(old) = old else {
                report.add(
                    format!("the new {device}"),
                    self.add_device(device.clone()).await,
                );
                continue;
            };
            for key in device.kind.keys().all() {
                let values = device.given(&key.name);
                if values != self.config.devices[old].given(&key.name) {
                    report.add(
                        format!("{} of {device}", key.name),
                        self.change(old, key, &values).await,
                    );
                }
            }
        }
    }

    /// Starts a device's daemon beside the others, which keep their slots until the next boot.
    async fn add_device(&mut self, mut device: Device) -> Result<bool> {
        let labels = |device: &Device| {
            let resources = device
                .any_options()
                .resources()
                .unwrap_or_default()
                .into_iter();
            resources
                .filter(|it| matches!(it, Resource::Label(..) | Resource::Address(..)))
                .map(|it| format!("{it:?}"))
        };
        let taken: Vec<_> = self.config.devices.iter().flat_map(labels).collect();
        let slots = self.guest.slots()?;
        let is_free = |slot: &u32| !slots.iter().any(|it| it.slot == *slot);
        let slot = match device.any_options().flags().slot {
            // Linux takes no second one, so it has to replace one that is there for `khv exec`.
            asked
                if device.options::<vsock::Options>().is_some()
                    && slots.iter().any(|it| it.is_vsock()) =>
            {
                match asked {
                    Some(_) => None,
                    None => self.release_vsock().await,
                }
            }
            Some(asked) => Some(asked).filter(is_free),
            None => (0..MAX_SLOTS as u32).find(is_free),
        };
        // A UART has to be in the device tree.
        let is_uart = device
            .options()
            .is_some_and(|it: &console::Options| it.uart);
        let Some(slot) =
            slot.filter(|_| !is_uart && !labels(&device).any(|it| taken.contains(&it)))
        else {
            return Ok(false);
        };
        device.slot = slot;
        if let Err(error) = self
            .launcher
            .launch(&self.guest, std::slice::from_ref(&device))
            .await
        {
            self.launcher.end(slot).await;
            return Err(error);
        }
        self.config.devices.push(device);
        Ok(true)
    }

    /// Gives a running daemon a key's new value, if it has a setting of that name.
    async fn change(
        &mut self,
        index: usize,
        key: &'static khv_options::Key,
        values: &[&str],
    ) -> Result<bool> {
        let socket = paths::control_socket(self.guest.number(), self.config.devices[index].slot);
        let default = key
            .flag
            .get_default_values()
            .first()
            .and_then(|it| it.to_str());
        let ours = L::DEFAULTS
            .iter()
            .find(|it| it.0 == key.name)
            .map(|it| it.1);
        let Some(value) = values
            .first()
            .copied()
            .or(ours)
            .or(default)
            .map(String::from)
        else {
            return Ok(false);
        };
        let mut changed = self.config.devices[index].clone();
        changed.set(&key.name, values)?;
        let applied = blocking(move || {
            match control::stats(&socket)?
                .settings
                .iter()
                .any(|it| it == key.long())
            {
                true => control::set(&socket, &[(key.long(), &value)]).map(|()| true),
                false => Ok(false),
            }
        })
        .await?;
        if applied {
            self.retuned.insert(changed.slot);
            self.config.devices[index] = changed;
        }
        Ok(applied)
    }
}
