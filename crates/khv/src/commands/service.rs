//! `khv service`.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use khv::config::{self, Config};
use khv::run::supervise;
use khv::service::{self, Units};
use khv::signals::{ENDING, Signals};
use khv::{Board, Context, Error, Guest, GuestRef, Name, Result, note};
use khv_net::{Mac, TapOptions, Wire};

use super::check::report;
use super::run::conclude;
use super::{DONE, Outcome, life};

#[derive(clap::Subcommand)]
pub enum Service {
    /// Like `khv run`, but each daemon is a confined systemd unit
    Guest {
        /// The guest's name
        name: Name,
        /// Its file
        file: PathBuf,
    },
    /// Set a tap up, and leave it to one user
    Tap(Tap),
}

impl Service {
    pub fn run(self) -> Outcome {
        match self {
            Self::Guest { name, file } => guest(&name, &file),
            Self::Tap(tap) => tap.run(),
        }
    }
}

fn guest(name: &Name, file: &Path) -> Outcome {
    // From before the guest exists, so that no signal can leave it behind.
    let ending = Signals::catch(ENDING)?;
    let label = file.display().to_string();
    let mut config = match Config::read(file) {
        Ok(config) => config,
        Err(mistakes) => return report(&mistakes),
    };
    if let Some(other) = config.spec.name.replace(name.clone())
        && other != *name
    {
        return Err(Error::new(format!("{label} names its guest {other}"))
            .remedy(format!("remove the name, or rename the file {other}.toml")));
    }

    let board = Board::open()?;
    let units = Units::of(name);
    let (guest, started) = match adopt(&board, name, &units)? {
        Some(guest) => (guest, Ok(())),
        None => {
            service::make_socket_folders(&config).context(|| &label)?;
            let problems = config::check(&[(label, config.clone())], Some(&board))?;
            if !problems.is_empty() {
                return report(&problems);
            }
            let guest = board.create(&config.guest())?;
            let started = units.start(guest.number(), &config.devices);
            (guest, started)
        }
    };
    // systemd tends the daemons, which leaves the guest alone to be supervised.
    config.devices.clear();
    let title = board.title(guest.number());
    let end = started.and_then(|()| supervise(&board, &guest, &config, &ending));
    units.stop().unwrap_or_else(note);
    let outcome = conclude(&board, guest, &title, end);
    if board.find(&GuestRef::Name(name.clone()))?.is_none() {
        units.forget()?;
    }
    outcome
}

/// The guest that a killed predecessor left running. One that has stopped is cleared away.
fn adopt(board: &Board, name: &Name, units: &Units) -> Result<Option<Guest>> {
    match board.find(&GuestRef::Name(name.clone()))? {
        // The checks will refuse the name.
        Some(_) if !units.exist() => return Ok(None),
        Some(guest) if guest.state()?.is_active() => {
            note(format!("taking over {}", board.title(guest.number())));
            khv_daemon::notify_ready();
            return Ok(Some(guest));
        }
        Some(guest) => life::destroy(board, guest).map(drop)?,
        None => {}
    }
    units.stop().and_then(|()| units.forget()).map(|()| None)
}

#[derive(clap::Args)]
pub struct Tap {
    /// The tap, which is created if it is missing
    name: String,
    /// Put it into this bridge, unless that is empty
    #[arg(long, value_name = "NAME")]
    bridge: Option<String>,
    /// Its MTU
    #[arg(long, value_name = "BYTES")]
    mtu: Option<u16>,
    /// Leave it to the owner of this file [default: to root]
    #[arg(long, value_name = "PATH")]
    for_owner_of: Option<PathBuf>,
    /// Delete it instead
    #[arg(long, conflicts_with_all = ["bridge", "mtu", "for_owner_of"])]
    delete: bool,
}

impl Tap {
    fn run(self) -> Outcome {
        // systemd picks a unit's user as it starts, and tells no command the number.
        let owner = match &self.for_owner_of {
            Some(path) => path.metadata().context(|| path.display())?.uid(),
            None => 0,
        };
        let machine = std::fs::read_to_string("/etc/machine-id").unwrap_or_default();
        let wire = Wire::tap(&TapOptions {
            name: Some(&self.name),
            bridge: self.bridge.as_deref().filter(|name| !name.is_empty()),
            mtu: self.mtu,
            address: Some(Mac::derive(&format!("{machine} {}", self.name)).for_host()),
            ..TapOptions::default()
        });
        wire.and_then(|wire| match self.delete {
            true => wire.delete(),
            false => wire.reserve_for(owner),
        })
        .map_err(Error::new)?;
        DONE
    }
}
