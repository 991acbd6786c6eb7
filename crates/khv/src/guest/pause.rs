//! Pausing a guest: its harts wait in the firmware, and show their registers meanwhile.

use std::mem::offset_of;
use std::time::{Duration, Instant};

use khv_abi::ioctl::{self, Debugger, Held, Hold, MAP_HELD, Status};
use khv_abi::pages::{ACCESS_TAKEN_DEADLINE_MS, HartRecord, HeldHart};
use khv_abi::refusal::{REFUSED_DEBUGGED, REFUSED_STATE, Refusal};
use khv_abi::{FEATURE_DEBUGGING, MAX_GUEST_HARTS};
use khv_client::{Context, Error, ErrorKind, Result, State};
use khv_units::Time;

use super::ending::Hart;
use super::handle::Guest;
use crate::board::{Board, harts};
use crate::boot::Memory;

/// A hart that waits for a daemon finishes that first.
const PATIENCE: Duration = Duration::from_millis(ACCESS_TAKEN_DEADLINE_MS as u64 + 5000);
/// A hart that stops by itself meanwhile sends no news.
const LOOK_AGAIN: Duration = Duration::from_millis(50);

/// Refuses a guest that can never be paused on this board.
pub(super) fn check_pausable(board: &Board, status: &Status) -> Result<()> {
    if status.sealed != 0 {
        return Err(Error::new(
            ErrorKind::Sealed,
            "it is sealed, so it cannot be paused or debugged",
        )
        .remedy("run it with --seal-off to debug it"));
    }
    board.require(FEATURE_DEBUGGING)
}

/// The offset of a field of one hart's [`HeldHart`], in [`Guest::held_registers`].
pub(super) fn held_at(hart: u32, field: usize) -> usize {
    hart as usize * size_of::<HeldHart>() + field
}

impl Guest {
    /// Has every hart wait in the firmware, and returns once they do. The guest's clock goes on, but
    /// its watchdog waits too.
    pub fn pause(&self, board: &Board) -> Result<()> {
        let paused = self.check_unwatched(board).and_then(|()| {
            let held = self.hold_all().inspect_err(|_| drop(self.hold(0)))?;
            if held == 0 {
                Err(self.does_not_run()?)
            } else {
                Ok(())
            }
        });
        paused.context(|| format!("cannot pause guest {}", self.number()))
    }

    /// Lets a guest that is paused go on. One that is not is left as it is.
    pub fn resume(&self, board: &Board) -> Result<()> {
        let resumed = self.check_unwatched(board).and_then(|()| self.hold(0));
        resumed.context(|| format!("cannot resume guest {}", self.number()))
    }

    /// Whether any of its harts has been told to wait.
    pub fn is_paused(&self) -> bool {
        self.held().asked != 0
    }

    /// Refuses unless the guest runs, can be paused, and has no debugger.
    pub(super) fn check_unwatched(&self, board: &Board) -> Result<()> {
        let status = self.status()?;
        check_pausable(board, &status)?;
        if !State::of(&status).is_active() {
            return Err(self.does_not_run()?);
        }
        let reason = if self.held().debugged == 0 {
            0
        } else {
            REFUSED_DEBUGGED
        };
        khv_client::explain(Refusal { reason, detail: 0 }).map_or(Ok(()), Err)
    }

    pub(super) fn does_not_run(&self) -> Result<Error> {
        Ok(
            Error::new(ErrorKind::State, format!("it {}", self.state()?)).remedy(format!(
                "`khv start {} --wait` starts it paused",
                self.number()
            )),
        )
    }

    /// All zeros if it does not run, or cannot be paused.
    pub(super) fn held(&self) -> Held {
        let mut held = Held::default();
        ioctl::call(&self.0, &mut held).map_or(Held::default(), |()| held)
    }

    /// Tells these harts to wait, and lets the others go on. A guest that has stopped is left alone.
    pub(super) fn hold(&self, harts: u32) -> Result<()> {
        match self.ask(Hold {
            harts: harts.into(),
            ..Default::default()
        }) {
            Err(error) if error.refusal().reason != REFUSED_STATE => Err(error),
            _ => Ok(()),
        }
    }

    /// Waits until every hart is held, and gives them. There are none if the guest stops first.
    pub(super) fn hold_all(&self) -> Result<u32> {
        let began = Instant::now();
        // Reading the state first makes the node readable at the next change.
        while self.state()?.is_active() {
            let Held {
                asked,
                held,
                running,
                ..
            } = self.held();
            if asked != u32::MAX {
                self.hold(u32::MAX)?;
            } else if held == running && held != 0 {
                return Ok(held);
            } else if began.elapsed() > PATIENCE {
                let late = harts::list((running & !held).into());
                return Err(Error::new(
                    ErrorKind::TimedOut,
                    format!("its hart {late} has not paused after {}", Time(PATIENCE)),
                )
                .remedy(
                    "a VM guest may be waiting for its cluster's memory, as `dmesg` would say",
                ));
            }
            self.changed(Some(LOOK_AGAIN));
        }
        Ok(0)
    }

    /// Makes this handle the guest's debugger: when it is closed, the module puts each original
    /// back at its offset, and lets the guest go on.
    pub(super) fn watch_over(
        &self,
        catch_breaks: bool,
        originals: impl IntoIterator<Item = (u64, u16)>,
    ) -> Result<()> {
        let mut request = Debugger {
            catch_breaks: catch_breaks.into(),
            ..Default::default()
        };
        for (place, (offset, original)) in request.undo.iter_mut().zip(originals) {
            *place = offset << 16 | u64::from(original);
            request.count += 1;
        }
        self.ask(request).map(drop)
    }

    /// A [`HeldHart`] for each hart. Keep it only while the guest is pinned.
    pub(super) fn held_registers(&self) -> Result<Memory> {
        Memory::writable_at(self.file(), MAP_HELD, held_at(MAX_GUEST_HARTS, 0) as u64)
    }

    /// These harts, which are held.
    pub(super) fn held_harts(&self, held: u32) -> Result<Vec<Hart>> {
        let all = self.held_registers()?;
        let hart = |number| Hart {
            number,
            registers: std::array::from_fn(|it| {
                all.word(held_at(number, offset_of!(HartRecord, registers) + 8 * it))
            }),
            satp: all.word(held_at(number, offset_of!(HartRecord, satp))),
            fault: None,
        };
        Ok(harts::ids(held.into()).map(hart).collect())
    }
}

const _: () = assert!(offset_of!(HeldHart, record) == 0);
