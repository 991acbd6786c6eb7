//! One supervised daemon: started, awaited until it is ready, and restarted when it ends.

use std::os::fd::{AsFd, BorrowedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use khv_units::Time;
use rustix::fs::Access;
use rustix::process::{Pid, Signal};

use super::BackOff;
use crate::config::Device;
use crate::{Context, Error, Result, note};

/// A daemon gets this long to be ready for the first time, and to end when it is told to.
const PATIENCE: Duration = Duration::from_secs(60);

/// Finds a program beside this one, on the `PATH`, or where distributions put helpers.
pub fn find_program(name: &str) -> Result<PathBuf> {
    let own = std::env::current_exe()
        .ok()
        .and_then(|own| Some(own.parent()?.to_owned()));
    let path = std::env::var_os("PATH").unwrap_or_default();
    let helpers = ["/usr/libexec", "/usr/lib/qemu"].map(PathBuf::from);
    let folders = own
        .into_iter()
        .chain(std::env::split_paths(&path))
        .chain(helpers);
    let runs = |file: &PathBuf| file.is_file() && rustix::fs::access(file, Access::EXEC_OK).is_ok();
    folders
        .map(|folder| folder.join(name))
        .find(runs)
        .ok_or_else(|| {
            Error::new(format!("the program {name} is not installed"))
                .remedy("put it beside khv, or on the PATH")
        })
}

pub struct Daemon {
    /// What it serves.
    label: String,
    command: Command,
    /// Where it says `READY=1`, as it would to systemd.
    notices: UnixDatagram,
    child: Option<Child>,
    ready: bool,
    has_been_ready: bool,
    /// Whether it has been ready once, and its last start failed.
    refusing: bool,
    /// When it was started, or while there is no child, when it is to be.
    time: Instant,
    back_off: BackOff,
}

impl Daemon {
    pub fn new(device: &Device, guest: u32) -> Result<Self> {
        let words = device.command(guest);
        let name = format!("khv-run/{}/{guest}/{}", std::process::id(), device.slot);
        let notices = UnixDatagram::bind_addr(&SocketAddr::from_abstract_name(&name)?)?;
        notices.set_nonblocking(true)?;

        let mut command = Command::new(find_program(&words[0])?);
        command
            .args(&words[1..])
            .stdin(Stdio::null())
            .stdout(Stdio::null());
        command.env("NOTIFY_SOCKET", format!("@{name}"));
        if device.get("log_level").is_none() {
            command.arg("--log-level=warn");
        }
        // Ctrl-C must not take the disk away from a guest that is about to flush it.
        command.process_group(0);
        Ok(Self {
            label: device.to_string(),
            command,
            notices,
            child: None,
            ready: false,
            has_been_ready: false,
            refusing: false,
            time: Instant::now(),
            back_off: BackOff::default(),
        })
    }

    pub fn is_ready(&self) -> bool {
        self.ready
    }

    /// When [`tend`](Self::tend) is next due, if no notice or SIGCHLD comes first.
    pub fn deadline(&self) -> Option<Instant> {
        match self.child {
            None => Some(self.time),
            Some(_) => (!self.has_been_ready).then_some(self.time + PATIENCE),
        }
    }

    /// Catches up with the process. Fails only for a daemon that has never been ready: its
    /// configuration is then at fault, and trying again would not help.
    pub fn tend(&mut self, wanted: impl Fn() -> bool) -> Result<()> {
        let mut notice = [0; 512];
        while let Ok(len) = self.notices.recv(&mut notice) {
            self.ready |= notice[..len]
                .split(|&byte| byte == b'\n')
                .any(|line| line == b"READY=1");
            self.has_been_ready |= self.ready;
        }
        if self.ready && std::mem::take(&mut self.refusing) {
            note(format!("the daemon of {} runs again", self.label));
        }
        let mut killed = false;
        let ended = match &mut self.child {
            None if Instant::now() < self.time => return Ok(()),
            None => {
                self.time = Instant::now();
                match self.command.spawn() {
                    Ok(child) => {
                        self.child = Some(child);
                        return Ok(());
                    }
                    Err(error) => format!("cannot be run ({error})"),
                }
            }
            Some(child) => match child.try_wait().context(|| &self.label)? {
                Some(status) => {
                    killed = status.code().is_none();
                    format!("has ended ({status})")
                }
                None if self.has_been_ready || self.time.elapsed() < PATIENCE => return Ok(()),
                None => {
                    return Err(Error::new(format!(
                        "the daemon of {} is still not ready",
                        self.label
                    )));
                }
            },
        };
        let refused = !self.ready && !killed;
        (self.child, self.ready) = (None, false);
        let ended = format!("the daemon of {} {ended}", self.label);
        let pause = match refused {
            true => self.back_off.after_refusal(),
            false => self.back_off.after(self.time.elapsed()),
        };
        self.time = Instant::now() + pause;
        if !wanted() {
            return Ok(());
        } else if !self.has_been_ready {
            return Err(Error::new(ended).remedy("its own message, above, says why"));
        }
        if !refused {
            note(format!("{ended}; starting it again"));
        } else if !std::mem::replace(&mut self.refusing, true) {
            note(format!(
                "{ended} before it was ready; its own message, above, says why\n  \
                 the device waits, and its daemon is tried again, at least every {}",
                Time(BackOff::LONGEST_AFTER_REFUSAL)
            ));
        }
        Ok(())
    }

    /// Ends the pause of a daemon that has been refusing. What it refused a running guest, such as
    /// another image, it may well give to one that starts afresh.
    pub fn hasten(&mut self) {
        if self.refusing {
            self.back_off = BackOff::default();
            if self.child.is_none() {
                self.time = Instant::now();
            }
        }
    }

    /// Asks the process to end. Dropping the daemon waits for that.
    pub fn dismiss(&mut self) {
        if let Some(child) = &self.child {
            let _ = rustix::process::kill_process(Pid::from_child(child), Signal::TERM);
        }
    }
}

impl AsFd for Daemon {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.notices.as_fd()
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        self.dismiss();
        let Some(child) = &mut self.child else { return };
        let began = Instant::now();
        while child.try_wait().is_ok_and(|status| status.is_none()) {
            if began.elapsed() > PATIENCE {
                note(format!(
                    "killing the daemon of {}, which does not end",
                    self.label
                ));
                let _ = child.kill();
                return;
            }
            std::thread::sleep(Duration::from_millis(5));
        }
    }
}
