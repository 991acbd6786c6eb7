//! Starting the program.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Seek};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use nix::fcntl::{F_SETFD, FdFlag, fcntl};
use nix::sys::memfd::{MFdFlags, memfd_create};

use super::orphans;
use crate::{Error, ErrorKind, Result, error};

/// Starts passt with these arguments, and returns the socket to it. It ends when that is closed.
pub(super) fn launch(ours: &[String], users: &[OsString]) -> Result<UnixStream> {
    let cannot = |error| error::cannot("start passt", error, "install the package passt");
    let (socket, theirs) = UnixStream::pair().map_err(cannot)?;
    socket.set_nonblocking(true).map_err(cannot)?;
    let name = orphans::wait()
        .and_then(|()| orphans::name_for(&socket))
        .map_err(|error| error::cannot("look for an earlier passt", error, "mount /proc"))?;
    if let Some(complaint) = run(theirs, &name, ours, users).map_err(cannot)? {
        let remedy =
            "passt needs a route to copy and user namespaces; `man passt` lists its arguments";
        return Err(
            Error::new(ErrorKind::Other, format!("passt has failed: {complaint}")).remedy(remedy),
        );
    }
    Ok(socket)
}

/// Returns passt's complaint, if it has one. Otherwise it has gone into the background, which it
/// does once it is ready.
fn run(
    socket: UnixStream,
    name: &str,
    ours: &[String],
    users: &[OsString],
) -> io::Result<Option<String>> {
    let mut log = File::from(memfd_create("passt", MFdFlags::MFD_CLOEXEC)?);
    fcntl(&socket, F_SETFD(FdFlag::empty()))?;
    let status = Command::new("passt")
        .arg0(name)
        .args([
            "--quiet",
            "--stderr",
            "--fd",
            &socket.as_raw_fd().to_string(),
        ])
        .args(ours)
        .args(users)
        .stdin(Stdio::null())
        .stdout(log.try_clone()?)
        .stderr(log.try_clone()?)
        .status()?;
    if status.success() {
        return Ok(None);
    }
    log.rewind()?;
    let log = io::read_to_string(log)?;
    let lines = log.lines().take_while(|line| !line.starts_with("Usage:"));
    let lines: Vec<_> = lines
        .filter(|line| !line.is_empty() && !line.ends_with("to syslog"))
        .collect();
    Ok(Some(if lines.is_empty() {
        status.to_string()
    } else {
        lines.join("; ")
    }))
}
