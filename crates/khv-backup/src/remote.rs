//! One disk, as its daemon shows it. The daemon is not trusted.

use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::os::fd::AsFd;
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use khv_client::backup::{
    self, Checkpoint, Description, LARGEST_DISK, Line, Map, Request, Started, Token, WINDOW,
};
use khv_client::control::{self, Reply};
use khv_client::{Context, Error, ErrorKind, Result, sys};
use khv_units::Time;
use memmap2::Mmap;
use nix::fcntl::{F_ADD_SEALS, SealFlag, fcntl};
use nix::sys::memfd::{MFdFlags, memfd_create};
use serde::de::DeserializeOwned;

use crate::names;

pub const SECTOR: u64 = 512;

/// How long a daemon has to answer. It may have to wait for its storage.
const PATIENCE: Duration = Duration::from_secs(120);

pub struct Remote {
    /// No other disk of the backup has it.
    pub name: String,
    /// Those that it had when it was opened, with the oldest first.
    pub checkpoints: Vec<Checkpoint>,
    line: Line,
    window: Mmap,
    /// Once an answer has been missed, a later one could be taken for it.
    broken: Option<Error>,
}

/// Opens the disks of the daemons at `sockets`. Each gets a file with no name in `scratch`.
pub fn open_all(sockets: &[impl AsRef<Path>], scratch: &Path) -> Result<Vec<Remote>> {
    let mut disks: Vec<Remote> = Vec::new();
    for socket in sockets.iter().map(AsRef::as_ref) {
        let file = unnamed_file(scratch).map_err(|cause| {
            let error = Error::from(cause).context(format!("cannot make a file in {scratch:?}"));
            error.remedy("give --scratch a folder that you can write to")
        })?;
        let opened = Remote::open(socket, &file);
        let mut disk = opened.context(|| format!("cannot back up the disk at {socket:?}"))?;
        disk.name = names::of_disk(&disk.name, disks.iter().map(|it| &*it.name));
        disks.push(disk);
    }
    match disks.is_empty() {
        true => Err(Error::invalid("there is no disk to back up")),
        false => Ok(disks),
    }
}

/// Gives the disks one instant, and a checkpoint `name` there. Each is read `in_order` or not, and
/// only where it has changed `since` a checkpoint, if it comes with one.
pub fn start_all(
    disks: &mut [Remote],
    name: &str,
    since: impl Fn(usize) -> Option<Token>,
    in_order: bool,
) -> Result<Vec<Started>> {
    // All are asked before any is waited for, since the guest waits too.
    (disks.iter_mut()).try_for_each(|disk| disk.send(&Request::Hold))?;
    disks.iter_mut().try_for_each(Remote::receive::<()>)?;
    for (index, disk) in disks.iter_mut().enumerate() {
        let (name, since) = (name.into(), since(index));
        disk.send(&Request::Start {
            name,
            since,
            in_order,
        })?;
    }
    let started = disks.iter_mut().map(|disk| {
        let started: Started = disk.receive()?;
        let sound = started.size <= LARGEST_DISK && started.size.is_multiple_of(SECTOR);
        let sound = sound
            && started
                .checkpoints
                .iter()
                .all(|it| backup::is_name(&it.name));
        sound
            .then_some(started)
            .ok_or_else(|| disk.about(nonsense()))
    });
    started.collect()
}

fn unnamed_file(folder: &Path) -> io::Result<File> {
    let mut unique = [0; 8];
    sys::random(&mut unique)?;
    let path = folder.join(format!(".khv-scratch-{:x}", u64::from_le_bytes(unique)));
    let mut options = File::options();
    let file = options
        .read(true)
        .write(true)
        .create_new(true)
        .mode(0o600)
        .open(&path)?;
    fs::remove_file(path).map(|()| file)
}

fn nonsense() -> Error {
    Error::new(ErrorKind::Protocol, "its daemon's answer makes no sense")
        .remedy("see that khv and khv-blk are of the same version")
}

impl Remote {
    fn open(socket: &Path, scratch: &File) -> Result<Self> {
        let flags = MFdFlags::MFD_CLOEXEC | MFdFlags::MFD_ALLOW_SEALING;
        let window = File::from(memfd_create("backup", flags)?);
        window.set_len(WINDOW as u64)?;
        let seals = SealFlag::F_SEAL_SHRINK | SealFlag::F_SEAL_GROW | SealFlag::F_SEAL_SEAL;
        fcntl(&window, F_ADD_SEALS(seals))?;
        let (ours, theirs) = UnixStream::pair()?;
        ours.set_read_timeout(Some(PATIENCE))?;
        ours.set_write_timeout(Some(PATIENCE))?;

        let files = [theirs.as_fd(), window.as_fd(), scratch.as_fd()];
        control::open(socket, backup::SERVICE, &files).map_err(|error| match error.kind() {
            ErrorKind::Unsupported => error.remedy("name the sockets of disks that khv-blk serves"),
            // A daemon of an earlier release does not know the request.
            ErrorKind::Invalid => error.remedy("restart its daemon, which is older than khv"),
            _ => error,
        })?;
        drop(theirs);
        let mut disk = Self {
            name: socket.to_string_lossy().into(),
            checkpoints: Vec::new(),
            line: Line::new(ours),
            // SAFETY: the file cannot shrink. The daemon writes to it only while we wait, and one
            // that did otherwise would spoil only the bytes of its own disk.
            window: unsafe { Mmap::map(&window)? },
            broken: None,
        };
        let Description { name, checkpoints } = disk.ask(&Request::Describe)?;
        (disk.name, disk.checkpoints) = (name, checkpoints);
        disk.checkpoints.retain(|it| backup::is_name(&it.name));
        Ok(disk)
    }

    fn about(&self, error: Error) -> Error {
        error.context(format!("the backup of {} has failed", self.name))
    }

    fn break_off(&mut self, cause: io::Error) -> Error {
        let error = match cause.kind() {
            io::ErrorKind::WouldBlock => {
                let problem = format!("its daemon has not answered in {}", Time(PATIENCE));
                Error::new(ErrorKind::TimedOut, problem).remedy("check the disk's storage")
            }
            io::ErrorKind::InvalidData => nonsense(),
            _ => Error::new(ErrorKind::State, "its daemon has ended")
                .remedy("once a daemon serves the disk, start the backup again"),
        };
        self.broken.insert(self.about(error)).clone()
    }

    fn send(&mut self, request: &Request) -> Result<()> {
        match &self.broken {
            Some(error) => Err(error.clone()),
            None => self.line.send(request).map_err(|it| self.break_off(it)),
        }
    }

    fn receive<T: DeserializeOwned>(&mut self) -> Result<T> {
        match self.line.receive().map_err(|it| self.break_off(it))? {
            Reply::Done { ok } => Ok(ok),
            Reply::Refused(error) => Err(self.about(error)),
        }
    }

    pub fn ask<T: DeserializeOwned>(&mut self, request: &Request) -> Result<T> {
        self.send(request).and_then(|()| self.receive())
    }

    /// Reads up to [`WINDOW`] bytes of whole sectors. It also gives the count of the guest's requests.
    pub fn read(&mut self, range: Range<u64>) -> Result<(&[u8], u64)> {
        let len = (range.end - range.start) as usize;
        let requests = self.ask(&Request::Read { range })?;
        Ok((&self.window[..len], requests))
    }

    /// See [`Request::Map`].
    pub fn map(&mut self, range: Range<u64>, since: Option<Token>, most: usize) -> Result<Map> {
        let Range { start, end } = range;
        let map: Map = self.ask(&Request::Map { range, since, most })?;
        let ends = map.ranges.iter().flat_map(|it| [it.start, it.end]);
        let ends = [start].into_iter().chain(ends).chain([map.end, end]);
        let sound =
            ends.clone().is_sorted() && ends.into_iter().all(|it| it.is_multiple_of(SECTOR));
        match sound && map.end > start && !map.ranges.iter().any(Range::is_empty) {
            true => Ok(map),
            false => Err(self.about(nonsense())),
        }
    }
}

impl Drop for Remote {
    fn drop(&mut self) {
        // A child that another thread has forked may share the socket, and the daemon must not wait for it.
        let _ = self.line.socket().shutdown(std::net::Shutdown::Both);
    }
}
