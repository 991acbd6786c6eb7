//! Process 1 of the emulated root: runs the host's scripts, and reaps every orphan.
//!
//! Its standard input is the port to the host. As process 1 it survives a script's `kill -9 -1`.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus, Stdio};

use khv_board_agent::{Kind, receive, send};
use nix::errno::Errno;
use nix::libc;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::setsid;

const JOBS: &str = "/var/lib/jobs";
/// What a pipe holds, so one read empties it.
const PIPE_SIZE: usize = 64 << 10;

/// A job's standard output or error. It outlives the job if a background process holds it.
struct Stream {
    job: u32,
    kind: Kind,
    pipe: File,
}

struct Agent {
    port: File,
    /// The job of each running shell, by process ID.
    shells: HashMap<u32, u32>,
    streams: Vec<Stream>,
}

fn main() -> io::Result<()> {
    fs::create_dir_all(JOBS)?;
    let deaths = child_signals()?;
    let mut agent = Agent {
        port: io::stdin().as_fd().try_clone_to_owned()?.into(),
        shells: HashMap::new(),
        streams: Vec::new(),
    };
    send(&agent.port, Kind::Ready, 0, &[])?;
    loop {
        let pipes = agent.streams.iter().map(|stream| stream.pipe.as_fd());
        let own = [agent.port.as_fd(), deaths.as_fd()];
        let ready = readable(own.into_iter().chain(pipes), PollTimeout::NONE)?;
        if ready[0] {
            agent.serve()?;
        }
        let mut ended = Vec::new();
        if ready[1] {
            deaths.read_signal()?;
            ended = agent.reap();
        }
        // After the reaping and before its report, so that a job's output precedes its status.
        agent.relay()?;
        for (job, status) in ended {
            send(&agent.port, Kind::Exit, job, &[status])?;
        }
    }
}

impl Agent {
    fn serve(&mut self) -> io::Result<()> {
        let message = receive(&self.port)?;
        let job = message.job;
        let (script, input) = (format!("{JOBS}/{job}.sh"), format!("{JOBS}/{job}.in"));
        if message.kind == Kind::Input {
            let mut file = File::options().create(true).append(true).open(input)?;
            return file.write_all(&message.data);
        }
        fs::write(&script, message.data)?;
        let mut shell = Command::new("/bin/sh");
        shell.arg(script).stdin(Stdio::null());
        if let Ok(file) = File::open(&input) {
            shell.stdin(file);
            fs::remove_file(input)?;
        }
        // SAFETY: the closure makes only async-signal-safe calls, on a set of its own.
        unsafe {
            shell.pre_exec(|| {
                SigSet::empty().thread_set_mask()?;
                setsid()?;
                Ok(())
            })
        };
        let (stdout, stderr) = (io::pipe()?, io::pipe()?);
        let id = shell.stdout(stdout.1).stderr(stderr.1).spawn()?.id();
        self.shells.insert(id, job);
        for (kind, pipe) in [(Kind::Stdout, stdout.0), (Kind::Stderr, stderr.0)] {
            let pipe = OwnedFd::from(pipe).into();
            self.streams.push(Stream { job, kind, pipe });
        }
        Ok(())
    }

    /// Reaps every dead child, and returns the jobs that ended, with a shell's kind of status.
    fn reap(&mut self) -> Vec<(u32, u8)> {
        let mut ended = Vec::new();
        loop {
            let mut raw = 0;
            // nix's `waitpid` would lose a child that a real-time signal has killed.
            // SAFETY: `raw` is a valid place for the status.
            let id = unsafe { libc::waitpid(-1, &mut raw, libc::WNOHANG) };
            if id <= 0 {
                return ended;
            }
            let status = ExitStatus::from_raw(raw);
            let status = status.code().unwrap_or(128 + status.signal().unwrap_or(0));
            ended.extend(
                self.shells
                    .remove(&(id as u32))
                    .map(|job| (job, status as u8)),
            );
        }
    }

    /// Sends the host whatever the pipes hold now.
    fn relay(&mut self) -> io::Result<()> {
        let pipes = self.streams.iter().map(|stream| stream.pipe.as_fd());
        let ready = readable(pipes, PollTimeout::ZERO)?;
        let mut buffer = [0; PIPE_SIZE];
        for index in (0..ready.len()).rev().filter(|index| ready[*index]) {
            let stream = &mut self.streams[index];
            match stream.pipe.read(&mut buffer)? {
                0 => drop(self.streams.remove(index)),
                length => send(&self.port, stream.kind, stream.job, &buffer[..length])?,
            }
        }
        Ok(())
    }
}

/// A file that is readable when a child has died.
fn child_signals() -> nix::Result<SignalFd> {
    let set = SigSet::from(Signal::SIGCHLD);
    set.thread_block()?;
    SignalFd::with_flags(&set, SfdFlags::SFD_CLOEXEC)
}

/// Which of `files` can be read without blocking, once one can or `timeout` has passed.
fn readable<'a>(
    files: impl Iterator<Item = BorrowedFd<'a>>,
    timeout: PollTimeout,
) -> nix::Result<Vec<bool>> {
    let mut polls = Vec::from_iter(files.map(|file| PollFd::new(file, PollFlags::POLLIN)));
    loop {
        match poll(&mut polls, timeout) {
            Ok(_) => return Ok(polls.iter().map(|it| it.any() != Some(false)).collect()),
            Err(Errno::EINTR) => {}
            Err(error) => return Err(error),
        }
    }
}
