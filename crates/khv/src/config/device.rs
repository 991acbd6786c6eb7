//! One device of a guest, and the command that serves it.

use std::any::Any;
use std::fmt::{self, Display};
use std::sync::Arc;

use khv_client::{Error, Result};
use khv_options::{FUNCTION, Kind, Options};
use serde::{Deserialize, Serialize};

/// A key's name, and its value as the daemon's flag takes it.
pub type Setting = (String, String);

/// One device of a guest. Its daemon's own parser has accepted it.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(into = "Saved", try_from = "Saved")]
pub struct Device {
    /// What it is.
    pub kind: &'static Kind,
    /// Its slot. Linux names disks and network interfaces in the order of their slots.
    pub slot: u32,
    given: Vec<Setting>,
    /// What `khv` adds, such as a serial that no other disk has.
    derived: Vec<Setting>,
    options: Arc<dyn Options>,
}

impl Device {
    /// A device with these settings, if its daemon would start with them.
    pub fn new(kind: &'static Kind, given: Vec<Setting>) -> Result<Self> {
        let options = parse(kind, &given)?;
        Ok(Self {
            kind,
            slot: 0,
            given,
            derived: Vec::new(),
            options,
        })
    }

    /// A device of the kind that a file calls `table`, given at most its main key: a disk's path, say.
    pub fn simple(table: &str, value: Option<&str>) -> Result<Self> {
        let kind = Kind::named(table)
            .ok_or_else(|| Error::invalid(format!("there is no kind of device {table}")))?;
        let main = kind.main_key().zip(value);
        Self::new(
            kind,
            Vec::from_iter(main.map(|(key, value)| (key.into(), value.into()))),
        )
    }

    /// The configuration space of the PCI function at this address.
    pub(crate) fn function(address: String, slot: u32) -> Result<Self> {
        Self::new(&FUNCTION, vec![("address".into(), address)]).map(|it| Self { slot, ..it })
    }

    /// Its options, whatever its kind.
    pub fn any_options(&self) -> &dyn Options {
        &*self.options
    }

    /// Its options, if they are of this type.
    pub fn options<T: Options>(&self) -> Option<&T> {
        (&*self.options as &dyn Any).downcast_ref()
    }

    /// The values that its user gave a key.
    pub fn given(&self, key: &str) -> Vec<&str> {
        let settings = self.given.iter().filter(|(name, _)| name == key);
        settings.map(|(_, value)| value.as_str()).collect()
    }

    /// Replaces the values of a key, and drops the keys that cannot be given with it.
    pub fn set(&mut self, key: &str, values: &[&str]) -> Result<()> {
        let keys = self.kind.keys();
        let stays =
            |(name, _): &Setting| name != key && (values.is_empty() || !keys.conflict(name, key));
        self.given.retain(stays);
        self.derived.retain(stays);
        self.given
            .extend(values.iter().map(|&value| (key.into(), value.into())));
        self.parse_again()
    }

    pub(super) fn derive(&mut self, key: &str, value: impl Display) -> Result<()> {
        self.derived.push((key.into(), value.to_string()));
        self.parse_again()
    }

    pub(super) fn forget_derived(&mut self) -> Result<()> {
        match std::mem::take(&mut self.derived).is_empty() {
            true => Ok(()),
            false => self.parse_again(),
        }
    }

    fn parse_again(&mut self) -> Result<()> {
        parse(self.kind, &[&self.given[..], &self.derived].concat()).map(|it| self.options = it)
    }

    /// The daemon's name and its arguments.
    pub fn command(&self, guest: impl Display) -> Vec<String> {
        let mut words = self.kind.start_of_command(&guest.to_string());
        words.push(format!("--slot={}", self.slot));
        for (name, value) in self.given.iter().chain(&self.derived) {
            // A flag that is hidden has no effect on a KHV guest's daemon.
            let key = self
                .kind
                .keys()
                .get(name)
                .filter(|key| name != "slot" && !key.flag.is_hide_set());
            words.extend(key.and_then(|key| key.word(value)));
        }
        words
    }
}

fn parse(kind: &'static Kind, settings: &[Setting]) -> Result<Arc<dyn Options>> {
    let this = |error: Error| Error::invalid(format!("this {} {}", kind.table, error.message()));
    // One daemon serves both kinds that have a `path`, and would take either's for the other's.
    if kind.main_key() == Some("path") && !settings.iter().any(|(name, _)| name == "path") {
        return Err(this(Error::invalid("needs the key path")));
    }
    let mut words = kind.start_of_command("GUEST");
    words.extend(
        settings
            .iter()
            .filter_map(|(name, value)| kind.keys().get(name)?.word(value)),
    );
    let options = kind.parse(&words).map_err(this)?;
    options.check().map_err(|error| error.context(kind.table))?;
    Ok(options)
}

impl PartialEq for Device {
    fn eq(&self, other: &Self) -> bool {
        (self.kind, self.slot, &self.given, &self.derived)
            == (other.kind, other.slot, &other.given, &other.derived)
    }
}

/// Such as `disk /srv/root.img`.
impl Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.kind.table)?;
        let main = self.kind.main_key().map(|key| self.given(key));
        main.iter()
            .flatten()
            .try_for_each(|what| write!(f, " {what}"))
    }
}

#[derive(Serialize, Deserialize)]
struct Saved {
    kind: String,
    slot: u32,
    given: Vec<Setting>,
    derived: Vec<Setting>,
}

impl From<Device> for Saved {
    fn from(
        Device {
            kind,
            slot,
            given,
            derived,
            ..
        }: Device,
    ) -> Self {
        Self {
            kind: kind.table.into(),
            slot,
            given,
            derived,
        }
    }
}

impl TryFrom<Saved> for Device {
    type Error = Error;

    fn try_from(
        Saved {
            kind,
            slot,
            given,
            derived,
        }: Saved,
    ) -> Result<Self> {
        let kind = Kind::named(&kind).ok_or(Error::invalid("it has an unknown kind of device"))?;
        let options = parse(kind, &[&given[..], &derived].concat())?;
        Ok(Self {
            kind,
            slot,
            given,
            derived,
            options,
        })
    }
}
