//! Process 1 of the emulated root: runs the host's scripts, and reaps every orphan.
//!
//! Its standard input is the port to the host. As process 1 it survives a script's `kill -9 -1`.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus, Stdio};
use std::{mem, ptr};

use khv_board_agent::{Kind, receive, send};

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
    let mut deaths = child_signals()?;
    let mut agent = Agent {
        port: io::stdin().as_fd().try_clone_to_owned()?.into(),
        shells: HashMap::new(),
        streams: Vec::new(),
    };
    send(&agent.port, Kind::Ready, 0, &[])?;
    loop {
        let pipes = agent.streams.iter().map(|stream| &stream.pipe);
        let ready = readable([&agent.port, &deaths].into_iter().chain(pipes), -1)?;
        if ready[0] {
            agent.serve()?;
        }
        let mut ended = Vec::new();
        if ready[1] {
            deaths.read_exact(&mut [0; size_of::<libc::signalfd_siginfo>()])?;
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
                libc::sigprocmask(libc::SIG_SETMASK, &mem::zeroed(), ptr::null_mut());
                libc::setsid();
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
        let ready = readable(self.streams.iter().map(|stream| &stream.pipe), 0)?;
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
fn child_signals() -> io::Result<File> {
    // SAFETY: a zeroed set is empty, and nothing else owns the new descriptor.
    unsafe {
        let mut set = mem::zeroed();
        libc::sigaddset(&mut set, libc::SIGCHLD);
        libc::sigprocmask(libc::SIG_BLOCK, &set, ptr::null_mut());
        match libc::signalfd(-1, &set, libc::SFD_CLOEXEC) {
            -1 => Err(io::Error::last_os_error()),
            fd => Ok(File::from_raw_fd(fd)),
        }
    }
}

/// Which of `files` can be read without blocking, after waiting `milliseconds` (-1: for ever).
fn readable<'a>(files: impl Iterator<Item = &'a File>, milliseconds: i32) -> io::Result<Vec<bool>> {
    let mut polls: Vec<_> = files
        .map(|file| libc::pollfd {
            fd: file.as_raw_fd(),
            events: libc::POLLIN,
            revents: 0,
        })
        .collect();
    // SAFETY: the pointer and the length are those of `polls`.
    while unsafe { libc::poll(polls.as_mut_ptr(), polls.len() as _, milliseconds) } < 0 {
        let error = io::Error::last_os_error();
        if error.kind() != io::ErrorKind::Interrupted {
            return Err(error);
        }
    }
    Ok(polls.iter().map(|poll| poll.revents != 0).collect())
}
