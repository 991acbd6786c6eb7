//! Serving `khv backup`.

use std::os::fd::OwnedFd;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::Duration;

use khv_client::Context;

use crate::backup::Session;
use crate::{Disk, Error, ErrorKind};

/// A backup whose client has just left needs a moment to end.
const HANDOVER: Duration = Duration::from_millis(500);

/// Lets clients of [`khv_client::backup`] read a disk as it was at one instant. Make only one for
/// a disk, and clone that.
#[derive(Clone, Debug)]
pub struct BackupService {
    disk: Disk,
    /// Whether a backup runs.
    busy: Arc<(Mutex<bool>, Condvar)>,
}

impl BackupService {
    /// Call it before a sandbox closes.
    pub fn new(disk: &Disk) -> Self {
        if let Err(error) = disk.0.backups.watch_writers(&disk.0.source()) {
            tracing::warn!(
                "backups will not notice a program that writes to {} despite its lock: {error}; \
                 raise the sysctl fs.inotify.max_user_instances",
                disk.0.image.path().display()
            );
        }
        Self {
            disk: disk.clone(),
            busy: Arc::default(),
        }
    }

    /// Looks whether another program has written to the image. Call it now and then.
    pub fn refresh(&self) {
        self.disk.0.backups.verify(&self.disk.0.source());
    }

    /// Serves a backup on the protocol's three descriptors, in a thread of its own.
    pub fn start(&self, files: Vec<OwnedFd>) -> Result<(), Error> {
        let stem = self.disk.0.image.path().file_stem().unwrap_or_default();
        let name = self.disk.0.config.serial.clone();
        let mut session = Session::new(name.unwrap_or(stem.to_string_lossy().into()), files)?;
        let (busy, ended) = &*self.busy;
        let busy = busy.lock().unwrap_or_else(PoisonError::into_inner);
        let waited = ended.wait_timeout_while(busy, HANDOVER, |busy| *busy);
        let (mut busy, _) = waited.unwrap_or_else(PoisonError::into_inner);
        if *busy {
            let error = Error::new(ErrorKind::Busy, "another backup of it is running");
            return Err(error.remedy("wait for that one, or end it"));
        }
        let this = self.clone();
        let serve = move || {
            let disk = &this.disk;
            session.run(&disk.0.backups, || disk.0.source(), || requests(disk));
            *this.busy.0.lock().unwrap_or_else(PoisonError::into_inner) = false;
            this.busy.1.notify_one();
        };
        let builder = std::thread::Builder::new().name("backup".into());
        builder.spawn(serve).doing("start a thread")?;
        *busy = true;
        Ok(())
    }
}

fn requests(disk: &Disk) -> u64 {
    let counts = disk.counts();
    counts.reads + counts.writes + counts.discards + counts.write_zeroes
}
