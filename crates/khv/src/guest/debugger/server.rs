//! The socket that gdb connects to, and the loop that waits for gdb and the guest together.

use std::fs::{self, DirBuilder};
use std::os::fd::AsFd;
use std::os::unix::fs::{DirBuilderExt, FileTypeExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::time::Duration;

use gdbstub::common::Signal;
use gdbstub::conn::{Connection as _, ConnectionExt};
use gdbstub::stub::run_blocking::{BlockingEventLoop, Event, WaitForStopReasonError as Failure};
use gdbstub::stub::{DisconnectReason, GdbStub, MultiThreadStopReason as Reason};
use khv_client::{Context, Error, ErrorKind, Result, State, Stopped, paths, sys};
use nix::poll::{PollFd, PollFlags};
use nix::sys::stat::{Mode, umask};

use super::connection::Connection;
use super::session::{Halt, Session};
use super::target::{Target, thread};
use crate::board::Board;
use crate::guest::handle::Guest;

/// How often a session gets to see that a step has become late.
const LOOK_AGAIN: Duration = Duration::from_millis(100);

/// Serves one gdb. From its making until it is dropped, the guest can have no other debugger.
pub struct Server {
    guest: Guest,
    listener: Listener,
}

struct Listener(UnixListener, PathBuf);

impl Drop for Listener {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.1);
    }
}

fn listen(path: &Path) -> Result<Listener> {
    paths::check_socket(path, 0)?;
    let is_socket = path
        .symlink_metadata()
        .is_ok_and(|it| it.file_type().is_socket());
    if is_socket && UnixStream::connect(path).is_err() {
        fs::remove_file(path)?;
    }
    // Whoever connects has all of the guest.
    let usual = umask(Mode::from_bits_truncate(0o177));
    let bound = UnixListener::bind(path);
    umask(usual);
    Ok(Listener(bound?, path.into()))
}

impl Server {
    /// Listens at `socket`, or at the guest's own. The guest goes on until gdb connects.
    pub fn listen(board: &Board, guest: Guest, socket: Option<PathBuf>) -> Result<Self> {
        // Before the socket is touched, which may be another debugger's.
        guest.check_unwatched(board)?;
        let usual = paths::debugger_socket(guest.number());
        if socket.is_none() {
            fs::create_dir_all(paths::RUN_DIR)?;
            DirBuilder::new()
                .recursive(true)
                .mode(0o700)
                .create(paths::folder(&usual))?;
        }
        let path = socket.unwrap_or(usual);
        let listener = listen(&path).context(|| format!("cannot listen at {}", path.display()))?;
        // Last, as from here on a failure would end a pause.
        guest.watch_over(false, [])?;
        Ok(Self { guest, listener })
    }

    /// Where it listens.
    pub fn socket(&self) -> &Path {
        &self.listener.1
    }

    /// Serves the first connection. Gives the guest's state if its run has ended meanwhile.
    pub fn serve(self, board: &Board) -> Result<Option<State>> {
        let Self { guest, listener } = self;
        loop {
            if guest.state()? == State::Destroyed {
                return Err(guest.gone());
            }
            let mut files =
                [listener.0.as_fd(), guest.as_fd()].map(|it| PollFd::new(it, PollFlags::POLLIN));
            sys::poll(&mut files, None)?;
            if !sys::happened(&files[0]).is_empty() {
                break;
            }
        }
        let connection = Connection::new(listener.0.accept()?.0)?;
        drop(listener);

        let loaded = board.record(guest.number()).ok().and_then(|it| it.loaded);
        let mut target = Target::new(Session::attach(guest, loaded)?);
        match GdbStub::new(connection).run_blocking::<Waiting>(&mut target) {
            Ok(DisconnectReason::Kill) if target.session.end()?.is_none() => {
                target.session.guest.force_stop(board)?
            }
            Err(error) if error.is_target_error() && target.session.end()?.is_none() => {
                return error.into_target_error().map_or(Ok(None), Err);
            }
            // A gdb that has died has detached.
            Err(error) if !error.is_connection_error() && !error.is_target_error() => {
                return Err(Error::new(
                    ErrorKind::Invalid,
                    format!("cannot follow what gdb has sent: {error}"),
                )
                .remedy("connect gdb-multiarch, with `target remote`"));
            }
            _ => {}
        }
        target.session.end()
    }
}

fn reason(halt: Halt) -> Reason<u64> {
    match halt {
        Halt::Breakpoint(hart) => Reason::SwBreak(thread(hart)),
        Halt::Stepped(hart) => Reason::SignalWithThread {
            tid: thread(hart),
            signal: Signal::SIGTRAP,
        },
        Halt::Ended(State::Stopped(Stopped::PowerOff | Stopped::Reboot)) => Reason::Exited(0),
        Halt::Ended(State::Stopped(Stopped::Crash)) => Reason::Terminated(Signal::SIGABRT),
        Halt::Ended(_) => Reason::Terminated(Signal::SIGKILL),
    }
}

enum Waiting {}

impl BlockingEventLoop for Waiting {
    type Target = Target;
    type Connection = Connection;
    type StopReason = Reason<u64>;

    fn wait_for_stop_reason(
        target: &mut Target,
        gdb: &mut Connection,
    ) -> Result<Event<Reason<u64>>, Failure<Error, std::io::Error>> {
        gdb.flush().map_err(Failure::Connection)?;
        while gdb.input.buffer().is_empty() {
            if let Some(halt) = target.session.poll().map_err(Failure::Target)? {
                return Ok(Event::TargetStopped(reason(halt)));
            }
            let files = [gdb.input.get_ref().as_fd(), target.session.guest.as_fd()];
            let mut files = files.map(|it| PollFd::new(it, PollFlags::POLLIN));
            sys::poll(&mut files, Some(LOOK_AGAIN)).map_err(|it| Failure::Connection(it.into()))?;
            if !sys::happened(&files[0]).is_empty() {
                break;
            }
        }
        gdb.read()
            .map(Event::IncomingData)
            .map_err(Failure::Connection)
    }

    fn on_interrupt(target: &mut Target) -> Result<Option<Reason<u64>>> {
        let session = &mut target.session;
        Ok(Some(match (session.interrupt(), session.end()?) {
            (_, Some(state)) => reason(Halt::Ended(state)),
            (hart, None) => Reason::SignalWithThread {
                tid: thread(hart?),
                signal: Signal::SIGINT,
            },
        }))
    }
}
