//! Running virtiofsd for a folder.

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::mpsc;

use khv_client::{Error, ErrorKind, paths};
use khv_daemon::{Daemon, Result, bail};
use khv_options::attach::Options;
use khv_transport::slot::{Foreign, Forwarder};

/// virtiofsd ends when its frontend leaves, so it cannot outlive this process.
pub fn share(options: &Options, folder: &Path) -> Result<()> {
    let Some(folder) = folder.canonicalize().ok().filter(|folder| folder.is_dir()) else {
        bail!(Error::new(
            ErrorKind::NotFound,
            format!("cannot share {}: there is no such folder", folder.display())
        ));
    };
    let (foreign, program) = (
        Foreign::fs(&options.tag)?,
        paths::find_program("virtiofsd")?,
    );
    let daemon = Daemon::for_options(options)?;
    let Some((guest, slot)) = daemon.guest() else {
        bail!("only a KHV guest can be given a share")
    };

    // The one connection is made and the path removed before virtiofsd listens.
    let path = paths::run_dir(guest).join(format!("{}.virtiofsd", slot.number()));
    let _ = std::fs::remove_file(&path);
    let listener = UnixListener::bind(&path)?;
    let mut stream = Some(UnixStream::connect(&path)?);
    std::fs::remove_file(&path)?;

    Command::new(program)
        .args(["--fd=0", "--log-level=error", "--shared-dir"])
        .arg(&folder)
        .args(options.read_only.then_some("--readonly"))
        .args(options.confined.then_some("--sandbox=none"))
        .args(
            options
                .cache
                .iter()
                .map(|cache| format!("--cache={}", cache.to_lowercase())),
        )
        .env_remove("NOTIFY_SOCKET")
        .stdin(Stdio::from(OwnedFd::from(listener)))
        .spawn()?;

    let (lose, lost) = mpsc::channel();
    let dial = move || {
        stream.take().ok_or_else(|| {
            let _ = lose.send(());
            io::ErrorKind::ConnectionRefused.into()
        })
    };
    let forwarder = Forwarder::connect(foreign, dial).map_err(|error| {
        error
            .context("virtiofsd did not start")
            .remedy("its own message, above, says why")
    })?;
    let watch = move || match lost.recv() {
        Ok(()) => bail!(
            Error::new(ErrorKind::Other, "virtiofsd has ended")
                .remedy("attach the share again, and mount it anew in the guest")
        ),
        Err(_) => Ok(()),
    };
    daemon.background(watch).forward(forwarder)
}
