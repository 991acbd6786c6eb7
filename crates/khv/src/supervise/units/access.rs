//! Lets the daemons' group at a guest's files, and takes that back.
//!
//! Each daemon has a user of its own for as long as it runs, so no file can belong to it. Files are
//! opened to the group that all daemons share, and each unit is shown only its own.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use khv_client::{Context, Result, paths};
use serde::{Deserialize, Serialize};

use super::program::output;
use crate::supervise::watch::blocking;

const GROUP: &str = "group:khv";
/// Not under /run, since an access control list outlasts a power cut.
const REGISTER: &str = "/var/lib/khv/grants.json";

/// An entry for the group in a file's access control list.
#[derive(Debug)]
pub struct Grant {
    pub path: PathBuf,
    /// Such as `rw`.
    pub rights: &'static str,
}

/// What has been granted on one file.
#[derive(Serialize, Deserialize)]
struct Entry {
    /// The group's rights before that, if the file had an entry for it.
    before: Option<String>,
    /// The rights that each unit needs.
    units: BTreeMap<String, String>,
}

/// Every guest's grants. Several guests can read one file, so the last to end takes the entry away.
struct Register {
    entries: BTreeMap<PathBuf, Entry>,
    _lock: File,
}

impl Register {
    async fn open() -> Result<Self> {
        let lock = File::create(Path::new(paths::RUN_DIR).join("grants.lock"))?;
        let _lock = blocking(move || lock.lock().map(|()| lock)).await?;
        let entries = serde_json::from_slice(&fs::read(REGISTER).unwrap_or_default());
        Ok(Self {
            entries: entries.unwrap_or_default(),
            _lock,
        })
    }

    fn save(&self) -> Result<()> {
        let (path, new) = (Path::new(REGISTER), format!("{REGISTER}.new"));
        let text = serde_json::to_vec(&self.entries)?;
        fs::create_dir_all(paths::folder(path))
            .and_then(|()| fs::write(&new, text))
            .and_then(|()| fs::rename(&new, path))
            .context(|| format!("cannot write {REGISTER}"))
    }
}

impl Entry {
    /// Gives the group the rights that it had and those that units need, and no more.
    async fn enforce(&self, path: &Path) -> Result<()> {
        let needs = |right: &char| {
            self.units
                .values()
                .chain(&self.before)
                .any(|it| it.contains(*right))
        };
        if self.before.is_some() || !self.units.is_empty() {
            let rights: String = "rwx"
                .chars()
                .map(|it| if needs(&it) { it } else { '-' })
                .collect();
            return setfacl(&format!("--modify={GROUP}:{rights}"), path).await;
        }
        // With no named entry left, the mask goes too, so that the file is as it was.
        let others = named_entries(path)
            .await?
            .iter()
            .any(|it| !it.starts_with(&format!("{GROUP}:")));
        setfacl(
            &if others || path.is_dir() {
                format!("--remove={GROUP}")
            } else {
                "--remove-all".into()
            },
            path,
        )
        .await
    }
}

impl Grant {
    /// Opens the file to the group for as long as `unit` is not [revoked](revoke).
    pub async fn apply(&self, unit: &str) -> Result<()> {
        let apply = async {
            let path = self.path.canonicalize()?;
            if self.rights == "r" && path.metadata()?.mode() & 0o004 != 0 {
                return Ok(());
            }
            let mut register = Register::open().await?;
            let own = |entry: &String| Some(entry.strip_prefix(&format!("{GROUP}:"))?.to_owned());
            let before = named_entries(&path).await?.iter().find_map(own);
            let entry = register.entries.entry(path.clone()).or_insert(Entry {
                before,
                units: BTreeMap::new(),
            });
            entry.units.insert(unit.into(), self.rights.into());
            // First, so that no entry is ever made that nobody knows of.
            let saved = register.save();
            register.entries[&path].enforce(&path).await.and(saved)
        };
        apply
            .await
            .context(|| format!("cannot open {:?} to the group khv", self.path))
    }
}

/// Takes back all that these units were granted.
pub async fn revoke(units: &[String]) -> Result<()> {
    if units.is_empty() {
        return Ok(());
    }
    let (mut register, mut outcome, mut changed) = (Register::open().await?, Ok(()), false);
    for (path, entry) in &mut register.entries {
        let held = entry
            .units
            .extract_if(.., |unit, _| units.contains(unit))
            .count()
            != 0;
        changed |= held;
        if held && path.exists() {
            outcome = outcome.and(
                entry
                    .enforce(path)
                    .await
                    .context(|| format!("cannot close {path:?} to the group khv")),
            );
        }
    }
    register.entries.retain(|_, entry| !entry.units.is_empty());
    if changed {
        outcome.and(register.save())
    } else {
        outcome
    }
}

/// Opens a guest's device node and the folder of its sockets. udev would come too late.
pub async fn open_guest(number: u32) -> Result<()> {
    let sockets = paths::run_dir(number);
    fs::create_dir_all(&sockets).context(|| sockets.display())?;
    for (path, rights) in [(paths::guest_node(number), "rw"), (sockets, "rwx")] {
        setfacl(&format!("--modify={GROUP}:{rights}"), &path)
            .await
            .map_err(|error| {
                let error = error.context(format!("cannot open guest {number} to the group khv"));
                error.remedy("install the package acl, and run systemd-sysusers")
            })?;
    }
    Ok(())
}

async fn setfacl(change: &str, path: &Path) -> Result<()> {
    output("setfacl", [OsStr::new(change), path.as_os_str()])
        .await
        .map(drop)
}

/// A file's entries for named users and groups, such as `group:khv:rw-`.
async fn named_entries(path: &Path) -> Result<Vec<String>> {
    let flags = ["--access", "--omit-header", "--no-effective"].map(OsStr::new);
    let list = output("getfacl", flags.into_iter().chain([path.as_os_str()])).await?;
    Ok(list
        .lines()
        .filter(|it| !it.is_empty() && !it.contains("::"))
        .map(String::from)
        .collect())
}
