//! A backup's folder, which has its name only once the backup is whole.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use khv_client::backup::is_name;
use khv_client::paths;

use crate::manifest::{self, Manifest};

const PARTIAL: &str = ".partial";

/// It is removed when this is dropped, unless it has been published.
pub struct Folder {
    /// Its hidden name.
    path: PathBuf,
    published: PathBuf,
    /// It is locked, which tells the folder from one that a killed backup has left.
    manifest: File,
}

/// Makes the folder of all backups if it is missing, and clears it of what killed ones have left.
pub fn prepare(backups: &Path) -> io::Result<()> {
    // A disk holds all its guest's secrets.
    DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(backups)?;
    for entry in fs::read_dir(backups)?.flatten() {
        let name = entry.file_name();
        let name = name
            .to_str()
            .and_then(|it| it.strip_prefix('.')?.strip_suffix(PARTIAL));
        let manifest = entry.path().join(manifest::FILE);
        if name.is_some_and(is_name)
            && manifest.is_file()
            && File::options()
                .write(true)
                .open(manifest)
                .is_ok_and(|it| it.try_lock().is_ok())
        {
            let _ = fs::remove_dir_all(entry.path());
        }
    }
    Ok(())
}

fn create(path: &Path, mode: u32) -> io::Result<File> {
    File::options()
        .write(true)
        .create_new(true)
        .mode(mode)
        .open(path)
}

impl Folder {
    pub fn new(backups: &Path, name: &str) -> io::Result<Self> {
        let path = backups.join(format!(".{name}{PARTIAL}"));
        DirBuilder::new().mode(0o700).create(&path)?;
        let manifest = create(&path.join(manifest::FILE), 0o600);
        let manifest = manifest.inspect_err(|_| drop(fs::remove_dir(&path)))?;
        // On storage with no locks, no other backup gets the lock either.
        let _ = manifest.try_lock();
        Ok(Self {
            path,
            published: backups.join(name),
            manifest,
        })
    }

    /// The file is read-only, since a guest that was started from it would spoil later backups.
    pub fn create(&self, name: &str) -> io::Result<File> {
        create(&self.path.join(name), 0o400)
    }

    /// The files must be durable already.
    pub fn describe(&self, manifest: &Manifest) -> io::Result<()> {
        let text = serde_json::to_string_pretty(manifest)? + "\n";
        (&self.manifest).write_all(text.as_bytes())?;
        self.manifest.sync_all()?;
        File::open(&self.path)?.sync_all()
    }

    pub fn publish(&self) -> io::Result<()> {
        fs::rename(&self.path, &self.published)?;
        let synced = File::open(paths::folder(&self.published)).and_then(|it| it.sync_all());
        synced.inspect_err(|_| drop(fs::rename(&self.published, &self.path)))
    }
}

impl Drop for Folder {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.path);
    }
}
