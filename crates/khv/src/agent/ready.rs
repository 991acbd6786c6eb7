//! `khv wait --ready`: following a guest from before its start, and through reboots, until it is up.

use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use khv_client::{Context, Error, GuestRef, Result, State, Stopped, paths};
use khv_exec::{Agent, PORT};

use super::reach::{INSTALL, PAUSE, check_device};
use crate::board::Board;
use crate::guest::{Guest, Policy};

/// With no timeout, how long a guest may take to be created. Its name may be misspelt.
const CREATION: Duration = Duration::from_secs(15);
/// A call waits in khv-vsock until the guest has a driver.
const CALL: Duration = Duration::from_secs(30);
/// How long a guest may be silent before the user is told what could be wrong.
const SILENCE: Duration = Duration::from_secs(60);
const LOOK_INTERVAL: Duration = Duration::from_millis(100);

/// How a wait has ended.
#[derive(Debug)]
pub enum Readiness {
    /// The guest has booted.
    Ready,
    /// The guest with this number and title has stopped, and is not about to boot again.
    Stopped(u32, String, State),
    /// The time is up. The error says how far the guest has come.
    TimedOut(Error),
}

/// Asks one guest's agent again and again, for as long as this exists.
struct Asker {
    thread: JoinHandle<Result<()>>,
    /// Set once an agent has answered. The thread ends when it is the last to hold this.
    answered: Arc<std::sync::OnceLock<()>>,
}

impl Asker {
    fn start(guest: u32) -> Result<Self> {
        let answered = Arc::new(std::sync::OnceLock::new());
        let (path, shared) = (paths::privileged_vsock(guest), answered.clone());
        let thread = thread::Builder::new().spawn(move || {
            while Arc::strong_count(&shared) > 1 {
                if let Some(agent) = Agent::call(&path, PORT, CALL)? {
                    let _ = shared.set(());
                    if agent.await_boot()? {
                        break;
                    }
                }
                thread::sleep(PAUSE);
            }
            Ok(())
        })?;
        Ok(Self { thread, answered })
    }
}

/// Waits until a guest's agent says that its boot is over. `note` is told if it is silent for long.
pub fn await_ready(
    board: &Board,
    wanted: &GuestRef,
    timeout: Option<Duration>,
    note: fn(String),
) -> Result<Readiness> {
    let began = Instant::now();
    let is_late = || timeout.is_some_and(|timeout| began.elapsed() >= timeout);
    loop {
        let guest = match await_creation(board, wanted, timeout.is_some(), is_late)? {
            Ok(guest) => guest,
            Err(error) if is_late() => return Ok(Readiness::TimedOut(error)),
            Err(error) => return Err(error),
        };
        let title = board.title(guest.number());
        let outcome = follow(board, &guest, &title, is_late, note);
        if let Some(outcome) = outcome.context(|| format!("{title} cannot become ready"))? {
            return Ok(outcome);
        }
    }
}

/// The guest, or why there is none. `khv run` may have been started only a moment ago.
fn await_creation(
    board: &Board,
    wanted: &GuestRef,
    is_timed: bool,
    is_late: impl Fn() -> bool,
) -> Result<Result<Guest>> {
    let began = Instant::now();
    loop {
        match board.find(wanted)? {
            Some(guest) if guest.state()? != State::Creating => return Ok(Ok(guest)),
            _ if is_late() || (!is_timed && began.elapsed() > CREATION) => {
                return Ok(board.guest(wanted));
            }
            _ => thread::sleep(LOOK_INTERVAL),
        }
    }
}

/// Gives nothing if the guest is destroyed during a reboot, as its supervisor does to make it anew.
fn follow(
    board: &Board,
    guest: &Guest,
    title: &str,
    is_late: impl Fn() -> bool,
    note: fn(String),
) -> Result<Option<Readiness>> {
    let (number, mut asker) = (guest.number(), None::<Asker>);
    // The run that is being followed, and since when.
    let (mut run, mut since, mut has_noted) = (0, Instant::now(), false);
    let mut rebooting = None::<Instant>;
    loop {
        let status = guest.status()?;
        let state = State::of(&status);
        match state {
            State::Creating | State::Created => {}
            State::Running | State::Stopping if run != status.starts => {
                check_device(board, guest)?;
                (run, since, rebooting) = (status.starts, Instant::now(), None);
                asker = Some(Asker::start(number)?);
            }
            State::Running | State::Stopping => {}
            State::Stopped(Stopped::Reboot) if will_restart(board, number) => {
                rebooting = Some(Instant::now());
            }
            // To make it anew, its supervisor first stops listening, and then destroys it.
            State::Stopped(Stopped::Reboot)
                if rebooting.is_some_and(|it| it.elapsed() < CREATION) => {}
            State::Destroyed if rebooting.is_some() => return Ok(None),
            _ => return Ok(Some(Readiness::Stopped(number, title.into(), state))),
        }
        asker.take_if(|_| !state.is_active());
        if let Some(Asker { thread, .. }) = asker.take_if(|it| it.thread.is_finished()) {
            let asked = thread
                .join()
                .unwrap_or_else(|it| std::panic::resume_unwind(it));
            return asked.map(|()| Some(Readiness::Ready));
        }

        let is_silent = asker.as_ref().is_some_and(|it| it.answered.get().is_none());
        if is_late() {
            return Ok(Some(Readiness::TimedOut(late(
                number, title, state, is_silent,
            ))));
        }
        if is_silent && since.elapsed() > SILENCE && !std::mem::replace(&mut has_noted, true) {
            note(format!(
                "no agent of {title} has answered yet; if none is there, {INSTALL}"
            ));
        }
        guest.changed(Some(LOOK_INTERVAL));
    }
}

fn will_restart(board: &Board, guest: u32) -> bool {
    board
        .record(guest)
        .is_ok_and(|it| it.on_reboot == Policy::Restart)
        && UnixStream::connect(paths::supervisor_socket(guest)).is_ok()
}

fn late(number: u32, title: &str, state: State, is_silent: bool) -> Error {
    let error = |why: &str| {
        let problem = format!("{title} is not ready in time: {why}");
        Error::new(khv_client::ErrorKind::TimedOut, problem)
    };
    match state.is_active() {
        true if is_silent => error("no agent answers").remedy(format!(
            "`khv logs {number}` shows its boot; if that is over, {INSTALL}"
        )),
        true => error("its boot is not over").remedy(format!(
            "`khv exec {number} -- systemctl list-jobs` shows what it waits for"
        )),
        false => error(&format!("it {state}")),
    }
}
