//! A vhost-user daemon in a folder of its own.

use std::ffi::OsStr;
use std::ops::{Deref, DerefMut};
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

use crate::Process;

/// A [`Process`] that was given `--socket-path`, and can be started again.
pub struct Daemon {
    /// Where it listens.
    pub socket: PathBuf,
    process: Process,
    command: Command,
    folder: TempDir,
}

impl Daemon {
    /// Runs `program` in an empty folder.
    #[track_caller]
    pub fn spawn(program: &str, flags: impl IntoIterator<Item: AsRef<OsStr>>) -> Self {
        let folder = tempfile::tempdir().expect("a temporary folder");
        let mut command = Command::new(program);
        command.current_dir(&folder).args(["--socket-path", "s"]);
        Self {
            socket: folder.path().join("s"),
            process: Process::spawn(command.args(flags)),
            command,
            folder,
        }
    }

    /// Like [`spawn`](Self::spawn), and waits until it listens.
    #[track_caller]
    pub fn start(program: &str, flags: impl IntoIterator<Item: AsRef<OsStr>>) -> Self {
        let mut daemon = Self::spawn(program, flags);
        daemon.process.wait_for_socket(&daemon.socket);
        daemon
    }

    /// Its working folder.
    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    /// `kill -9` if it still runs, and then waits until a successor listens.
    #[track_caller]
    pub fn kill_and_restart(&mut self) {
        self.process.kill();
        self.process = Process::spawn(&mut self.command);
        self.process.wait_for_socket(&self.socket);
    }
}

impl Deref for Daemon {
    type Target = Process;

    fn deref(&self) -> &Process {
        &self.process
    }
}

impl DerefMut for Daemon {
    fn deref_mut(&mut self) -> &mut Process {
        &mut self.process
    }
}
