//! Stopping, changing and destroying a guest.
//!
//! Each step ends in one ioctl that the module carries out whole or not at all, so a command can be
//! killed at any point.

use std::time::{Duration, Instant};

use khv_abi::ioctl::{Destroy, Resize, STOP_FLAG_FORCE, Stop};
use khv_client::{Context, Result, Slot, State, paths, sys};
use khv_units::Time;
use nix::poll::PollFlags;

use super::handle::Guest;
use super::spec::{Spec, check_limits};
use crate::board::{Board, Lock};

/// How long daemons get to leave after a destroy.
const DAEMON_PATIENCE: Duration = Duration::from_secs(15);
/// A guest that listens to its power button claims the interrupt well within this.
const BUTTON_PATIENCE: Duration = Duration::from_secs(2);

/// Why [`Guest::stop`] had to use force.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Forced {
    /// The guest has no driver for the power button.
    Deaf,
    /// It was still running after this long.
    TimedOut(Duration),
}

/// Completes "guest 1 ...".
impl std::fmt::Display for Forced {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Deaf => f.write_str("does not listen to its power button")?,
            Self::TimedOut(time) => write!(f, "did not power off within {}", Time(*time))?,
        }
        f.write_str(", and was stopped by force")
    }
}

impl Guest {
    fn failed(&self, verb: &str) -> impl FnOnce() -> String {
        move || format!("cannot {verb} guest {}", self.number())
    }

    /// Asks to stop, with these `STOP_FLAG`s. Given `run`, a later run is left alone. It takes no
    /// lock, so that no other command can hold a stop up.
    fn request_stop(&self, board: &Board, flags: u32, run: Option<u64>) -> Result<()> {
        let status = self.status()?;
        if !State::of(&status).is_active() || run.is_some_and(|run| run != status.starts) {
            return Ok(());
        }
        let request = Stop {
            guest: self.number(),
            flags,
            ..Default::default()
        };
        board.ask(request).map(drop).context(self.failed("stop"))
    }

    /// Takes the guest's harts away at once.
    pub fn force_stop(&self, board: &Board) -> Result<()> {
        self.request_stop(board, STOP_FLAG_FORCE, None)
    }

    /// Presses the power button, and forces the guest if it has not stopped after `timeout`.
    pub fn stop(&self, board: &Board, timeout: Duration) -> Result<Option<Forced>> {
        let status = self.status()?;
        if !State::of(&status).is_active() {
            return Ok(None);
        }
        let traps = self.counters(board)?.traps;
        self.request_stop(board, 0, Some(status.starts))?;
        // Else it could not hear the button.
        if self.is_paused() {
            self.hold(0)?;
        }

        // A sealed guest cannot be forced, so there is nothing to gain by giving up on it early.
        let first = if status.sealed == 0 {
            timeout.min(BUTTON_PATIENCE)
        } else {
            timeout
        };
        if !self.wait(Some(first))?.is_active() {
            return Ok(None);
        }
        // Claiming an interrupt is a trap. Without one, nothing in the guest has heard the button.
        let outcome = if first < timeout && self.counters(board)?.traps == traps {
            Forced::Deaf
        } else if self.wait(Some(timeout - first))?.is_active() {
            Forced::TimedOut(timeout)
        } else {
            return Ok(None);
        };
        self.request_stop(board, STOP_FLAG_FORCE, Some(status.starts))?;
        Ok(Some(outcome))
    }

    /// Changes the guest's minimum and maximum of harts. One that is not given moves only as far as
    /// the other pushes it.
    pub fn resize(&self, board: &Board, min: Option<u32>, max: Option<u32>) -> Result<()> {
        let resize = || {
            let (_lock, status) = self.lock()?;
            let min_harts = min.unwrap_or(status.min_harts.min(max.unwrap_or(u32::MAX)));
            let max_harts = max.unwrap_or(status.max_harts.max(min_harts));
            check_limits(min_harts, max_harts)?;
            board.ask(Resize {
                guest: self.number(),
                min_harts,
                max_harts,
                ..Default::default()
            })
        };
        resize().map(drop).context(self.failed("resize"))
    }

    /// Records what the guest boots from its next start on, its watchdog, and its policies.
    pub(crate) fn amend(&self, board: &Board, spec: &Spec) -> Result<()> {
        let (_lock, mut record) = (self.lock()?, board.record(self.number())?);
        let boot = spec.boot.absolute()?;
        record.loaded = record.loaded.filter(|_| boot == record.boot);
        (record.boot, record.on_reboot, record.on_crash) = (boot, spec.on_reboot, spec.on_crash);
        record.watchdog = spec.watchdog;
        board.store(self.number(), &record)
    }

    /// Stops the guest by force, gives back its harts and memory, and waits for its daemons to end.
    /// Gives those that have not; its memory returns to the pool when they do.
    pub fn destroy(self, board: &Board) -> Result<Vec<u32>> {
        let (lock, status) = self.lock().context(self.failed("destroy"))?;
        let pids = Slot::all(&status).into_iter().filter_map(|slot| slot.pid);
        let others = pids.filter(|&pid| pid != std::process::id());
        let mut daemons: Vec<_> = others
            .filter_map(|pid| Some((pid, sys::pidfd(pid)?)))
            .collect();

        // No new guest can take the number until its link is gone. Should this command die before
        // that, the link leads nowhere, and the next guest with that number or name removes it.
        let names = Lock::exclusive(board.file())?;
        let request = Destroy {
            guest: self.number(),
            ..Default::default()
        };
        board.ask(request).context(self.failed("destroy"))?;
        paths::link_name(self.number(), None)?;
        drop((names, lock));
        drop(self);

        // Whoever comes next expects their disks unlocked.
        let deadline = Instant::now() + DAEMON_PATIENCE;
        daemons.retain(|(_, process)| {
            let left = deadline.saturating_duration_since(Instant::now());
            sys::poll_one(process, PollFlags::POLLIN, Some(left)).is_empty()
        });
        Ok(daemons.into_iter().map(|(pid, _)| pid).collect())
    }
}
