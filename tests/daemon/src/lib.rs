//! What the tests of khv-daemon share.

use std::ffi::OsStr;
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;

use khv_rig::{Buffer, Frontend, Process};
use tempfile::TempDir;

/// The daemon's socket, in its folder.
pub const SOCKET: &str = "vhost.sock";

/// A folder for daemons to run in.
pub struct Site {
    program: &'static str,
    folder: TempDir,
}

impl Site {
    /// An empty folder for `program`.
    pub fn new(program: &'static str) -> Self {
        Self {
            program,
            folder: tempfile::tempdir().expect("a temporary folder"),
        }
    }

    /// The path of a file in the folder.
    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// The names in the folder, sorted.
    pub fn files(&self) -> Vec<String> {
        let entries = self.folder.path().read_dir().expect("the folder");
        let name = |entry: std::io::Result<std::fs::DirEntry>| entry.unwrap().file_name();
        let mut names: Vec<_> = entries
            .map(|entry| name(entry).into_string().unwrap())
            .collect();
        names.sort();
        names
    }

    /// The program, to be run in the folder with exactly these arguments.
    pub fn command(&self, arguments: impl IntoIterator<Item: AsRef<OsStr>>) -> Command {
        self.wrapped(&[], arguments)
    }

    /// Like [`command`](Self::command), through a `wrapper` such as `prlimit`.
    pub fn wrapped(
        &self,
        wrapper: &[&str],
        arguments: impl IntoIterator<Item: AsRef<OsStr>>,
    ) -> Command {
        let words = [wrapper, &[self.program]].concat();
        let mut command = Command::new(words[0]);
        command
            .args(&words[1..])
            .args(arguments)
            .current_dir(&self.folder)
            .env_remove("NOTIFY_SOCKET");
        command
    }

    /// Starts the program at [`SOCKET`], and waits until it answers from inside its sandbox.
    #[track_caller]
    pub fn start(&self, arguments: &[&str]) -> Process {
        let mut daemon = Process::spawn(self.command(["--socket-path", SOCKET]).args(arguments));
        daemon.wait_for("the control socket", |_| {
            khv_client::control::stats(&self.path("vhost.sock.ctl")).ok()
        });
        daemon
    }

    /// Connects to [`SOCKET`].
    pub fn frontend(&self) -> Frontend {
        Frontend::start(self.path(SOCKET), Default::default())
    }

    /// Changes a setting of the daemon at [`SOCKET`].
    pub fn set(&self, name: &str, value: &str) -> Result<(), String> {
        khv_client::control::set(&self.path(SOCKET), &[(name, value)])
            .map_err(|error| error.to_string())
    }

    /// Asserts that `command` fails, says each of `phrases`, and leaves the folder as it was.
    #[track_caller]
    pub fn assert_refused(&self, command: &mut Command, phrases: &[&str]) {
        let before = self.files();
        let mut process = Process::spawn(command);
        assert!(matches!(process.wait().code(), Some(1 | 2)));
        let (output, name) = (process.output(), self.program.rsplit('/').next().unwrap());
        assert!(output.starts_with(&format!("{name}: ")), "{output}");
        assert!(
            phrases.iter().all(|phrase| output.contains(phrase)),
            "{output}"
        );
        assert_eq!(self.files(), before);
    }
}

/// Asks an entropy device for 64 bytes, and returns them.
#[track_caller]
pub fn draw(guest: &mut Frontend) -> Vec<u8> {
    let buffer = guest.memory.alloc(64);
    assert_eq!(guest.rings[0].request(&[Buffer::writable(buffer, 64)]), 64);
    guest.memory.read_vec(buffer, 64)
}

/// Makes `command` inherit `file`, which must stay open until it is spawned, as `number`.
pub fn pass<'a>(command: &'a mut Command, file: &impl AsRawFd, number: RawFd) -> &'a mut Command {
    let fd = file.as_raw_fd();
    // SAFETY: two system calls, which are safe between fork and exec.
    unsafe {
        command.pre_exec(move || {
            libc::dup2(fd, number);
            libc::fcntl(number, libc::F_SETFD, 0);
            Ok(())
        })
    }
}

/// A line of `/proc/ID/status`, for each thread of a process, with the thread's name.
pub fn thread_status(process: &Process, field: &str) -> Vec<(String, String)> {
    let threads = std::fs::read_dir(format!("/proc/{}/task", process.id())).expect("a process");
    let read = |thread: std::io::Result<std::fs::DirEntry>| {
        let status = std::fs::read_to_string(thread.ok()?.path().join("status")).ok()?;
        let value = |field| {
            status
                .lines()
                .find_map(|line| line.strip_prefix(field)?.strip_prefix(':'))
        };
        Some((value("Name")?.trim().into(), value(field)?.trim().into()))
    };
    threads.filter_map(read).collect()
}
