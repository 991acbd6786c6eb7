//! Starting and stopping the device units of one guest.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use khv_client::{Context, Name, Result, paths};

use super::drop_in::DropIn;
use super::program::output;
use super::{access, sockets, switches};
use crate::config::{Config, Device};
use crate::guest::Guest;
use crate::supervise::launcher::Launcher;
use crate::supervise::outlet::complain;

/// After the templates' own `00-confine.conf`, and before an administrator's `override.conf`.
const DROP_IN: &str = "10-guest.conf";

/// The launcher of `khv-guest@.service`.
#[derive(Debug)]
pub struct Units {
    guest: Name,
    /// Lists the units, one a line. It exists for as long as a guest that a service has made.
    ledger: PathBuf,
}

impl Units {
    /// Those of the guest with this name, whether or not it has any.
    pub fn of(guest: &Name) -> Self {
        Self {
            guest: guest.clone(),
            ledger: Path::new(paths::RUN_DIR)
                .join("services")
                .join(guest.as_str()),
        }
    }

    /// Whether a service has made the guest of this name.
    pub fn exist(&self) -> bool {
        self.ledger.exists()
    }

    /// Says that it is about to.
    pub fn begin(&self) -> Result<()> {
        self.list(&self.listed())
    }

    fn listed(&self) -> Vec<String> {
        fs::read_to_string(&self.ledger)
            .unwrap_or_default()
            .lines()
            .map(String::from)
            .collect()
    }

    fn list(&self, units: &[String]) -> Result<()> {
        write(&self.ledger, &units.join("\n"))
    }

    fn in_slot(&self, slot: u32) -> Option<String> {
        self.listed()
            .into_iter()
            .find(|unit| unit.ends_with(&format!("-{slot}.service")))
    }

    /// Removes what was written for these units, and takes back what they were granted.
    async fn forget(&self, units: &[String]) -> Result<()> {
        for unit in units {
            let _ = fs::remove_file(drop_in_file(unit));
            // Unless it holds an administrator's files.
            let _ = fs::remove_dir(paths::folder(&drop_in_file(unit)));
        }
        access::revoke(units).await.err().iter().for_each(complain);
        self.list(&Vec::from_iter(
            self.listed().into_iter().filter(|it| !units.contains(it)),
        ))
    }

    async fn stop(&self, units: &[String]) -> Result<()> {
        systemctl(&["stop"], units).await?;
        self.forget(units).await
    }
}

impl Launcher for Units {
    const OUTLIVES_SUPERVISOR: bool = true;

    fn make_ready_for(&self, config: &Config) -> Result<()> {
        sockets::make_folders(config)?;
        switches::start(config)
    }

    async fn launch(&mut self, guest: &Arc<Guest>, devices: &[Device]) -> Result<()> {
        let mut units = Vec::new();
        for device in devices {
            let drop_in = DropIn::new(&self.guest, guest.number(), device).context(|| device);
            if let Some(unit) = self
                .in_slot(device.slot)
                .filter(|it| drop_in_file(it).exists())
            {
                // A file may have been replaced since.
                grant(&unit, &drop_in.map(|it| it.grants).unwrap_or_default()).await;
                units.push(unit);
                continue;
            }
            let DropIn { unit, text, grants } = drop_in?;
            if units.is_empty() {
                access::open_guest(guest.number()).await?;
            }
            self.list(&Vec::from_iter(
                self.listed()
                    .into_iter()
                    .filter(|it| *it != unit)
                    .chain([unit.clone()]),
            ))?;
            grant(&unit, &grants).await;
            write(&drop_in_file(&unit), &text)?;
            units.push(unit);
        }
        // systemd reads a unit afresh unless something has kept it loaded, and a reload is slow.
        if systemctl(&["show", "--value", "--property=NeedDaemonReload"], &units)
            .await?
            .contains("yes")
        {
            output("systemctl", ["daemon-reload"]).await?;
        }
        let logs = format!("`journalctl -u 'khv-*@{}-*'` says why", self.guest);
        systemctl(&["start"], &units)
            .await
            .map(drop)
            .map_err(|error| error.remedy(logs))
    }

    async fn keep_only(&mut self, guest: u32, devices: &[Device]) -> Result<bool> {
        let mut leaving = self.listed();
        for device in devices {
            let Some(running) = self.in_slot(device.slot) else {
                continue;
            };
            // A daemon keeps a file that has lost its name, which no new drop-in could give it.
            let stays = DropIn::new(&self.guest, guest, device).map_or(
                true,
                |DropIn { unit, text, .. }| {
                    unit == running
                        && fs::read_to_string(drop_in_file(&unit)).is_ok_and(|it| it == text)
                },
            );
            leaving.retain(|it| !stays || *it != running);
        }
        self.stop(&leaving).await.map(|()| !leaving.is_empty())
    }

    async fn end(&mut self, slot: u32) {
        self.stop(self.in_slot(slot).as_slice())
            .await
            .err()
            .iter()
            .for_each(complain);
    }

    /// systemd stops them only after the guest's own unit, so this cannot wait.
    async fn dismiss(&mut self) {
        systemctl(&["stop", "--no-block"], &self.listed())
            .await
            .err()
            .iter()
            .for_each(complain);
    }

    async fn finish(&mut self, kept: bool) {
        self.forget(&self.listed())
            .await
            .err()
            .iter()
            .for_each(complain);
        if !kept {
            let _ = fs::remove_file(&self.ledger);
        }
    }
}

async fn grant(unit: &str, grants: &[access::Grant]) {
    for grant in grants {
        // The file's mode may well be enough, and if not, its daemon says so.
        grant.apply(unit).await.err().iter().for_each(complain);
    }
}

fn drop_in_file(unit: &str) -> PathBuf {
    format!("/run/systemd/system/{unit}.d/{DROP_IN}").into()
}

fn write(path: &Path, text: &str) -> Result<()> {
    let written = fs::create_dir_all(paths::folder(path)).and_then(|()| fs::write(path, text));
    written.context(|| format!("cannot write {}", path.display()))
}

async fn systemctl(arguments: &[&str], units: &[String]) -> Result<String> {
    match units.is_empty() {
        true => Ok(String::new()),
        false => {
            output(
                "systemctl",
                arguments
                    .iter()
                    .copied()
                    .chain(units.iter().map(String::as_str)),
            )
            .await
        }
    }
}
