//! File operations whose errors name the file.

use std::fs::{self, File};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

/// Reads a whole file.
pub fn read(path: &Path) -> Result<Vec<u8>> {
    fs::read(path).with_context(|| format!("cannot read {}", path.display()))
}

/// Makes a folder and its parents.
pub fn make_dir(path: &Path) -> Result<()> {
    fs::create_dir_all(path).with_context(|| format!("cannot make {}", path.display()))
}

/// Removes a folder and its contents, if it is there.
pub fn remove_dir(path: &Path) -> Result<()> {
    if path.exists() {
        fs::remove_dir_all(path).with_context(|| format!("cannot remove {}", path.display()))?;
    }
    Ok(())
}

/// Clears the way for a new file. An old one is unlinked, as it may be a hard link into the cache.
fn make_room(path: &Path) -> Result<()> {
    let _ = fs::remove_file(path);
    path.parent().map_or(Ok(()), make_dir)
}

/// Writes a new file, making its folder.
pub fn write(path: &Path, contents: impl AsRef<[u8]>) -> Result<()> {
    make_room(path)?;
    fs::write(path, contents).with_context(|| format!("cannot write {}", path.display()))
}

/// Copies a file, making the copy's folder.
pub fn copy(from: &Path, to: &Path) -> Result<()> {
    make_room(to)?;
    fs::copy(from, to)
        .with_context(|| format!("cannot copy {} to {}", from.display(), to.display()))?;
    Ok(())
}

/// Makes `link` a symbolic link to `target`.
pub fn symlink(target: impl AsRef<Path>, link: &Path) -> Result<()> {
    make_room(link)?;
    std::os::unix::fs::symlink(target, link)
        .with_context(|| format!("cannot link {}", link.display()))
}

/// The permission bits of a file.
pub fn mode(path: &Path) -> Result<u32> {
    let metadata = fs::metadata(path).with_context(|| format!("cannot read {}", path.display()))?;
    Ok(metadata.permissions().mode() & 0o777)
}

/// What a folder holds, sorted.
pub fn list(dir: &Path) -> Result<Vec<PathBuf>> {
    let paths =
        fs::read_dir(dir).and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    let mut paths: Vec<_> = paths.with_context(|| format!("cannot list {}", dir.display()))?;
    paths.sort();
    Ok(paths)
}

/// Everything under a folder, relative to it, each folder before its contents.
pub fn walk(dir: &Path) -> Result<Vec<PathBuf>> {
    let mut found = Vec::new();
    for path in list(dir)? {
        let name = path.strip_prefix(dir)?;
        found.push(name.to_owned());
        if path.is_dir() && !path.is_symlink() {
            found.extend(walk(&path)?.iter().map(|inner| name.join(inner)));
        }
    }
    Ok(found)
}

/// Copies the files under `from` into `to`. Those that are already equal keep their time stamps,
/// so `make` rebuilds only what changed.
pub fn overlay(from: &Path, to: &Path) -> Result<()> {
    for name in walk(from)? {
        let (source, target) = (from.join(&name), to.join(&name));
        if source.is_file() && fs::read(&target).ok() != Some(read(&source)?) {
            copy(&source, &target)?;
        }
    }
    Ok(())
}

/// Waits for the lock named by `path`, which is held until the returned file is dropped.
pub fn lock(path: &Path) -> Result<File> {
    path.parent().map_or(Ok(()), make_dir)?;
    let file = File::create(path).and_then(|file| file.lock().map(|()| file));
    file.with_context(|| format!("cannot lock {}", path.display()))
}
