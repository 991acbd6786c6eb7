//! A folder of backups, and a disk whose contents the test knows.

use std::path::Path;

use khv_backup::{Backup, DiskReport, Options, Report};
use khv_client::Result;
use khv_rig::{Process, sh};
use tempfile::TempDir;

use crate::driver::{Driver, OK, assert_same};
use crate::site::{Kind, Site, assert_mentions, noise};

pub const CLUSTER: u64 = 64 << 10;

pub struct Vault(TempDir);

impl Vault {
    /// In memory, where a flush costs nothing.
    pub fn new() -> Self {
        Self(TempDir::new_in("/dev/shm").unwrap())
    }

    pub fn path(&self) -> &Path {
        self.0.path()
    }

    /// Starts a backup that is incremental if it can be.
    pub fn try_start(&self, sockets: &[impl AsRef<Path>]) -> Result<Backup> {
        let mut options = Options::default();
        options.incremental = true;
        Backup::start(sockets, self.path(), &options)
    }

    pub fn start(&self, site: &Site) -> Backup {
        self.try_start(&[&site.socket]).unwrap()
    }

    /// How many files and folders it has, hidden or not.
    pub fn count(&self) -> usize {
        self.path().read_dir().unwrap().count()
    }
}

pub fn try_finish(backup: Backup) -> Result<Report> {
    backup.finish(|_, _| Ok(()))
}

pub fn finish(backup: Backup) -> DiskReport {
    try_finish(backup).unwrap().disks.remove(0)
}

/// The disk's bytes as qemu-img restores them, from an image in which it finds no error or leak.
pub fn restore(disk: &DiskReport) -> Vec<u8> {
    let raw = tempfile::NamedTempFile::new_in("/dev/shm").unwrap();
    let (image, target) = (disk.file.display(), raw.path().display());
    sh(&format!(
        "qemu-img check -f qcow2 {image}; qemu-img convert -f qcow2 -O raw {image} {target}"
    ));
    std::fs::read(raw).unwrap()
}

/// A running disk.
pub struct Running {
    pub driver: Driver,
    pub daemon: Process,
    pub site: Site,
    /// What it should hold.
    pub model: Vec<u8>,
}

impl Running {
    /// A disk of noise.
    pub fn new(kind: Kind, size: u64) -> Self {
        let model = noise(0, size as usize);
        Self::on(Site::holding(kind, &model), model)
    }

    pub fn on(site: Site, model: Vec<u8>) -> Self {
        let (daemon, driver) = site.serve(&[]);
        Self {
            driver,
            daemon,
            site,
            model,
        }
    }

    /// Writes new noise.
    pub fn write(&mut self, offset: u64, len: u64) {
        let bytes = &mut self.model[offset as usize..][..len as usize];
        bytes.copy_from_slice(&noise(
            khv_units::hash(&bytes[..512]) ^ offset,
            len as usize,
        ));
        assert_eq!(self.driver.write(offset / 512, bytes), OK);
    }

    /// Starts a successor to a daemon that has ended.
    pub fn serve_again(&mut self) {
        (self.daemon, self.driver) = self.site.serve(&[]);
    }

    /// Makes a backup that restores to the model.
    #[track_caller]
    pub fn back_up(&self, vault: &Vault) -> DiskReport {
        let report = finish(vault.start(&self.site));
        assert_same(&restore(&report), &self.model);
        report
    }

    #[track_caller]
    pub fn assert_incremental(&self, vault: &Vault, clusters: u64) -> DiskReport {
        let report = self.back_up(vault);
        assert_eq!(report.full_because, None);
        assert_eq!(report.bytes_read, clusters * CLUSTER);
        report
    }

    #[track_caller]
    pub fn assert_full(&self, vault: &Vault, reason: &str) -> DiskReport {
        let report = self.back_up(vault);
        assert_eq!(report.base, None);
        assert_mentions(report.full_because.as_deref().unwrap(), &[reason]);
        report
    }
}
