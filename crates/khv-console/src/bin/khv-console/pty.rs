//! A port's pseudo-terminal.

use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use khv_console::WindowSize;
use khv_daemon::{Result, anyhow};
use rustix::fs::{Mode, OFlags};
use rustix::pty::{OpenptFlags, openpt, ptsname, unlockpt};
use rustix::termios::{OptionalActions, tcgetattr, tcgetwinsize, tcsetattr};

/// The user's end. While the daemon holds it open too, the other end never hangs up, so there is
/// no need to poll for the next user.
pub struct Pty {
    terminal: OwnedFd,
    size: WindowSize,
}

impl Pty {
    /// Makes one, links it at `path`, and returns the daemon's end with it.
    pub fn open(path: &Path) -> Result<(Self, File)> {
        let open = || -> io::Result<_> {
            let ours = openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC)?;
            unlockpt(&ours)?;
            rustix::io::ioctl_fionbio(&ours, true)?;
            let name = ptsname(&ours, Vec::new())?;
            let flags = OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC;
            let terminal = rustix::fs::open(&name, flags, Mode::empty())?;
            // With echo, the guest would read its own output.
            let mut modes = tcgetattr(&terminal)?;
            modes.make_raw();
            tcsetattr(&terminal, OptionalActions::Now, &modes)?;
            Ok((ours, name, terminal))
        };
        let (ours, name, terminal) = open().map_err(|cause| {
            anyhow!("cannot make a pseudo-terminal: {cause}\n  mount devpts at /dev/pts, or leave out --pty")
        })?;
        khv_daemon::link(Path::new(OsStr::from_bytes(name.as_bytes())), path)?;
        Ok((
            Self {
                terminal,
                size: WindowSize::default(),
            },
            ours.into(),
        ))
    }

    /// Another descriptor for the user's end.
    pub fn terminal(&self) -> io::Result<OwnedFd> {
        self.terminal.try_clone()
    }

    /// The size, if its user has changed it. The kernel tells only the terminal's own processes.
    pub fn resized(&mut self) -> Option<WindowSize> {
        let size = tcgetwinsize(&self.terminal).ok()?;
        let size = WindowSize {
            columns: size.ws_col,
            rows: size.ws_row,
        };
        (std::mem::replace(&mut self.size, size) != size).then_some(size)
    }
}
