//! What the module keeps of a guest for the tools.

use std::path::{Path, PathBuf};
use std::time::Duration;

use khv_abi::ioctl::NOTE_SIZE;
use khv_abi::records::NOTE_VERSION;
use khv_client::{Context, Error, ErrorKind, Name, Result};
use serde::{Deserialize, Serialize};

use super::spec::{Policy, Spec};
use crate::board::Board;
use crate::board::channels::Joined;
use crate::board::cpus::Cpus;
use crate::board::files::Files;
use crate::board::owned::Owned;
use crate::board::tree::ROOT_TREE;
use crate::boot::image::Loaded;
use crate::boot::{Boot, Transport};

/// The tools' note on a guest.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Record {
    #[serde(default)]
    pub(crate) version: u32,
    /// The guest.toml that it was made from.
    pub file: Option<PathBuf>,
    /// Its name.
    pub name: Option<Name>,
    /// What it boots, by absolute paths.
    pub boot: Boot,
    /// What follows a reboot.
    pub on_reboot: Policy,
    /// What follows a crash.
    pub on_crash: Policy,
    /// The root's devices that it owns.
    pub owned: Vec<Owned>,
    /// The channels that it is a member of.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub channels: Vec<Joined>,
    /// How long its watchdog waits, from its next start on.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub watchdog: Option<Duration>,
    /// Its harts' interrupt files, if it owns them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) files: Option<Files>,
    /// Why it does not.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) plic_because: Option<String>,
    /// It is sealed, or has its seal off.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) sealed: bool,
    /// Kept here so that a start need not read the root's device tree.
    pub(crate) cpus: Cpus,
    /// The process that created the guest. Its daemons are younger.
    pub(crate) creator: u32,
    /// What was last put in memory. Once the guest has run, the memory no longer has it.
    pub(crate) loaded: Option<Loaded>,
}

impl Record {
    /// The record of a guest that owns no device yet, and has nothing in its memory.
    pub(super) fn new(board: &Board, spec: &Spec) -> Result<Self> {
        if spec.watchdog.is_some() {
            board.require(khv_abi::FEATURE_WATCHDOG)?;
        }
        if spec.boot.transport == Transport::Pci {
            board.require(khv_abi::FEATURE_PCI)?;
        }
        let cpus = Cpus::read(Path::new(ROOT_TREE), board.usable_harts()?)?;
        Ok(Self {
            version: NOTE_VERSION,
            file: spec.file.clone(),
            name: spec.name.clone(),
            boot: spec.boot.absolute()?,
            on_reboot: spec.on_reboot,
            on_crash: spec.on_crash,
            owned: Vec::new(),
            channels: Vec::new(),
            watchdog: spec.watchdog,
            sealed: spec.sealed,
            files: None,
            plic_because: None,
            cpus: if spec.cluster.is_some() {
                cpus.in_vm()
            } else {
                cpus
            },
            creator: std::process::id(),
            loaded: None,
        })
    }

    /// The watchdog's time as the firmware takes it.
    pub(super) fn watchdog_milliseconds(&self) -> u32 {
        self.watchdog
            .map_or(0, |it| it.as_micros().div_ceil(1000) as u32)
    }

    fn read(note: &[u8]) -> Result<Self> {
        let problem = match serde_json::from_slice::<Self>(note) {
            Ok(record) if record.version <= NOTE_VERSION => return Ok(record),
            Ok(record) => format!("it has version {}", record.version),
            Err(error) => error.to_string(),
        };
        Err(Error::new(
            ErrorKind::Unsupported,
            format!("its record was not written by this version of khv ({problem})"),
        )
        .remedy("use the khv that created it, or destroy the guest and create it again"))
    }
}

impl Board {
    /// The tools' note on a guest.
    pub fn record(&self, guest: u32) -> Result<Record> {
        Record::read(&self.read_note(guest).doing("read the guest's record")?)
    }

    pub(super) fn store(&self, guest: u32, record: &Record) -> Result<()> {
        let note = serde_json::to_vec(record)
            .map_err(|error| Error::from(error).remedy("rename the file"))?;
        if note.len() > NOTE_SIZE as usize {
            return Err(Error::invalid(format!(
                "its paths and command line exceed {NOTE_SIZE} bytes"
            ))
            .remedy("shorten them"));
        }
        self.commit(guest, &note)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// As the first release writes it.
    const VERSION_0: &str = r#"{"name":"web","boot":{"kernel":"/k","flat":false,"initrd":"/i","append":"quiet"},
        "on_reboot":"restart","on_crash":"keep","owned":[{"path":"/soc/rtc@101000",
        "registers":[{"start":1052672,"end":1056768}],"source":18,"properties":{"compatible":[0]}}],
        "cpus":{"count":3,"timebase":10000000,"extensions":["i"],"mmu":"riscv,sv57","block_sizes":{}},"creator":7,
        "loaded":{"entry":3221225472,"initrd":{"start":1,"end":2},"linux":true,"stamps":[[1,2,3,4,5]]}}"#;

    #[test]
    fn a_record_of_the_first_release_is_read_whole_and_one_of_a_later_form_is_refused() {
        let mut again = serde_json::json!(Record::read(VERSION_0.as_bytes()).unwrap());
        for (part, added) in [
            ("", &["version", "file"][..]),
            (
                "/boot",
                &[
                    "machine",
                    "modern_virtio",
                    "digest",
                    "console",
                    "transport",
                    "interrupts",
                ],
            ),
            ("/owned/0", &["clocks", "bus_addresses"]),
            ("/loaded", &["image", "knows_files"]),
        ] {
            let part = again.pointer_mut(part).unwrap().as_object_mut().unwrap();
            part.retain(|key, _| !added.contains(&key.as_str()));
        }
        assert_eq!(again, VERSION_0.parse::<serde_json::Value>().unwrap());

        let later = VERSION_0.replacen('{', r#"{"version":2,"#, 1);
        assert_eq!(
            Record::read(later.as_bytes()).unwrap_err().kind(),
            ErrorKind::Unsupported
        );
    }
}
