//! How a process and whoever started it talk: readiness one way, signals the other.

use std::io;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};

use nix::libc;
use nix::sys::signal::Signal;

/// What a process sends to `NOTIFY_SOCKET` once it serves (sd_notify(3)).
pub const READY: &[u8] = b"READY=1";

/// Connects to `NOTIFY_SOCKET`, if that is set.
pub fn connect_notify() -> io::Result<Option<UnixDatagram>> {
    let Some(name) = std::env::var_os("NOTIFY_SOCKET").filter(|name| !name.is_empty()) else {
        return Ok(None);
    };
    let address = match name.as_bytes().strip_prefix(b"@") {
        Some(name) => SocketAddr::from_abstract_name(name)?,
        None => SocketAddr::from_pathname(&name)?,
    };
    let socket = UnixDatagram::unbound()?;
    socket.connect_addr(&address).map(|()| Some(socket))
}

/// The signals that ask a process to finish: SIGTERM, SIGINT, and SIGHUP unless under `nohup`.
pub fn ending_signals() -> impl Iterator<Item = Signal> {
    // SAFETY: all zeros are a valid `sigaction`, and with no new action the call only writes it.
    // nix has no way to read an action without replacing it.
    let hangup_ignored = unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(libc::SIGHUP, std::ptr::null(), &mut action);
        action.sa_sigaction == libc::SIG_IGN
    };
    let hangup = (!hangup_ignored).then_some(Signal::SIGHUP);
    [Signal::SIGTERM, Signal::SIGINT].into_iter().chain(hangup)
}
