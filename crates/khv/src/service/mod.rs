//! A guest's daemons as systemd units (`docs/systemd.md`).
//!
//! The templates in `packaging/systemd` reach nothing. What one instance may reach is written as a
//! drop-in once the guest exists: a generator would run too early to know the guest's number, and
//! would go stale when its file is edited.

mod access;
mod drop_in;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

pub use self::access::make_socket_folders;
use self::drop_in::DropIn;
use crate::config::Device;
use crate::{Context, Error, Name, Result};

const RUNTIME_UNITS: &str = "/run/systemd/system";
/// After the templates' own `00-confine.conf`, and before an administrator's `override.conf`.
const DROP_IN: &str = "10-guest.conf";
/// Holds a file for each guest that a service has made, which lists its units.
const LEDGERS: &str = "/run/khv/services";

/// The device units of one guest.
#[derive(Debug)]
pub struct Units {
    guest: Name,
    ledger: PathBuf,
}

impl Units {
    /// Those of the guest with this name, whether or not it has any.
    pub fn of(guest: &Name) -> Self {
        Self {
            guest: guest.clone(),
            ledger: Path::new(LEDGERS).join(guest.as_str()),
        }
    }

    /// Whether they have been started, by this process or another, and not forgotten.
    pub fn exist(&self) -> bool {
        self.ledger.exists()
    }

    /// Starts a unit for each device of guest `number`, and returns when all are ready.
    pub fn start(&self, number: u32, devices: &[Device]) -> Result<()> {
        let describe = |device| DropIn::new(&self.guest, number, device).context(|| device);
        let drop_ins = devices.iter().map(describe).collect::<Result<Vec<_>>>()?;
        let units = Vec::from_iter(drop_ins.iter().map(|it| it.unit.clone()));
        write(&self.ledger, &units.join("\n"))?;
        if units.is_empty() {
            return Ok(());
        }

        access::open_guest(number)?;
        for drop_in in &drop_ins {
            drop_in.grants.iter().for_each(access::Grant::apply);
            write(&drop_in_folder(&drop_in.unit).join(DROP_IN), &drop_in.text)?;
        }
        // systemd reads a unit afresh unless something has kept it loaded, and a reload is slow.
        let stale = systemctl(&["show", "--value", "--property=NeedDaemonReload"], &units)?;
        if stale.contains("yes") {
            systemctl(&["daemon-reload"], &[])?;
        }
        let logs = format!("`journalctl -u 'khv-*@{}-*'` says why", self.guest);
        systemctl(&["start"], &units)
            .map(drop)
            .map_err(|error| error.remedy(logs))
    }

    /// Has systemd stop them. It does so only after the guest's own unit, so this cannot wait.
    pub fn stop(&self) -> Result<()> {
        match self.listed() {
            units if units.is_empty() => Ok(()),
            units => systemctl(&["stop", "--no-block"], &units).map(drop),
        }
    }

    /// Removes what [`start`](Self::start) wrote.
    pub fn forget(&self) -> Result<()> {
        for folder in self.listed().iter().map(|unit| drop_in_folder(unit)) {
            let _ = fs::remove_file(folder.join(DROP_IN));
            // Unless it holds an administrator's files.
            let _ = fs::remove_dir(folder);
        }
        match self.exist() {
            true => fs::remove_file(&self.ledger).context(|| self.ledger.display()),
            false => Ok(()),
        }
    }

    fn listed(&self) -> Vec<String> {
        let ledger = fs::read_to_string(&self.ledger).unwrap_or_default();
        ledger.lines().map(String::from).collect()
    }
}

fn drop_in_folder(unit: &str) -> PathBuf {
    Path::new(RUNTIME_UNITS).join(format!("{unit}.d"))
}

fn write(path: &Path, text: &str) -> Result<()> {
    path.parent()
        .map_or(Ok(()), fs::create_dir_all)
        .and_then(|()| fs::write(path, text))
        .context(|| format!("cannot write {}", path.display()))
}

fn systemctl(arguments: &[&str], units: &[String]) -> Result<String> {
    output(Command::new("systemctl").args(arguments).args(units))
}

/// Runs a program, and returns what it prints. The error is its first complaint.
fn output(command: &mut Command) -> Result<String> {
    let program = command.get_program().display().to_string();
    let output = command
        .env_remove("NOTIFY_SOCKET")
        .stdin(Stdio::null())
        .output()
        .context(|| format!("cannot run {program}"))?;
    if output.status.success() {
        return Ok(String::from_utf8_lossy(&output.stdout).into_owned());
    }
    let complaint = String::from_utf8_lossy(&output.stderr);
    Err(Error::new(match complaint.lines().next() {
        Some(line) => line.into(),
        None => format!("{program} failed ({})", output.status),
    }))
}
