//! Socket activation and readiness, as sd_listen_fds(3) and sd_notify(3) describe them.

use std::env;
use std::os::fd::RawFd;
use std::os::unix::net::UnixDatagram;

use khv_client::{Error, Result, service};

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
        Some(count) => Err(
            Error::invalid(format!("the service manager passed {count} sockets"))
                .remedy("give the socket unit one ListenStream=, or pick one with --fd"),
        ),
    }
}

/// A connection to the service manager, made while the sandbox is still open.
pub(crate) struct Notifier(Option<UnixDatagram>);

impl Notifier {
    pub(crate) fn connect() -> Self {
        let connected = service::connect_notify();
        Self(
            connected
                .inspect_err(|error| tracing::warn!("cannot reach NOTIFY_SOCKET: {error}"))
                .unwrap_or(None),
        )
    }

    /// Closes the socket too, since a datagram socket could send to any other.
    pub(crate) fn ready(self) {
        if let Some(Err(error)) = self.0.map(|socket| socket.send(service::READY)) {
            tracing::warn!("cannot report readiness to NOTIFY_SOCKET: {error}");
        }
    }
}
