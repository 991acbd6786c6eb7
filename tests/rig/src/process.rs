//! Child processes that cannot outlive their test.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, ExitStatus};
use std::sync::mpsc::{Sender, channel};
use std::time::{Duration, Instant};

use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::sys::prctl::set_pdeathsig;
use nix::sys::signal::{Signal, kill};
use nix::time::{ClockId, clock_getcpuclockid};
use nix::unistd::Pid;

use crate::memory::memfd;
use crate::{wait_for, wait_until};

/// Runs a shell script to its end and returns its output. Panics if any command of it fails.
#[track_caller]
pub fn sh(script: &str) -> String {
    let script = format!("PATH=$PATH:/usr/sbin:/sbin; {script}");
    let output = Command::new("sh")
        .args(["-ec", &script])
        .output()
        .expect("run sh");
    let [stdout, stderr] =
        [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    assert!(
        output.status.success(),
        "`{script}` failed:\n{stdout}{stderr}"
    );
    stdout.into_owned()
}

/// Makes the kernel kill the child when the thread that spawns it ends.
pub(crate) fn die_with_parent(command: &mut Command) -> &mut Command {
    // SAFETY: one system call, which is safe between fork and exec.
    unsafe { command.pre_exec(|| Ok(set_pdeathsig(Signal::SIGKILL)?)) }
}

/// A process's resident memory in bytes. Shared memory, such as the guest's, is not counted.
#[derive(Clone, Copy, Debug, Default)]
pub struct Footprint {
    /// Heap, stacks and data: what is the process's alone.
    pub own: u64,
    /// That, and the resident pages of its program, libraries and other mapped files.
    pub with_code: u64,
}

/// A running child. It is killed when this is dropped or the test's process dies, and its output
/// is shown if the test fails.
pub struct Process {
    name: String,
    child: Child,
    output: File,
    _keeps_parent_alive: Sender<()>,
}

impl Process {
    /// Starts `command`, capturing its standard output and error together.
    #[track_caller]
    pub fn spawn(command: &mut Command) -> Self {
        let name = command.get_program().to_string_lossy().into_owned();
        let output = memfd("output", 0);
        fcntl(&output, FcntlArg::F_SETFL(OFlag::O_APPEND)).expect("O_APPEND");
        let copy = || output.try_clone().expect("dup");
        die_with_parent(command).stdout(copy()).stderr(copy());

        // The death signal follows the parent thread, so that thread must last as long as `self`.
        let (keep, kept) = channel();
        let (report, spawned) = channel();
        let mut lent = std::mem::replace(command, Command::new(""));
        std::thread::spawn(move || {
            let child = lent.spawn();
            report.send((lent, child)).expect("the caller waits");
            kept.recv().unwrap_err();
        });
        let child;
        (*command, child) = spawned.recv().expect("the thread reports");
        match child {
            Ok(child) => Self {
                name,
                child,
                output,
                _keeps_parent_alive: keep,
            },
            Err(error) => {
                panic!("cannot run {name}: {error}; `cargo xtask test` installs what tests need")
            }
        }
    }

    /// The process ID.
    pub fn id(&self) -> u32 {
        self.child.id()
    }

    fn pid(&self) -> Pid {
        Pid::from_raw(self.id() as i32)
    }

    /// All that it has printed so far.
    pub fn output(&self) -> String {
        let mut bytes = vec![0; self.output.metadata().expect("fstat").len() as usize];
        self.output
            .read_exact_at(&mut bytes, 0)
            .expect("read the output");
        String::from_utf8_lossy(&bytes).into_owned()
    }

    /// Whether it has yet to exit.
    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().expect("waitpid").is_none()
    }

    /// Polls `probe` until it gives a value. Panics if the process exits first.
    #[track_caller]
    pub fn wait_for<T>(&mut self, what: &str, mut probe: impl FnMut(&Self) -> Option<T>) -> T {
        wait_for(what, || {
            let exit = self.child.try_wait().expect("waitpid");
            let value = probe(self);
            if let (None, Some(status)) = (&value, exit) {
                panic!(
                    "{} ended ({status}) while the test waited for {what}",
                    self.name
                );
            }
            value
        })
    }

    /// Waits until the socket accepts a connection, which is closed at once.
    #[track_caller]
    pub fn wait_for_socket(&mut self, path: impl AsRef<Path>) {
        let path = path.as_ref();
        self.wait_for(&path.to_string_lossy(), |_| UnixStream::connect(path).ok());
    }

    /// Waits until it has printed `text`.
    #[track_caller]
    pub fn wait_for_output(&mut self, text: &str) {
        self.wait_for(text, |this| this.output().contains(text).then_some(()));
    }

    /// Waits for it to exit by itself.
    #[track_caller]
    pub fn wait(&mut self) -> ExitStatus {
        wait_for(&format!("{} to exit", self.name), || {
            self.child.try_wait().expect("waitpid")
        })
    }

    /// Sends a signal, such as `libc::SIGSTOP`, unless it has exited.
    pub fn signal(&mut self, signal: i32) {
        if self.is_running() {
            let signal = Signal::try_from(signal).expect("a signal's number");
            kill(self.pid(), signal).expect("kill");
        }
    }

    /// Sends SIGTERM and waits for the exit.
    #[track_caller]
    pub fn terminate(&mut self) -> ExitStatus {
        self.signal(Signal::SIGTERM as i32);
        self.wait()
    }

    /// `kill -9`, and waits until it is gone.
    pub fn kill(&mut self) {
        self.child.kill().expect("kill");
        self.child.wait().expect("waitpid");
    }

    /// The CPU time of all its threads so far, in user and kernel mode.
    pub fn cpu_time(&self) -> Duration {
        let time = clock_getcpuclockid(self.pid()).and_then(ClockId::now);
        time.unwrap_or_else(|_| panic!("{} has exited", self.name))
            .into()
    }

    /// Waits until it sleeps for 200 ms on end. Panics if it spins or ticks instead.
    #[track_caller]
    pub fn wait_until_idle(&self) {
        let mut last_ran = (self.cpu_time(), Instant::now());
        wait_until(&format!("{} to be idle", self.name), || {
            // Looks often, as samples a whole window apart can fall in step with a slow timer.
            (0..100).any(|_| {
                std::thread::sleep(Duration::from_millis(5));
                let used = self.cpu_time();
                if used != last_ran.0 {
                    last_ran = (used, Instant::now());
                }
                last_ran.1.elapsed() >= Duration::from_millis(200)
            })
        });
    }

    /// Its resident memory.
    pub fn memory(&self) -> Footprint {
        let status = fs::read_to_string(format!("/proc/{}/status", self.id())).expect("status");
        let bytes = |field: &str| {
            let value = status
                .lines()
                .find_map(|line| line.strip_prefix(field)?.strip_suffix("kB"));
            1024 * value
                .expect("a live process")
                .trim()
                .parse::<u64>()
                .expect("a number")
        };
        let own = bytes("RssAnon:");
        Footprint {
            own,
            with_code: own + bytes("RssFile:"),
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let exit = self.child.try_wait().ok().flatten();
        self.kill();
        if std::thread::panicking() {
            let state = exit.map_or("still running".into(), |status| status.to_string());
            eprintln!("---- {} ({state}) ----\n{}", self.name, self.output());
        }
    }
}
