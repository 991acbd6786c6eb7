//! Unix sockets in the file system: making them, reaching them, and leaving none behind.

use std::ffi::{CStr, OsStr};
use std::io::{self, ErrorKind};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use khv_client::ErrorKind::{Busy, Exhausted, Exists, NotFound};
use khv_client::{Context, Error, Result, paths};
use nix::errno::Errno;
use nix::fcntl::AT_FDCWD;
use nix::sys::socket::{self as net, AddressFamily, Backlog, SockFlag, SockType, UnixAddr};
use nix::sys::stat::{Mode, fchmod, lstat};
use nix::unistd::{UnlinkatFlags, unlinkat};

use crate::frozen::freeze;

/// The sockets that this process made. Signal handlers read it, so it has no lock.
static MADE: [OnceLock<SocketFile>; 64] = [const { OnceLock::new() }; 64];

/// A socket, a link or a file that is to be removed at exit.
pub(crate) struct SocketFile {
    path: &'static CStr,
    identity: (u64, u64),
    /// It holds data, which is written until the very end.
    only_if_empty: bool,
    /// Once it has been removed, a successor's file can have the same identity.
    removed: AtomicBool,
}

impl SocketFile {
    pub(crate) fn path(&self) -> &'static Path {
        Path::new(OsStr::from_bytes(self.path.to_bytes()))
    }

    /// Where the frozen path is.
    pub(crate) fn address(&self) -> *const u8 {
        self.path.as_ptr().cast()
    }
}

pub(crate) fn made() -> impl Iterator<Item = &'static SocketFile> {
    MADE.iter().filter_map(OnceLock::get)
}

/// Removes this process's sockets, but not a successor's at the same path. Safe in a signal handler.
pub(crate) fn remove_all() {
    remove(|file| !file.only_if_empty);
}

/// Removes the files of [`remove_at_exit_if_empty`] that are. Safe in a signal handler.
pub(crate) fn remove_empty() {
    let size = |path| lstat(path).map(|stat| stat.st_size);
    remove(|file| file.only_if_empty && size(file.path) == Ok(0));
}

fn remove(is_due: impl Fn(&SocketFile) -> bool) {
    for file in made().filter(|file| is_due(file) && identity(file.path) == Ok(file.identity)) {
        if !file.removed.swap(true, Ordering::Relaxed) {
            let _ = unlinkat(AT_FDCWD, file.path, UnlinkatFlags::NoRemoveDir);
        }
    }
}

fn identity(path: &CStr) -> Result<(u64, u64), Errno> {
    lstat(path).map(|stat| (stat.st_dev, stat.st_ino))
}

/// Listens at `path`, which is removed when the daemon exits. Call it before serving.
///
/// A socket that a dead process left there is replaced. A live one, or any other file, is refused.
/// The umask decides who may connect. The listener does not block.
pub fn listen(path: &Path) -> Result<UnixListener> {
    listen_as(path, SockType::Stream, 0o777).map(Into::into)
}

/// Like [`listen`], but only the daemon's own user and root may connect, whatever the umask.
pub fn listen_privately(path: &Path) -> Result<UnixListener> {
    listen_as(path, SockType::Stream, 0o600).map(Into::into)
}

/// Like [`listen`], for `SOCK_SEQPACKET`.
pub fn listen_seqpacket(path: &Path) -> Result<OwnedFd> {
    listen_as(path, SockType::SeqPacket, 0o777)
}

fn listen_as(path: &Path, kind: SockType, mode: u32) -> Result<OwnedFd> {
    bind(path, kind, mode).context(|| format!("cannot listen at {path:?}"))
}

/// Makes `path` a symbolic link to `target`, in place of any link there, until the daemon exits.
pub fn link(target: &Path, path: &Path) -> Result<()> {
    let link = || {
        if path.is_symlink() {
            std::fs::remove_file(path)?;
        }
        std::os::unix::fs::symlink(target, path)?;
        remove_at_exit(path, false)
    };
    link().map_err(|cause| {
        cause
            .context(format!("cannot make the link {path:?}"))
            .remedy("choose another path")
    })
}

/// Removes the file at `path` when the daemon exits, unless it holds something for a successor.
pub fn remove_at_exit_if_empty(path: &Path) -> Result<()> {
    remove_at_exit(path, true)
}

fn remove_at_exit(path: &Path, only_if_empty: bool) -> Result<()> {
    let path = CStr::from_bytes_with_nul(freeze(&[path.as_os_str().as_bytes(), b"\0"].concat())?)
        .map_err(Error::invalid)?;
    let identity = identity(path)?;
    let file = || SocketFile {
        path,
        identity,
        only_if_empty,
        removed: false.into(),
    };
    if !MADE.iter().any(|entry| entry.set(file()).is_ok()) {
        if !only_if_empty {
            nix::unistd::unlink(path)?;
        }
        return Err(Error::new(
            Exhausted,
            format!("a daemon can have {} sockets and links at most", MADE.len()),
        ));
    }
    Ok(())
}

fn bind(path: &Path, kind: SockType, mode: u32) -> Result<OwnedFd> {
    paths::check_socket(path, 0)?;
    let address = UnixAddr::new(path)?;
    let socket = unix_socket(kind)?;
    // The file takes its mode from the socket, so nobody can connect in between.
    fchmod(&socket, Mode::from_bits_truncate(mode))?;

    let mut bound = net::bind(socket.as_raw_fd(), &address);
    if bound == Err(Errno::EADDRINUSE) {
        remove_stale(path, &address)?;
        bound = net::bind(socket.as_raw_fd(), &address);
    }
    match bound {
        Ok(()) => remove_at_exit(path, false)?,
        Err(Errno::ENOENT) => {
            return Err(Error::new(
                NotFound,
                format!("there is no folder {:?}", paths::folder(path)),
            )
            .remedy("make it first"));
        }
        Err(cause) => {
            return Err(Error::from(cause).remedy("choose a folder that this user can write to"));
        }
    }
    net::listen(&socket, Backlog::MAXCONN)?;
    Ok(socket)
}

fn remove_stale(path: &Path, address: &UnixAddr) -> Result<()> {
    if path
        .symlink_metadata()
        .is_ok_and(|file| !file.file_type().is_socket())
    {
        return Err(Error::new(Exists, "it exists, and is not a socket")
            .remedy("remove it, or choose another path"));
    }
    // `kill` returns before its victim has gone, so an owner gets a moment to vanish.
    for _ in 0..25 {
        // A live stream socket refuses a datagram for its type, so its owner never sees this probe.
        match net::connect(unix_socket(SockType::Datagram)?.as_raw_fd(), address) {
            Ok(()) | Err(Errno::EPROTOTYPE | Errno::EPERM) => {}
            Err(Errno::ENOENT) => return Ok(()),
            Err(Errno::ECONNREFUSED) => {
                return std::fs::remove_file(path).map_err(|cause| {
                    Error::from(cause)
                        .context("the stale socket there cannot be removed")
                        .remedy("choose another path")
                });
            }
            Err(cause) => {
                return Err(Error::from(cause)
                    .context("the socket there cannot be probed")
                    .remedy("choose another path"));
            }
        }
        std::thread::sleep(Duration::from_millis(10));
    }
    Err(Error::new(Busy, "a running process has a socket there")
        .remedy("stop it, or choose another path"))
}

fn unix_socket(kind: SockType) -> io::Result<OwnedFd> {
    let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
    Ok(net::socket(AddressFamily::Unix, kind, flags, None)?)
}

/// Takes a connection that waits at a listener from [`listen`], if there is one.
pub fn accept(listener: &UnixListener) -> Option<UnixStream> {
    let complain = |error: &io::Error| {
        if !matches!(
            error.kind(),
            ErrorKind::WouldBlock | ErrorKind::ConnectionAborted
        ) {
            tracing::warn!("cannot accept a connection: {error}");
            // Short of descriptors or memory, the listener stays readable.
            std::thread::sleep(Duration::from_millis(100));
        }
    };
    listener
        .accept()
        .inspect_err(complain)
        .ok()
        .map(|(stream, _)| stream)
}
