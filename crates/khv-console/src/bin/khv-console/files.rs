//! The files in which a named port's bytes wait, so that they outlive the daemon.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use khv_client::{Error, Result};
use khv_console::Port;

/// Gives `port` its two files, beside its `socket`. A guest that `is_new` starts with empty ones,
/// whatever an earlier guest left at that path.
pub fn attach(port: &Port, socket: &Path, is_new: bool) -> Result<()> {
    let spool = |extension, spool: fn(&Port, File) -> io::Result<()>| {
        let path = socket.with_added_extension(extension);
        open(&path, is_new)
            .and_then(|file| spool(port, file))
            .map_err(|cause| {
                Error::from(cause)
                    .context(format!("cannot keep a port's bytes in {path:?}"))
                    .remedy("remove that file, or give the port another path")
            })?;
        khv_daemon::remove_at_exit_if_empty(&path)
    };
    spool("to-host", Port::spool_output)?;
    spool("to-guest", Port::spool_input)
}

fn open(path: &Path, is_new: bool) -> io::Result<File> {
    // Not truncated, as under systemd the earlier guest's daemon was another user.
    if is_new && let Ok(old) = path.symlink_metadata() {
        if old.len() != 0 {
            tracing::warn!("dropping {path:?}, which an earlier guest's port left undelivered");
        }
        fs::remove_file(path).or_else(|error| match error.kind() {
            ErrorKind::NotFound => Ok(()),
            _ => Err(error),
        })?;
    }
    loop {
        let file = khv_daemon::open_own_file(path)?;
        // A predecessor gives up its sockets before it has served its last reader.
        if file.try_lock().is_err() {
            tracing::info!("waiting for the daemon before this one to let go of {path:?}");
            file.lock()?;
        }
        // And it removes the file if that leaves it empty.
        if file.metadata()?.nlink() != 0 {
            return Ok(file);
        }
    }
}
