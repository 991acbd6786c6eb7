//! A socket in the file system that only its owner can reach, and that is removed afterwards.

use std::fs;
use std::io::ErrorKind::ConnectionRefused;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::{UnixDatagram, UnixListener};
use std::path::{Path, PathBuf};

use khv_client::{Error, ErrorKind, Result, paths};
use nix::sys::socket::{self as net, AddressFamily, Backlog, SockFlag, SockType, UnixAddr};
use nix::sys::stat::{Mode, fchmod};

pub struct Listener {
    /// It does not block.
    pub socket: UnixListener,
    path: PathBuf,
}

impl Listener {
    /// A socket that a dead process has left at `path` is replaced.
    pub fn bind(path: &Path) -> Result<Self> {
        paths::check_socket(path, 0)?;
        if let Ok(found) = path.symlink_metadata() {
            // A live stream socket refuses a datagram for its type, so its owner never sees this probe.
            let probe = UnixDatagram::unbound()?
                .connect(path)
                .map_err(|it| it.kind());
            if !found.file_type().is_socket() || probe != Err(ConnectionRefused) {
                let error = Error::new(ErrorKind::Exists, "a file or a live socket is there");
                return Err(error.remedy("choose another path"));
            }
            fs::remove_file(path)?;
        }
        let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
        let socket = net::socket(AddressFamily::Unix, SockType::Stream, flags, None)?;
        // The file takes its mode from the socket, so nobody can connect in between.
        fchmod(&socket, Mode::S_IRUSR | Mode::S_IWUSR)?;
        net::bind(socket.as_raw_fd(), &UnixAddr::new(path)?)
            .map_err(|it| Error::from(it).remedy("choose a folder that you can write to"))?;
        let listener = Self {
            socket: socket.into(),
            path: path.into(),
        };
        net::listen(&listener.socket, Backlog::MAXCONN)?;
        Ok(listener)
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}
