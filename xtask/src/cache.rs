//! The cache outside the checkout. Any number of checkouts can use it at once.

use std::env;
use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};

use crate::command::step;
use crate::files;

const KEEP_UNUSED: Duration = Duration::from_secs(14 * 24 * 60 * 60);

/// The cache's folder: `$KHV_CACHE`, else `khv` in the user's cache.
pub fn dir() -> Result<PathBuf> {
    let var = |name| {
        env::var_os(name)
            .filter(|value| !value.is_empty())
            .map(PathBuf::from)
    };
    let dir = var("KHV_CACHE")
        .or_else(|| Some(var("XDG_CACHE_HOME")?.join("khv")))
        .or_else(|| Some(env::home_dir()?.join(".cache/khv")))
        .context("there is no home folder for the cache; set KHV_CACHE")?;
    Ok(std::path::absolute(dir)?)
}

/// A hash of a file's contents, or of the names and contents of a folder's files.
pub fn fingerprint(path: &Path) -> Result<u64> {
    let mut hasher = DefaultHasher::new();
    if path.is_dir() {
        for inner in files::list(path)? {
            (inner.file_name(), fingerprint(&inner)?).hash(&mut hasher);
        }
    } else {
        files::read(path)?.hash(&mut hasher);
    }
    Ok(hasher.finish())
}

/// The folder that `make` fills for these `inputs`, made now if it never was.
///
/// `inputs` is everything that decides the contents. An entry appears whole or not at all, and
/// never changes; its path is thus a good input for another.
pub fn entry(
    name: &str,
    inputs: impl Hash,
    make: impl FnOnce(&Path) -> Result<()>,
) -> Result<PathBuf> {
    let entry = path(name, inputs)?;
    let what = format!("preparing {name}");
    step(&what, || {
        let lock = lock(&entry)?;
        lock.set_modified(SystemTime::now())?;
        if !entry.exists() {
            let partial = entry.with_added_extension("partial");
            files::remove_dir(&partial)?;
            files::make_dir(&partial)?;
            make(&partial)?;
            fs::rename(&partial, &entry)?;
            prune()?;
        }
        Ok(entry)
    })
}

/// Where an entry is, or will be.
pub(crate) fn path(name: &str, inputs: impl Hash) -> Result<PathBuf> {
    let mut hasher = DefaultHasher::new();
    inputs.hash(&mut hasher);
    Ok(dir()?.join(format!("entries/{name}-{:016x}", hasher.finish())))
}

/// Locks an entry. The lock file's time stamp says when the entry was last asked for.
fn lock(entry: &Path) -> Result<File> {
    files::lock(&entry.with_added_extension("lock"))
}

/// Removes entries that nobody has asked for in a long time. Their empty lock files stay, as
/// another process may be waiting on one.
fn prune() -> Result<()> {
    for path in files::list(&dir()?.join("entries"))? {
        let entry = path.with_extension("");
        let partial = path.with_extension("partial");
        if path.extension().is_none_or(|end| end != "lock") || !(entry.exists() || partial.exists())
        {
            continue;
        }
        let lock = File::open(&path)?;
        let unused = || Some(lock.metadata().ok()?.modified().ok()?.elapsed().ok()? > KEEP_UNUSED);
        if lock.try_lock().is_ok() && unused() == Some(true) {
            files::remove_dir(&partial)?;
            // Renamed first, so that an interruption cannot leave half an entry.
            if fs::rename(&entry, &partial).is_ok() {
                files::remove_dir(&partial)?;
            }
        }
    }
    Ok(())
}
