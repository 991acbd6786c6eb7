//! A guest's file, `guest.toml`: the guest, its devices, and what follows when it stops.

mod check;
mod devices;
mod disks;
mod keys;
mod parse;
mod text;
mod value;

use std::path::Path;
use std::time::Duration;

use serde::Serialize;

pub use self::check::check;
pub use self::devices::Device;
pub use self::keys::{DEVICES, GUEST_KEYS, Key, Kind};

use crate::{Error, Spec};

/// A guest and its devices.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Config {
    /// The guest itself.
    #[serde(flatten)]
    pub spec: Spec,
    /// How long it has to power off when it is asked to.
    pub stop_timeout: Duration,
    /// Its devices, each with a slot of its own.
    pub devices: Vec<Device>,
}

impl Config {
    /// A guest with a console and no other device.
    pub fn new(spec: Spec) -> Self {
        let console = Device::new(&keys::CONSOLE);
        Self {
            spec,
            stop_timeout: Duration::from_secs(30),
            devices: vec![console],
        }
    }

    /// Reads a file, or gives all its mistakes, each with its line and column.
    pub fn read(path: &Path) -> Result<Self, Vec<Error>> {
        Self::parse(&text::read(path).map_err(|error| vec![error])?, path)
    }

    /// Like [`read`](Self::read), for bytes that stand for the file at `path`.
    pub fn parse(bytes: &[u8], path: &Path) -> Result<Self, Vec<Error>> {
        parse::parse(&text::Text::decode(bytes, path).map_err(|error| vec![error])?)
    }

    /// Adds a device of the kind that a file calls `table`, given its main key: a disk's path, say.
    pub fn add(&mut self, table: &str, value: &str) -> crate::Result<()> {
        let kind = DEVICES.iter().find(|kind| kind.table == table);
        let kind = kind.ok_or_else(|| Error::new(format!("there is no kind of device {table}")))?;
        let mut device = Device::new(kind);
        device.settings.push((&kind.keys[0], value.into()));
        self.devices.push(device);
        self.arrange()
    }
}

/// Reads a duration. A bare number is seconds, as it is for timeout(1).
pub fn parse_timeout(text: &str) -> crate::Result<Duration> {
    let time = match text.trim().parse::<f64>() {
        Ok(_) => khv_units::parse_duration(&format!("{}s", text.trim())),
        Err(_) => khv_units::parse_duration(text),
    };
    match time.map_err(Error::new)? {
        // Whoever writes `off` means to wait for ever, and zero would force a guest at once.
        Duration::ZERO if !text.contains('0') => {
            Err(Error::new(format!("this time cannot be {}", text.trim()))
                .remedy("give a long one, such as 1h, or 0 for no wait at all"))
        }
        time => Ok(time),
    }
}

/// The candidate that `word` is most likely a slip for.
fn nearest<'a>(word: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let word = word.to_lowercase();
    let likeness = |name: &&str| (strsim::jaro_winkler(&word, name) * 1000.0) as u32;
    candidates.into_iter().max_by_key(likeness)
}
