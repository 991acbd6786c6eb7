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
const KEEP_BUILDS: Duration = Duration::from_secs(30 * 24 * 60 * 60);

/// The cache's folder: `$KHV_CACHE`, else `khv` in the user's cache.
pub(crate) fn dir() -> Result<PathBuf> {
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
pub(crate) fn fingerprint(path: &Path) -> Result<u64> {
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
        if lock.try_lock().is_ok() && is_older(&lock, KEEP_UNUSED) {
            discard(&entry)?;
        }
    }
    Ok(())
}

/// Keeps Cargo's build `folder` from being removed until the returned file is dropped.
///
/// Cargo removes nothing from it, and does not record what it still uses. So the whole folder goes
/// once it is old, at a moment when nobody holds it. Its lock file's time stamp is its age.
pub(crate) fn hold_builds(folder: &Path) -> Result<File> {
    let path = folder.with_added_extension("lock");
    let failed = || format!("cannot lock {}", path.display());
    path.parent().map_or(Ok(()), files::make_dir)?;
    let lock = File::options().create(true).append(true).open(&path);
    let lock = lock.with_context(failed)?;
    if lock.try_lock().is_ok() {
        if is_older(&lock, KEEP_BUILDS) {
            discard(folder)?;
            lock.set_modified(SystemTime::now())?;
        }
        lock.unlock()?;
    }
    lock.lock_shared().with_context(failed)?;
    Ok(lock)
}

fn is_older(lock: &File, age: Duration) -> bool {
    let stamp = lock.metadata().and_then(|it| it.modified());
    stamp.is_ok_and(|stamp| stamp.elapsed().is_ok_and(|elapsed| elapsed > age))
}

/// Removes a folder. It is renamed first, so that an interruption cannot leave half of it.
fn discard(folder: &Path) -> Result<()> {
    let partial = folder.with_added_extension("partial");
    files::remove_dir(&partial)?;
    if fs::rename(folder, &partial).is_ok() {
        files::remove_dir(&partial)?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cargos_folder_goes_once_it_is_old_and_nobody_builds_in_it() {
        let cache = tempfile::tempdir().unwrap();
        let folder = cache.path().join("cargo");
        let survives = || {
            files::write(&folder.join("built"), "").unwrap();
            hold_builds(&folder).map(|_| folder.exists()).unwrap()
        };
        assert!(survives());

        let build = hold_builds(&folder).unwrap();
        let long_ago = SystemTime::now() - 2 * KEEP_BUILDS;
        build.set_modified(long_ago).unwrap();
        assert!(survives());
        drop(build);
        assert!(!survives());
        assert!(survives(), "its age starts again");
    }
}
