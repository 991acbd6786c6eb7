//! Supervises a guest: its daemons, its reboots and crashes, and its end.

mod daemon;

use std::thread::{self, Scope};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags};

use self::daemon::Daemon;
pub use self::daemon::find_program;
use crate::config::Config;
use crate::signals::Signals;
use crate::{Board, Guest, Policy, Result, State, Stopped, note, sys};

/// The pause before a restart: none after a healthy run, and longer after each short one.
#[derive(Default)]
struct BackOff(Duration);

impl BackOff {
    const HEALTHY: Duration = Duration::from_secs(10);
    const LONGEST: Duration = Duration::from_secs(5);
    /// For a daemon that refuses to start: someone has to act first, and each try prints the cause.
    const LONGEST_AFTER_REFUSAL: Duration = Duration::from_secs(30);

    fn after_refusal(&mut self) -> Duration {
        let pause = self.0.max(Duration::from_millis(500));
        self.0 = (pause * 2).min(Self::LONGEST_AFTER_REFUSAL);
        pause
    }

    fn after(&mut self, run: Duration) -> Duration {
        let pause = if run >= Self::HEALTHY {
            Duration::ZERO
        } else {
            self.0.min(Self::LONGEST)
        };
        self.0 = (pause * 2).clamp(Duration::from_millis(100), Self::LONGEST);
        pause
    }
}

/// How a supervised guest ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct End {
    /// Its last state.
    pub state: State,
    /// A signal asked for the end.
    pub asked: bool,
    /// Its policy says to keep it.
    pub keep: bool,
}

struct Supervisor<'a> {
    board: &'a Board,
    guest: &'a Guest,
    config: &'a Config,
    title: String,
    daemons: Vec<Daemon>,
    /// When the guest is to be started, once its daemons are ready.
    start_at: Option<Instant>,
    started: Instant,
    back_off: BackOff,
    asked: bool,
}

/// Starts a created guest and its daemons, and returns once the guest has stopped for good and the
/// daemons have ended. The first of the signals `ending` asks the guest to stop; the next forces it.
pub fn supervise(board: &Board, guest: &Guest, config: &Config, ending: &Signals) -> Result<End> {
    let daemons = config
        .devices
        .iter()
        .map(|device| Daemon::new(device, guest.number()));
    let mut supervisor = Supervisor {
        board,
        guest,
        config,
        title: board.title(guest.number()),
        daemons: daemons.collect::<Result<_>>()?,
        start_at: Some(Instant::now()),
        started: Instant::now(),
        back_off: BackOff::default(),
        asked: false,
    };
    let end = thread::scope(|scope| supervisor.run(scope, ending));
    supervisor.daemons.iter_mut().for_each(Daemon::dismiss);
    // Any step can fail because `khv destroy` came first, and that is an end like any other.
    end.or_else(|error| match guest.state() {
        Ok(state @ State::Destroyed) => Ok(End {
            state,
            asked: supervisor.asked,
            keep: false,
        }),
        _ => Err(error),
    })
}

impl<'a> Supervisor<'a> {
    fn run<'s>(&mut self, scope: &'s Scope<'s, '_>, ending: &Signals) -> Result<End>
    where
        'a: 's,
    {
        let children = Signals::catch(&[libc::SIGCHLD])?;
        loop {
            children.take();
            if ending.take() {
                self.stop(scope)?;
            }
            // A destroyed guest's daemons end as they should.
            let exists = || {
                self.guest
                    .state()
                    .is_ok_and(|state| state != State::Destroyed)
            };
            self.daemons
                .iter_mut()
                .try_for_each(|daemon| daemon.tend(exists))?;
            if let Some(end) = self.tend_guest()? {
                return Ok(end);
            }

            let start = self
                .start_at
                .filter(|_| self.daemons.iter().all(Daemon::is_ready));
            let deadline = self
                .daemons
                .iter()
                .filter_map(Daemon::deadline)
                .chain(start)
                .min();
            let mut fds: Vec<_> = self
                .daemons
                .iter()
                .map(|it| PollFd::new(it, PollFlags::IN))
                .collect();
            fds.extend([ending, &children].map(|signals| PollFd::new(signals, PollFlags::IN)));
            fds.push(PollFd::new(self.guest, PollFlags::IN));
            sys::poll(
                &mut fds,
                deadline.map(|at| at.saturating_duration_since(Instant::now())),
            )?;
        }
    }

    fn stop<'s>(&mut self, scope: &'s Scope<'s, '_>) -> Result<()>
    where
        'a: 's,
    {
        if !self.guest.state()?.is_active() {
            self.asked = true;
        } else if self.asked {
            self.guest.force_stop(self.board)?;
        } else {
            self.asked = true;
            note(format!(
                "asking {} to power off; interrupt again to force it",
                self.title
            ));
            // The guest needs its daemons until the end, so this thread goes on tending them.
            let (board, timeout, title) =
                (self.board, self.config.stop_timeout, self.title.clone());
            let guest = self.guest.reopen()?;
            scope.spawn(move || match guest.stop(board, timeout) {
                Ok(None) => {}
                Ok(Some(forced)) => note(format!("{title} {forced}")),
                Err(error) => note(error),
            });
        }
        Ok(())
    }

    fn tend_guest(&mut self) -> Result<Option<End>> {
        let state = self.guest.state()?;
        let policy = match state {
            State::Stopped(Stopped::Reboot) => self.config.spec.on_reboot,
            State::Stopped(Stopped::Crash) => self.config.spec.on_crash,
            _ => Policy::Stop,
        };
        let end = End {
            state,
            asked: self.asked,
            keep: policy == Policy::Keep,
        };
        match self.start_at {
            _ if state.is_active() => self.start_at = None,
            _ if self.asked || state == State::Destroyed => return Ok(Some(end)),
            Some(at) if at <= Instant::now() && self.daemons.iter().all(Daemon::is_ready) => {
                // A daemon reports that it is ready a moment before its slot does.
                self.guest.await_daemons(self.board)?;
                self.guest.start(self.board)?;
                (self.start_at, self.started) = (None, Instant::now());
                khv_daemon::notify_ready();
            }
            Some(_) => {}
            None if policy == Policy::Restart => {
                note(format!("{} {state}; starting it again", self.title));
                self.daemons.iter_mut().for_each(Daemon::hasten);
                self.start_at = Some(Instant::now() + self.back_off.after(self.started.elapsed()));
            }
            None => return Ok(Some(end)),
        }
        Ok(None)
    }
}
