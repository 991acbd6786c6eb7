//! One connection, and the command that it asks for.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::process::CommandExt;
use std::process::{Child, ChildStdin, Command, Stdio};
use std::sync::mpsc::{Receiver, SyncSender, channel, sync_channel};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread;
use std::time::Duration;

use khv_client::{Context, Error, ErrorKind, Result, sys};
use khv_exec::frame::{Frame, WINDOW, chunk};
use nix::libc;
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;

/// How long a command gets between SIGTERM and SIGKILL.
const GRACE: Duration = Duration::from_secs(5);
/// More than Linux lets a command's words and their pointers take.
const LONGEST_COMMAND: usize = 8 << 20;
/// Any other init starts the agent when the boot is over.
const AWAIT_BOOT: &str = r#"[ -d /run/systemd/system ] || exit 0
case $(systemctl is-system-running --wait) in running | degraded) ;; *) exit 1 ;; esac"#;

/// The connection's sending side, which several threads share.
#[derive(Clone)]
struct Root(Arc<Mutex<File>>);

impl Root {
    fn send(&self, frame: Frame) -> io::Result<()> {
        frame.write(&*self.0.lock().unwrap_or_else(PoisonError::into_inner))
    }
}

enum Event {
    /// The command has ended with this status, and all its output is sent.
    Ended(u8),
    HungUp,
}

/// Serves the connection that is standard input.
pub fn serve() -> Result<()> {
    let connection = File::from(io::stdin().as_fd().try_clone_to_owned()?);
    let root = Root(Arc::new(Mutex::new(connection.try_clone()?)));
    let greeted = root.send(Frame::Hello(Vec::new()));
    let words = match greeted.and_then(|()| read_command(&connection)) {
        Ok(words) => words,
        Err(error) if error.kind() == io::ErrorKind::InvalidData => return Err(error.into()),
        // The root has left, as it does when it tires of waiting for a boot.
        Err(_) => return Ok(()),
    };
    match spawn(&words) {
        Ok(child) => attend(child, connection, root),
        Err(error) => {
            let status = match error.kind() {
                ErrorKind::NotFound => 127,
                _ => 126,
            };
            root.send(Frame::Errors(format!("khv-agent: {error}\n").into()))?;
            Ok(root.send(Frame::Exit(status))?)
        }
    }
}

fn read_command(connection: &File) -> io::Result<Vec<OsString>> {
    let (mut words, mut size) = (Vec::new(), 0);
    loop {
        match Frame::read(connection)? {
            Frame::Argument(word) if size < LONGEST_COMMAND => {
                size += word.len() + size_of::<usize>();
                words.push(OsString::from_vec(word));
            }
            Frame::Run => return Ok(words),
            Frame::AwaitBoot => return Ok(["sh", "-c", AWAIT_BOOT].map(Into::into).into()),
            _ => {
                return Err(io::Error::new(
                    io::ErrorKind::InvalidData,
                    "the root sent no command",
                ));
            }
        }
    }
}

fn spawn(words: &[OsString]) -> Result<Child> {
    let (program, arguments) =
        (words.split_first()).ok_or(Error::invalid("the command is empty"))?;
    let mut command = Command::new(program);
    command.args(arguments).current_dir("/").process_group(0);
    (command.stdin(Stdio::piped()).stdout(Stdio::piped())).stderr(Stdio::piped());
    command
        .spawn()
        .context(|| format!("cannot run {program:?}"))
}

fn attend(mut child: Child, connection: File, root: Root) -> Result<()> {
    let group = Pid::from_raw(child.id() as i32);
    let served = connect(&mut child, connection, &root).inspect_err(|_| {
        let _ = killpg(group, Signal::SIGKILL);
    });
    let events = served.doing("start a thread")?;
    let ended = match events.recv() {
        Ok(Event::Ended(status)) if root.send(Frame::Exit(status)).is_ok() => {
            // Closing a socket that has input unread resets it, which could cut the output short.
            let _ = events.recv();
            return Ok(());
        }
        event => matches!(event, Ok(Event::Ended(_))),
    };
    for signal in [Signal::SIGTERM, Signal::SIGCONT] {
        let _ = killpg(group, signal);
    }
    if !ended {
        let _ = events.recv_timeout(GRACE);
    }
    let _ = killpg(group, Signal::SIGKILL);
    Ok(child.wait().map(drop)?)
}

/// Starts the threads that carry the command's streams.
fn connect(child: &mut Child, connection: File, root: &Root) -> io::Result<Receiver<Event>> {
    let pipes = (child.stdin.take(), child.stdout.take(), child.stderr.take());
    let (Some(input), Some(output), Some(errors)) = pipes else {
        unreachable!("all three are piped");
    };
    let ((tell, events), (queue, queued)) = (channel(), sync_channel(WINDOW));
    let (pid, also_tell) = (child.id(), tell.clone());
    let [for_input, for_output, for_errors] = [(); 3].map(|()| root.clone());
    let thread = thread::Builder::new;
    thread().spawn(move || give_input(queued, input, &for_input))?;
    let errors = thread().spawn(move || pass_on(errors, Frame::Errors, &for_errors))?;
    thread().spawn(move || {
        pass_on(output, Frame::Output, &for_output);
        let _ = errors.join();
        tell.send(Event::Ended(await_end(pid)))
    })?;
    thread().spawn(move || {
        listen(&connection, &queue);
        also_tell.send(Event::HungUp)
    })?;
    Ok(events)
}

/// Queues input until the root hangs up, or breaks the protocol. It never waits for the command.
fn listen(connection: &File, queue: &SyncSender<Vec<u8>>) {
    while let Ok(Frame::Input(data)) = Frame::read(connection)
        && queue.try_send(data).is_ok()
    {}
}

fn give_input(queued: Receiver<Vec<u8>>, mut input: ChildStdin, root: &Root) {
    for data in queued.iter() {
        if data.is_empty() || input.write_all(&data).is_err() {
            break;
        }
        let _ = root.send(Frame::Taken);
    }
    drop(input);
    // The command may have closed its input with more on the way, which is no fault of the root's.
    queued.iter().for_each(drop);
}

/// Reads on after a hang-up, so that SIGPIPE does not stop a command from cleaning up.
fn pass_on(mut pipe: impl Read, frame: fn(Vec<u8>) -> Frame, root: &Root) {
    while let Some(data) = chunk(&mut pipe).ok().filter(|data| !data.is_empty()) {
        let _ = root.send(frame(data));
    }
}

/// The status of a child, as a shell gives it. It is not reaped, so its ID cannot come to stand for
/// another process group.
fn await_end(pid: u32) -> u8 {
    // SAFETY: all zeros are a valid `siginfo_t`, which the call fills. nix's `waitid` would fail for
    // a child that a real-time signal has ended.
    let (code, status) = unsafe {
        let mut info: libc::siginfo_t = std::mem::zeroed();
        let flags = libc::WEXITED | libc::WNOWAIT;
        let _ = sys::retry(|| nix::Error::result(libc::waitid(libc::P_PID, pid, &mut info, flags)));
        (info.si_code, info.si_status())
    };
    match code {
        libc::CLD_EXITED => status as u8,
        _ => 128 + status as u8,
    }
}
