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

use anyhow::{Result, anyhow, bail};
use rustix::fs::{AtFlags, CWD, Mode, statat};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

use crate::sandbox::frozen::freeze;

/// `sun_path` holds this much before its closing NUL.
const LONGEST_PATH: usize = 107;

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
    let size = |path| statat(CWD, path, AtFlags::SYMLINK_NOFOLLOW).map(|stat| stat.st_size);
    remove(|file| file.only_if_empty && size(file.path) == Ok(0));
}

fn remove(is_due: impl Fn(&SocketFile) -> bool) {
    for file in made().filter(|file| is_due(file) && identity(file.path) == Ok(file.identity)) {
        if !file.removed.swap(true, Ordering::Relaxed) {
            let _ = rustix::fs::unlinkat(CWD, file.path, AtFlags::empty());
        }
    }
}

fn identity(path: &CStr) -> Result<(u64, u64), Errno> {
    statat(CWD, path, AtFlags::SYMLINK_NOFOLLOW).map(|stat| (stat.st_dev, stat.st_ino))
}

pub(crate) fn folder(path: &Path) -> &Path {
    path.parent()
        .filter(|parent| !parent.as_os_str().is_empty())
        .unwrap_or(Path::new("."))
}

/// Listens at `path`, which is removed when the daemon exits. Call it before serving.
///
/// A socket that a dead process left there is replaced. A live one, or any other file, is refused.
/// The umask decides who may connect. The listener does not block.
pub fn listen(path: &Path) -> Result<UnixListener> {
    listen_as(path, SocketType::STREAM, 0o777.into()).map(Into::into)
}

/// Like [`listen`], for `SOCK_SEQPACKET`.
pub fn listen_seqpacket(path: &Path) -> Result<OwnedFd> {
    listen_as(path, SocketType::SEQPACKET, 0o777.into())
}

pub(crate) fn listen_as(path: &Path, kind: SocketType, mode: Mode) -> Result<OwnedFd> {
    bind(path, kind, mode).map_err(|cause| anyhow!("cannot listen at {path:?}: {cause}"))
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
    link().map_err(|cause| anyhow!("cannot make the link {path:?}: {cause}\n  choose another path"))
}

/// Removes the file at `path` when the daemon exits, unless it holds something for a successor.
pub fn remove_at_exit_if_empty(path: &Path) -> Result<()> {
    remove_at_exit(path, true)
}

fn remove_at_exit(path: &Path, only_if_empty: bool) -> Result<()> {
    let path = CStr::from_bytes_with_nul(freeze(&[path.as_os_str().as_bytes(), b"\0"].concat())?)?;
    let identity = identity(path)?;
    let file = || SocketFile {
        path,
        identity,
        only_if_empty,
        removed: false.into(),
    };
    if !MADE.iter().any(|entry| entry.set(file()).is_ok()) {
        if !only_if_empty {
            rustix::fs::unlink(path)?;
        }
        bail!("a daemon can have {} sockets and links at most", MADE.len());
    }
    Ok(())
}

fn bind(path: &Path, kind: SocketType, mode: Mode) -> Result<OwnedFd> {
    let address = address(path)?;
    let socket = unix_socket(kind)?;
    // The file takes its mode from the socket, so nobody can connect in between.
    rustix::fs::fchmod(&socket, mode)?;

    let mut bound = net::bind(&socket, &address);
    if bound == Err(Errno::ADDRINUSE) {
        remove_stale(path, &address)?;
        bound = net::bind(&socket, &address);
    }
    match bound {
        Ok(()) => remove_at_exit(path, false)?,
        Err(Errno::NOENT) => bail!("there is no folder {:?}\n  make it first", folder(path)),
        Err(cause) => bail!("{cause}\n  choose a folder that this user can write to"),
    }
    net::listen(&socket, libc::SOMAXCONN)?;
    Ok(socket)
}

fn remove_stale(path: &Path, address: &SocketAddrUnix) -> Result<()> {
    if path
        .symlink_metadata()
        .is_ok_and(|file| !file.file_type().is_socket())
    {
        bail!("it exists, and is not a socket\n  remove it, or choose another path");
    }
    // `kill` returns before its victim has gone, so an owner gets a moment to vanish.
    for _ in 0..25 {
        // A live stream socket refuses a datagram for its type, so its owner never sees this probe.
        match net::connect(unix_socket(SocketType::DGRAM)?, address) {
            Ok(()) | Err(Errno::PROTOTYPE | Errno::PERM) => {}
            Err(Errno::NOENT) => return Ok(()),
            Err(Errno::CONNREFUSED) => {
                return std::fs::remove_file(path).map_err(|cause| {
                    anyhow!(
                        "the stale socket there cannot be removed: {cause}\n  choose another path"
                    )
                });
            }
            Err(cause) => {
                bail!("the socket there cannot be probed: {cause}\n  choose another path")
            }
        }
        std::thread::sleep(Duration::from_millis(10));
    }
    bail!("a running process has a socket there\n  stop it, or choose another path")
}

fn address(path: &Path) -> Result<SocketAddrUnix> {
    match path.as_os_str().len() {
        0 => bail!("the path is empty"),
        1..=LONGEST_PATH => Ok(SocketAddrUnix::new(path)?),
        length => bail!(
            "the path has {length} bytes, and a socket's can have {LONGEST_PATH}\n  \
             give a shorter or a relative one"
        ),
    }
}

fn unix_socket(kind: SocketType) -> io::Result<OwnedFd> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    Ok(net::socket_with(AddressFamily::UNIX, kind, flags, None)?)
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

/// Connects, or fails at once if the listener's queue is full. The stream that it returns blocks.
pub(crate) fn connect(path: &Path) -> io::Result<UnixStream> {
    let stream = UnixStream::from(unix_socket(SocketType::STREAM)?);
    net::connect(&stream, &SocketAddrUnix::new(path)?)?;
    stream.set_nonblocking(false)?;
    Ok(stream)
}

/// Someone else's socket, as a frozen `sockaddr_un`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Peer(&'static [u8]);

impl Peer {
    pub(crate) fn new(path: &Path) -> Result<Self> {
        address(path).map_err(|cause| anyhow!("cannot connect to {path:?}: {cause}"))?;
        let family = (libc::AF_UNIX as libc::sa_family_t).to_ne_bytes();
        let mut bytes = [&family, path.as_os_str().as_bytes()].concat();
        bytes.resize(size_of::<libc::sockaddr_un>(), 0);
        Ok(Self(freeze(&bytes)?))
    }

    pub(crate) fn address(self) -> *const u8 {
        self.0.as_ptr()
    }

    /// Like [`connect`], but passes the kernel the frozen address.
    pub(crate) fn connect(self) -> io::Result<UnixStream> {
        let stream = UnixStream::from(unix_socket(SocketType::STREAM)?);
        let length = self.0.len() as libc::socklen_t;
        // SAFETY: the bytes are a whole `sockaddr_un`, at the start of a page.
        if unsafe { libc::connect(stream.as_raw_fd(), self.address().cast(), length) } != 0 {
            return Err(io::Error::last_os_error());
        }
        stream.set_nonblocking(false)?;
        Ok(stream)
    }
}
