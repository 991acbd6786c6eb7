//! A backup that another program makes, by reading the instant over NBD.

use std::io::BufReader;
use std::net::Shutdown;
use std::ops::Range;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::Duration;

use khv_client::backup::{Map, Request, Started, WINDOW};
use khv_client::{Context, Result, sys};
use nix::poll::PollFlags;
use serde::Serialize;

use crate::listener::Listener;
use crate::remote::{self, Remote, SECTOR};
use crate::{names, nbd};

/// One more is turned away. nbdcopy makes four connections.
const MOST_CLIENTS: usize = 64;
/// How often to see whether the export is to end, or has failed.
const LOOK: Duration = Duration::from_millis(100);

/// What an [`Export`] offers.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct ExportReport {
    /// The checkpoint's name. Later exports have a bitmap of that name.
    pub name: String,
    /// Where it listens.
    pub socket: PathBuf,
    /// In the order of their sockets.
    pub disks: Vec<ExportedDisk>,
}

/// One disk of an [`Export`].
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct ExportedDisk {
    /// The name by which NBD clients ask for it.
    pub name: String,
    /// Its size.
    pub size: u64,
    /// The earlier checkpoints, with the oldest first. `qemu:dirty-bitmap:NAME` shows what has
    /// changed since one.
    pub bitmaps: Vec<String>,
    /// Why the disk has lost its checkpoints, if its daemon knows.
    pub lost_because: Option<String>,
}

/// An instant of some disks, and the socket at which it is served.
pub struct Export {
    listener: Listener,
    disks: Vec<Disk>,
    report: ExportReport,
}

struct Disk {
    remote: Mutex<Remote>,
    started: Started,
    about: ExportedDisk,
}

impl Export {
    /// Fixes the instant for the disks whose daemons have these `sockets`, and listens at `at`. What
    /// the guest overwrites from now on is kept in the folder `scratch`.
    pub fn start(sockets: &[impl AsRef<Path>], at: &Path, scratch: &Path) -> Result<Self> {
        let mut remotes = remote::open_all(sockets, scratch)?;
        let listener = Listener::bind(at).context(|| format!("cannot listen at {at:?}"))?;
        let name = names::of_backup();
        let started = remote::start_all(&mut remotes, &name, |_| None, false)?;
        let mut disks = Vec::new();
        for (mut remote, started) in remotes.into_iter().zip(started) {
            // Only the client knows whether its backup succeeds, so earlier checkpoints stay too.
            remote.ask::<()>(&Request::Keep { replaces: None })?;
            let about = ExportedDisk {
                name: remote.name.clone(),
                size: started.size,
                bitmaps: started
                    .checkpoints
                    .iter()
                    .map(|it| it.name.clone())
                    .collect(),
                lost_because: started.lost.clone(),
            };
            disks.push(Disk {
                remote: Mutex::new(remote),
                started,
                about,
            });
        }
        let report = ExportReport {
            name,
            socket: at.into(),
            disks: disks.iter().map(|it| it.about.clone()).collect(),
        };
        Ok(Self {
            listener,
            disks,
            report,
        })
    }

    /// What it offers.
    pub fn report(&self) -> &ExportReport {
        &self.report
    }

    /// Serves clients until `is_over` says so, or until a disk's instant is lost.
    pub fn serve(self, is_over: impl Fn() -> bool) -> Result<()> {
        let (disks, socket) = (&self.disks, &self.listener.socket);
        let check = || (disks.iter()).try_for_each(|it| it.remote().ask::<()>(&Request::Check));
        thread::scope(|scope| {
            let mut clients: Vec<(Arc<UnixStream>, thread::ScopedJoinHandle<()>)> = Vec::new();
            let mut accept = || {
                while !is_over() {
                    check()?;
                    if sys::poll_one(socket, PollFlags::POLLIN, Some(LOOK)).is_empty() {
                        continue;
                    }
                    clients.retain(|(_, thread)| !thread.is_finished());
                    let stream = Arc::new(socket.accept().doing("accept a client")?.0);
                    let theirs = stream.clone();
                    let serve = move || {
                        // A client that breaks the protocol loses only its own connection.
                        let _ = nbd::serve(BufReader::new(&*theirs), &*theirs, disks);
                        let _ = theirs.shutdown(Shutdown::Both);
                    };
                    if clients.len() < MOST_CLIENTS {
                        let thread = thread::Builder::new().spawn_scoped(scope, serve);
                        clients.extend(thread.ok().map(|thread| (stream, thread)));
                    }
                }
                check()
            };
            let outcome = accept();
            for (stream, _) in &clients {
                let _ = stream.shutdown(Shutdown::Both);
            }
            outcome
        })
    }
}

impl Disk {
    fn remote(&self) -> MutexGuard<'_, Remote> {
        self.remote.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn whole_sectors(range: &Range<u64>) -> Range<u64> {
    range.start - range.start % SECTOR..range.end.next_multiple_of(SECTOR)
}

impl nbd::Disk for Disk {
    fn name(&self) -> &str {
        &self.about.name
    }

    fn size(&self) -> u64 {
        self.about.size
    }

    fn bitmaps(&self) -> &[String] {
        &self.about.bitmaps
    }

    fn read(&self, mut buffer: &mut [u8], mut offset: u64) -> Result<()> {
        let mut remote = self.remote();
        while !buffer.is_empty() {
            let Range { start, end } = whole_sectors(&(offset..offset + buffer.len() as u64));
            let (data, _) = remote.read(start..end.min(start + WINDOW as u64))?;
            let data = &data[(offset - start) as usize..];
            let len = data.len().min(buffer.len());
            buffer[..len].copy_from_slice(&data[..len]);
            (buffer, offset) = (&mut buffer[len..], offset + len as u64);
        }
        Ok(())
    }

    fn map(&self, bitmap: Option<usize>, range: Range<u64>, most: usize) -> Result<Map> {
        let since = bitmap.map(|index| self.started.checkpoints[index].token);
        self.remote().map(whole_sectors(&range), since, most)
    }
}
