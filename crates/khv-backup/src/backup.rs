//! A backup to a folder of qcow2 files.

use std::io;
use std::path::{Path, PathBuf};

use khv_client::backup::{Request, Started, Token};
use khv_client::{Error, ErrorKind, Result};
use serde::Serialize;

use crate::copy::Job;
use crate::folder::{self, Folder};
use crate::manifest::{self, Base, Image, Manifest};
use crate::names;
use crate::qcow2::{Backing, Writer};
use crate::remote::{self, Remote};

/// How a [`Backup`] is made.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Options {
    /// Copy only what has changed since the last backup in the same folder, where that is known.
    pub incremental: bool,
    /// Where to keep what the guest overwrites before it is copied, if not in the backups' folder.
    pub scratch: Option<PathBuf>,
}

/// What a [`Backup`] makes.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Report {
    /// The name of its folder, and of its checkpoint.
    pub name: String,
    /// In the order of their sockets.
    pub disks: Vec<DiskReport>,
}

/// What a [`Backup`] makes of one disk.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct DiskReport {
    /// The disk's name.
    pub name: String,
    /// Its size.
    pub size: u64,
    /// The qcow2 image.
    pub file: PathBuf,
    /// The image's backing file, if the backup is incremental.
    pub base: Option<PathBuf>,
    /// Why it is a full one, if it was to be incremental.
    pub full_because: Option<String>,
    /// How much of the disk has been read.
    pub bytes_read: u64,
}

/// A backup whose instant has passed, and whose bytes are yet to be copied. If it fails or is
/// dropped, nothing is left of it.
pub struct Backup {
    disks: Vec<Disk>,
    folder: Folder,
    to: PathBuf,
    report: Report,
}

struct Disk {
    remote: Remote,
    started: Started,
    base: Option<Base>,
    /// The checkpoint of the disk's last backup in this folder.
    replaces: Option<Token>,
}

fn unwritten(folder: &Path, cause: io::Error) -> Error {
    let error = Error::from(cause).context(format!("cannot write a backup to {folder:?}"));
    match error.kind() {
        ErrorKind::Exhausted => error.remedy("make room there, or name another folder"),
        _ => error.remedy("check the folder, or name another"),
    }
}

impl Backup {
    /// Fixes the instant for the disks whose daemons have these `sockets`. The backup will be a new
    /// folder in `to`.
    pub fn start(sockets: &[impl AsRef<Path>], to: &Path, options: &Options) -> Result<Self> {
        folder::prepare(to).map_err(|it| unwritten(to, it))?;
        let mut remotes = remote::open_all(sockets, options.scratch.as_deref().unwrap_or(to))?;
        let name = names::of_backup();
        let folder = Folder::new(to, &name).map_err(|it| unwritten(to, it))?;

        let last = Vec::from_iter(remotes.iter().map(|it| Base::find(to, &it.checkpoints)));
        let replaces = Vec::from_iter(last.iter().map(|it| Some(it.as_ref()?.checkpoint.token)));
        let usable = |last: Option<Base>| last.map(|base| base.check(to).map(|()| base));
        let bases = last
            .into_iter()
            .map(|it| usable(it.filter(|_| options.incremental)));
        let bases = Vec::from_iter(bases);
        let since = |index: usize| replaces[index].filter(|_| matches!(bases[index], Some(Ok(_))));
        let started = remote::start_all(&mut remotes, &name, since, true)?;

        let mut backup = Self {
            disks: Vec::new(),
            folder,
            to: to.into(),
            report: Report {
                name,
                disks: Vec::new(),
            },
        };
        let disks = remotes.into_iter().zip(started).zip(bases).zip(replaces);
        for (((remote, started), base), replaces) in disks {
            // The daemon may have lost the checkpoint since it was asked.
            let is_lost = |base: &Base| !started.checkpoints.contains(&base.checkpoint);
            let base = base.filter(|it| !it.as_ref().is_ok_and(is_lost));
            let base = base.unwrap_or_else(|| Err(why_no_base(to, &started)));
            let file = format!("{}.qcow2", remote.name);
            backup.report.disks.push(DiskReport {
                name: remote.name.clone(),
                size: started.size,
                file: to.join(&backup.report.name).join(file),
                base: base.as_ref().ok().map(|base| to.join(base.path())),
                full_because: base.as_ref().err().filter(|_| options.incremental).cloned(),
                bytes_read: 0,
            });
            backup.disks.push(Disk {
                remote,
                started,
                base: base.ok(),
                replaces,
            });
        }
        Ok(backup)
    }

    /// What the backup is going to make.
    pub fn report(&self) -> &Report {
        &self.report
    }

    /// Copies the disks. `progress` is told how many bytes have been read, and about how many there
    /// are in all. Its error ends the backup.
    pub fn finish(mut self, mut progress: impl FnMut(u64, u64) -> Result<()>) -> Result<Report> {
        let unwritten = |cause| unwritten(&self.to, cause);
        let sizes = self
            .disks
            .iter_mut()
            .map(|it| it.job().measure(&mut it.remote));
        let (mut done, total) = (0, sizes.sum::<Result<u64>>()?);
        progress(done, total)?;

        let mut images = Vec::new();
        for (disk, report) in self.disks.iter_mut().zip(&mut self.report.disks) {
            let (name, job) = (format!("{}.qcow2", report.name), disk.job());
            let file = self.folder.create(&name).map_err(unwritten)?;
            let backing = disk.base.as_ref().map(|base| Backing {
                name: format!("../{}", base.path().display()),
                size: base.image.size,
            });
            let mut image = Writer::new(&file, job.size, backing);
            job.copy(&mut disk.remote, &mut image, unwritten, |read| {
                (done, report.bytes_read) = (done + read, report.bytes_read + read);
                progress(done, total.max(done))
            })?;
            image.finish().map_err(unwritten)?;
            images.push(Image {
                file: name,
                size: job.size,
                token: disk.started.token,
                base: disk.base.as_ref().map(|it| it.checkpoint.clone()),
                stamp: file.metadata().map_err(unwritten)?.into(),
            });
        }
        self.folder
            .describe(&Manifest { disks: images })
            .map_err(unwritten)?;
        progress(done, done)?;
        for Disk {
            remote, replaces, ..
        } in &mut self.disks
        {
            remote.ask::<()>(&Request::Keep {
                replaces: *replaces,
            })?;
        }
        self.folder.publish().map_err(unwritten)?;
        Ok(self.report)
    }
}

impl Disk {
    fn job(&self) -> Job {
        Job {
            size: self.started.size,
            since: self.base.as_ref().map(|it| it.checkpoint.token),
        }
    }
}

fn why_no_base(folder: &Path, started: &Started) -> String {
    match &started.lost {
        _ if !manifest::any_in(folder) => format!("{} has no backup yet", folder.display()),
        Some(reason) => reason.clone(),
        None => format!(
            "its daemon has no record of the changes since a backup in {}, as after a crash",
            folder.display()
        ),
    }
}
