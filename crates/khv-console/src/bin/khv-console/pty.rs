//! A port's pseudo-terminal.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;

use khv_client::sys::tcgetwinsize;
use khv_client::{Error, Result};
use khv_console::WindowSize;
use nix::fcntl::OFlag;
use nix::pty::{posix_openpt, ptsname_r, unlockpt};
use nix::sys::stat::Mode;
use nix::sys::termios::{SetArg, cfmakeraw, tcgetattr, tcsetattr};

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
            let flags = OFlag::O_RDWR | OFlag::O_NOCTTY | OFlag::O_CLOEXEC;
            let ours = posix_openpt(flags | OFlag::O_NONBLOCK)?;
            unlockpt(&ours)?;
            let name = ptsname_r(&ours)?;
            let terminal = nix::fcntl::open(name.as_str(), flags, Mode::empty())?;
            // With echo, the guest would read its own output.
            let mut modes = tcgetattr(&terminal)?;
            cfmakeraw(&mut modes);
            tcsetattr(&terminal, SetArg::TCSANOW, &modes)?;
            Ok((ours, name, terminal))
        };
        let (ours, name, terminal) = open().map_err(|cause| {
            Error::from(cause)
                .context("cannot make a pseudo-terminal")
                .remedy("mount devpts at /dev/pts, or leave out --pty")
        })?;
        khv_daemon::link(Path::new(&name), path)?;
        Ok((
            Self {
                terminal,
                size: WindowSize::default(),
            },
            OwnedFd::from(ours).into(),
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
