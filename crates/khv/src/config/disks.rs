//! What only a disk has: a serial, and backing files.

use std::fs::File;
use std::path::{Path, PathBuf};

use khv_backing::{Layer, Problem};

use super::{Config, Device};
use crate::{Error, Result};

/// The most bytes in a serial (virtio 1.2, 5.2.6).
pub(super) const SERIAL_LEN: usize = 20;

impl Device {
    /// The serial that a disk gets in place of its file's name, which another disk has.
    pub fn changed_serial(&self) -> Option<&str> {
        let serial = self.chosen_serial.as_deref();
        serial.filter(|serial| serial.as_bytes() != self.usual_serial())
    }

    fn file_name(&self) -> &str {
        let name = Path::new(self.get("path").unwrap_or_default()).file_name();
        name.and_then(|name| name.to_str()).unwrap_or_default()
    }

    /// What `khv-blk` takes when it is given no serial.
    fn usual_serial(&self) -> &[u8] {
        let name = self.file_name().as_bytes();
        &name[..name.len().min(SERIAL_LEN)]
    }

    /// The backing files of a qcow2 disk, which its `backing` must allow. Other devices have none.
    pub(crate) fn backing_files(&self) -> Result<Vec<Layer>> {
        let Some(path) = self.get("path").map(Path::new) else {
            return Ok(Vec::new());
        };
        if self.get("format") != Some("qcow2") {
            return match self.get("backing") {
                Some(_) => Err(Error::new("only a qcow2 image has backing files")
                    .remedy("add format = \"qcow2\"")),
                None => Ok(Vec::new()),
            };
        }
        let allowed: Vec<_> = self.all("backing").map(PathBuf::from).collect();
        khv_backing::follow(path, &File::open(path)?, &allowed).map_err(|error| {
            let remedy = match &error.problem {
                Problem::NotAllowed(file) => {
                    let files: Vec<_> = allowed.iter().chain([file]).map(|it| toml(it)).collect();
                    let value = match &files[..] {
                        [only] => only.clone(),
                        _ => format!("[{}]", files.join(", ")),
                    };
                    let flag = khv_backing::shell_word(file);
                    format!(
                        "if the guest may read that file, give the disk backing = {value}, \
                         or give `khv run` --backing {flag}"
                    )
                }
                _ => error.remedy(),
            };
            match error.image == path {
                true => Error::new(&error),
                false => Error::new(&error).context(format!("below it, {:?}", error.image)),
            }
            .remedy(remedy)
        })
    }
}

/// A path as a TOML string.
fn toml(path: &Path) -> String {
    let escape = |c: char| match c {
        '"' | '\\' => format!("\\{c}"),
        _ if c.is_control() => format!("\\u{:04x}", u32::from(c)),
        _ => c.into(),
    };
    let text: String = path.to_string_lossy().chars().map(escape).collect();
    format!("\"{text}\"")
}

impl Config {
    /// Gives each of several disks a serial of its own, and so a link of its own in the guest's
    /// `/dev/disk/by-id`. The first disk with a file's name keeps that, as an fstab may have it.
    pub(super) fn choose_serials(&mut self) {
        let is_disk = |device: &&mut Device| device.kind.table == "disk";
        let disks: Vec<_> = self.devices.iter_mut().filter(is_disk).collect();
        if disks.len() < 2 {
            return;
        }
        let given = disks.iter().filter_map(|disk| disk.get("serial"));
        let mut taken: Vec<Vec<u8>> = given.map(Vec::from).collect();
        let mut clashing = Vec::new();
        for disk in disks.into_iter().filter(|it| it.get("serial").is_none()) {
            let usual = disk.usual_serial().to_vec();
            if taken.contains(&usual) {
                clashing.push(disk);
            } else {
                // Even this is passed on, so that it does not depend on which daemon starts first.
                disk.chosen_serial = String::from_utf8(usual.clone()).ok();
                taken.push(usual);
            }
        }
        for disk in clashing {
            let name = disk.file_name();
            let mut serials = (disk.slot..).map(|number| {
                let suffix = format!("-{number}");
                name[..name.floor_char_boundary(SERIAL_LEN - suffix.len())].to_owned() + &suffix
            });
            let serial = serials.find(|serial| !taken.iter().any(|it| it == serial.as_bytes()));
            taken.extend(serial.clone().map(String::into_bytes));
            disk.chosen_serial = serial;
        }
    }
}
