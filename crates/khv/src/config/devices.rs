//! A guest's devices: their slots, and the commands that serve them.

use std::fmt::{self, Display};

use khv_abi::MAX_SLOTS;
use serde::ser::{Serialize, SerializeMap, Serializer};

use super::Config;
use super::keys::{BALLOON, DEVICES, Key, Kind, Type};
use crate::{Error, Result, Spec};

/// One device of a guest.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Device {
    /// What it is.
    pub kind: &'static Kind,
    /// Its slot. Linux names disks and network interfaces in the order of their slots.
    pub slot: u32,
    /// Each key that was given, with its value as the daemon takes it. A false flag is left out.
    pub(crate) settings: Vec<(&'static Key, String)>,
    /// The keys that were given, and left out of those.
    pub(super) declined: Vec<&'static str>,
    /// For one of several disks that was given no serial, the one that it gets.
    pub(super) chosen_serial: Option<String>,
}

impl Device {
    pub(crate) fn new(kind: &'static Kind) -> Self {
        Self {
            kind,
            slot: 0,
            settings: Vec::new(),
            declined: Vec::new(),
            chosen_serial: None,
        }
    }

    /// The value of a key, if it was given.
    pub fn get(&self, name: &str) -> Option<&str> {
        let setting = self.settings.iter().find(|(key, _)| key.name == name);
        setting.map(|(_, value)| value.as_str())
    }

    /// Each value of a key that takes several.
    pub(crate) fn all(&self, name: &str) -> impl Iterator<Item = &str> {
        let settings = self
            .settings
            .iter()
            .filter(move |(key, _)| key.name == name);
        settings.map(|(_, value)| value.as_str())
    }

    /// Gives a key a value, or one more value, as its daemon's flag takes it.
    pub fn give(&mut self, name: &str, value: &str) -> Result<()> {
        let key = self.kind.keys().find(|key| key.name == name);
        let key = key.ok_or_else(|| Error::new(format!("{self} has no key {name}")))?;
        self.settings.push((key, value.into()));
        Ok(())
    }

    /// The daemon's name and its arguments. Each value is joined to its flag, so none can pass for one.
    pub fn command(&self, guest: impl Display) -> Vec<String> {
        let mut words: Vec<_> = self
            .kind
            .command
            .iter()
            .map(|word| word.to_string())
            .collect();
        // `khv attach` takes its guest as every subcommand of `khv` does.
        words.extend((words[0] != "khv").then(|| "--guest".into()));
        words.extend([guest.to_string(), format!("--slot={}", self.slot)]);
        for (key, value) in self.settings.iter().filter(|(key, _)| key.name != "slot") {
            words.extend(self.kind.flag(key).map(|flag| match key.takes {
                Type::Flag => flag,
                _ => format!("{flag}={value}"),
            }));
        }
        words.extend(self.chosen_serial.iter().map(|it| format!("--serial={it}")));
        words
    }
}

/// Such as `disk /srv/root.img`.
impl Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.kind.table)?;
        self.get("path")
            .or(self.get("tap"))
            .iter()
            .try_for_each(|what| write!(f, " {what}"))
    }
}

impl Serialize for Device {
    fn serialize<S: Serializer>(&self, serializer: S) -> std::result::Result<S::Ok, S::Error> {
        let mut map = serializer.serialize_map(None)?;
        map.serialize_entry("slot", &self.slot)?;
        map.serialize_entry("kind", self.kind.table)?;
        map.serialize_entry("command", &self.command("GUEST"))?;
        map.end()
    }
}

impl Config {
    /// Gives each device the slot that it asks for, or else the first free one, each disk a serial
    /// and each share a tag.
    /// A guest with less than all its memory assured gets a balloon, without which it could not grow.
    pub fn arrange(&mut self) -> Result<()> {
        let grows = self
            .spec
            .min_memory
            .is_some_and(|least| least < self.spec.memory);
        if grows && !self.devices.iter().any(|device| *device.kind == BALLOON) {
            self.devices.push(Device::new(&BALLOON));
        }
        for balloon in self.devices.iter_mut().filter(|it| *it.kind == BALLOON) {
            let decided = |name| balloon.get(name).is_some();
            if grows && !(decided("auto") || decided("size") || balloon.declined.contains(&"auto"))
            {
                balloon.settings.push((&BALLOON.keys[0], "on".into()));
            }
        }
        if self.devices.len() > MAX_SLOTS {
            return Err(Error::new(format!(
                "it has {} devices, with its console, and a guest has {MAX_SLOTS} slots",
                self.devices.len()
            ))
            .remedy("remove some"));
        }
        self.devices
            .sort_by_key(|device| DEVICES.iter().position(|kind| kind == device.kind));
        let asked = |device: &Device| device.get("slot").and_then(|slot| slot.parse().ok());
        let taken: Vec<u32> = self.devices.iter().filter_map(asked).collect();
        let mut free = (0..).filter(|slot| !taken.contains(slot));
        for device in &mut self.devices {
            device.slot = asked(device).or_else(|| free.next()).unwrap_or_default();
        }
        self.choose_serials();

        let shares = self
            .devices
            .iter_mut()
            .filter(|device| device.kind.table == "share");
        for (count, share) in (1..)
            .zip(shares)
            .filter(|(_, share)| share.get("tag").is_none())
        {
            let tag = if count == 1 {
                "share".into()
            } else {
                format!("share{count}")
            };
            share.settings.extend(
                share
                    .kind
                    .keys()
                    .find(|key| key.name == "tag")
                    .map(|key| (key, tag)),
            );
        }
        Ok(())
    }

    /// The guest to create. Its command line asks the sample guest, or systemd, to mount each share.
    pub fn guest(&self) -> Spec {
        let mut spec = self.spec.clone();
        for share in self
            .devices
            .iter()
            .rev()
            .filter(|device| device.kind.table == "share")
        {
            let tag = share.get("tag").unwrap_or_default();
            let mount = share
                .get("mount")
                .map_or(format!("/mnt/{tag}"), String::from);
            if mount != "off" {
                let words =
                    format!("khv.share={tag}:{mount} systemd.mount-extra={tag}:{mount}:virtiofs ");
                spec.boot.append.insert_str(0, &words);
            }
        }
        spec
    }
}
