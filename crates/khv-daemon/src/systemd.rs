//! Socket activation and readiness, as sd_listen_fds(3) and sd_notify(3) describe them.

use std::env;
use std::io;
use std::os::fd::RawFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};

use anyhow::{Result, bail};

const FIRST_PASSED: RawFd = 3;

/// The socket that the service manager passed to this very process, if any.
pub(crate) fn activated() -> Result<Option<RawFd>> {
    let number = |name| env::var(name).ok()?.parse::<u32>().ok();
    if number("LISTEN_PID") != Some(std::process::id()) {
        return Ok(None);
    }
    match number("LISTEN_FDS") {
        None | Some(0) => Ok(None),
        Some(1) => Ok(Some(FIRST_PASSED)),
        Some(count) => bail!(
            "the service manager passed {count} sockets\n  \
             give the socket unit one ListenStream=, or pick one with --fd"
        ),
    }
}

/// A connection to the service manager, made while the sandbox is still open.
pub(crate) struct Notifier(Option<UnixDatagram>);

impl Notifier {
    pub(crate) fn connect() -> Self {
        let Some(name) = env::var_os("NOTIFY_SOCKET").filter(|name| !name.is_empty()) else {
            return Self(None);
        };
        let connect = || -> io::Result<UnixDatagram> {
            let address = match name.as_bytes().strip_prefix(b"@") {
                Some(name) => SocketAddr::from_abstract_name(name)?,
                None => SocketAddr::from_pathname(&name)?,
            };
            let socket = UnixDatagram::unbound()?;
            socket.connect_addr(&address)?;
            Ok(socket)
        };
        let warn =
            |error: &io::Error| tracing::warn!("cannot reach NOTIFY_SOCKET {name:?}: {error}");
        Self(connect().inspect_err(warn).ok())
    }

    /// Closes the socket too, since a datagram socket could send to any other.
    pub(crate) fn ready(self) {
        if let Some(Err(error)) = self.0.map(|socket| socket.send(b"READY=1")) {
            tracing::warn!("cannot report readiness to NOTIFY_SOCKET: {error}");
        }
    }
}

/// Tells the service manager, if there is one, that this process is ready.
///
/// [`Daemon`](crate::Daemon) does so by itself; this is for programs that serve no device.
pub fn notify_ready() {
    Notifier::connect().ready();
}
