//! One run of a guest under a debugger: its breakpoints, and letting it go on.
//!
//! Breakpoints are in the guest's memory only while it runs. Whenever one hart stops, all do.

use std::collections::{BTreeMap, BTreeSet};
use std::mem::offset_of;
use std::time::{Duration, Instant};

use khv_abi::ioctl::{BREAKPOINT, MAX_BREAKPOINTS, Status};
use khv_abi::pages::{HartRecord, HeldHart};
use khv_client::{Error, ErrorKind, Result, State};

use super::step::uses_sie;
use super::view::View;
use crate::board::harts;
use crate::boot::Memory;
use crate::boot::image::Loaded;
use crate::guest::handle::Guest;

/// Where Linux's image is linked.
const LINUX_BASE: u64 = 0xffff_ffff_8000_0000;
/// A hart that is still on its way after this must be waiting for an interrupt or another hart.
const ALONE_FOR: Duration = Duration::from_millis(300);

/// Why the guest has stopped.
#[derive(Clone, Copy, Debug)]
pub enum Halt {
    Breakpoint(u32),
    Stepped(u32),
    Ended(State),
}

/// What the debugger has asked the guest to do.
#[derive(Clone, Copy, Debug)]
pub struct Plan {
    /// The harts that may run.
    pub harts: u32,
    /// The one of them that is to stop after one instruction.
    pub step: Option<u32>,
}

/// A plan under way.
struct Run {
    plan: Plan,
    /// The offset at which the step ends.
    end: Option<u64>,
    /// Until then only this hart runs.
    alone: Option<(u32, Instant)>,
    /// The harts that have been let go.
    released: u32,
}

pub struct Session {
    pub guest: Guest,
    status: Status,
    pub loaded: Option<Loaded>,
    /// The harts that are held, while the guest is stopped.
    pub harts: u32,
    /// For each of the user's addresses, its offset in memory.
    breakpoints: BTreeMap<u64, u64>,
    /// What each breakpoint in memory has replaced, by its offset.
    planted: BTreeMap<u64, u16>,
    run: Option<Run>,
}

impl Session {
    /// Stops the guest. It goes on when the session is dropped, or its process dies.
    pub fn attach(guest: Guest, loaded: Option<Loaded>) -> Result<Self> {
        let status = guest.status()?;
        guest.watch_over(true, [])?;
        let harts = guest.hold_all()?;
        if harts == 0 {
            return Err(guest.does_not_run()?);
        }
        let (breakpoints, planted) = Default::default();
        Ok(Self {
            guest,
            status,
            loaded,
            harts,
            breakpoints,
            planted,
            run: None,
        })
    }

    /// Looks at the guest, unless its run is over.
    pub fn view<T>(&self, look: impl FnOnce(&View<'_>) -> T) -> Result<T> {
        let (_pinned, now) = self.guest.pin()?;
        if now.starts != self.status.starts {
            return Err(
                Error::new(ErrorKind::State, "the guest has been started again")
                    .remedy("attach again"),
            );
        }
        Ok(look(&View {
            status: &self.status,
            memory: Memory::writable(self.guest.file(), now.memory_size)?,
            held: self.guest.held_registers()?,
        }))
    }

    /// False if no hart has that address mapped, or there are too many.
    pub fn add_breakpoint(&mut self, address: u64) -> Result<bool> {
        let linux = self.loaded.as_ref().filter(|it| it.linux);
        let offset = self.view(|view| {
            let mut mapped =
                harts::ids(self.harts.into()).filter_map(|it| view.locate(it, address));
            // Linux's code is in memory before Linux has mapped it.
            let in_image =
                || view.offset(linux?.entry.checked_add(address.checked_sub(LINUX_BASE)?)?);
            let is_early = harts::ids(self.harts.into())
                .all(|it| view.word(it, offset_of!(HartRecord, satp)) == 0);
            mapped.next().or_else(|| in_image().filter(|_| is_early))
        })?;
        // Two are kept for a step.
        let offset =
            offset.filter(|it| it % 2 == 0 && self.breakpoints.len() < MAX_BREAKPOINTS - 2);
        self.breakpoints.extend(offset.map(|it| (address, it)));
        Ok(offset.is_some())
    }

    pub fn remove_breakpoint(&mut self, address: u64) -> bool {
        self.breakpoints.remove(&address).is_some()
    }

    /// Lets the guest go on. [`poll`](Self::poll) tells when it has stopped.
    pub fn resume(&mut self, plan: Plan) -> Result<()> {
        if self.end()?.is_some() {
            return Ok(());
        }
        let plan = Plan {
            step: plan.step.filter(|it| self.harts >> it & 1 != 0),
            ..plan
        };
        let only = plan
            .harts
            .is_power_of_two()
            .then(|| plan.harts.trailing_zeros());
        let end = self.view(|view| view.end_of_step(plan.step?))?;
        let alone = plan
            .step
            .or(only)
            .map(|hart| (hart, Instant::now() + ALONE_FOR));
        self.go_on(
            Run {
                plan,
                end,
                alone,
                released: 0,
            },
            0,
        )
    }

    /// The harts in `waiting` stay held.
    fn go_on(&mut self, mut run: Run, waiting: u32) -> Result<()> {
        let mut offsets = BTreeSet::from_iter(self.breakpoints.values().copied().chain(run.end));
        self.planted = self.view(|view| {
            // Interrupts are kept out of one instruction only, which is how gdb also gets past a
            // breakpoint. If it traps, the handler stops at once, and goes on with them.
            if let Some((hart, _)) = run.alone {
                let is_one = view
                    .end_of_step(hart)
                    .is_some_and(|it| offsets.contains(&it));
                let mute = is_one && !uses_sie(view.instruction(hart));
                view.set_word(hart, offset_of!(HeldHart, mute), mute.into());
                offsets.extend(view.trap_handler(hart).filter(|_| mute));
            }
            let planted = BTreeMap::from_iter(offsets.iter().map(|&it| (it, view.half(it))));
            // The module first, so that no breakpoint outlives this process.
            self.guest.watch_over(true, planted.clone())?;
            offsets.iter().for_each(|&it| view.set_half(it, BREAKPOINT));
            Ok::<_, Error>(planted)
        })??;
        run.released = run.alone.map_or(run.plan.harts, |(hart, _)| 1 << hart) & !waiting;
        self.guest.hold(!run.released)?;
        self.run = Some(run);
        Ok(())
    }

    /// Holds every hart, and gives each that has met one of our breakpoints, with its offset. A hart
    /// that has met an `ebreak` of the guest's own will take that trap when it goes on.
    fn stop(&mut self) -> Result<Vec<(u32, u64)>> {
        self.harts = self.guest.hold_all()?;
        let planted = std::mem::take(&mut self.planted);
        let ran = self.run.as_ref().map_or(0, |it| it.released) & self.harts;
        self.view(|view| {
            // The guest may have put other code there.
            let intact = planted
                .iter()
                .filter(|(at, _)| view.half(**at) == BREAKPOINT);
            intact.for_each(|(&at, &original)| view.set_half(at, original));
            let broke = harts::ids(ran.into())
                .filter(|&it| view.word(it, offset_of!(HeldHart, broke)) != 0);
            let ours = |hart| {
                let offset = view.locate(hart, view.word(hart, offset_of!(HartRecord, registers)));
                let offset = offset.filter(|it| planted.contains_key(it));
                view.set_word(hart, offset_of!(HeldHart, deliver), offset.is_none().into());
                Some((hart, offset?))
            };
            broke.filter_map(ours).collect()
        })
    }

    /// Stops the guest wherever it is, and gives its first hart. One that has just met a breakpoint
    /// meets that again.
    pub fn interrupt(&mut self) -> Result<u32> {
        self.stop()?;
        self.run = None;
        Ok(self.harts.trailing_zeros())
    }

    /// How the run has ended, if it has.
    pub fn end(&self) -> Result<Option<State>> {
        let now = self.guest.status()?;
        Ok(match State::of(&now) {
            State::Destroyed => Some(State::Destroyed),
            _ if now.starts != self.status.starts => {
                Some(State::Stopped(khv_client::Stopped::Reboot))
            }
            state => Some(state).filter(|it| !it.is_active()),
        })
    }

    /// Tells why the guest has stopped, if it has. The guest's node is readable when that may be so.
    pub fn poll(&mut self) -> Result<Option<Halt>> {
        if let Some(state) = self.end()? {
            return Ok(Some(Halt::Ended(state)));
        }
        let is_late = |run: &Run| run.alone.is_some_and(|(_, until)| Instant::now() > until);
        let late = self.run.as_ref().is_some_and(is_late);
        if self.guest.held().asked != u32::MAX && !late {
            return Ok(None);
        }
        let hits = match (self.stop(), self.end()?) {
            (_, Some(state)) => return Ok(Some(Halt::Ended(state))),
            (hits, None) => hits?,
        };
        let Some(mut run) = self.run.take() else {
            return Ok(None);
        };
        let is_users = |offset| self.breakpoints.values().any(|&it| it == offset);
        if let Some(&(hart, _)) = hits
            .iter()
            .find(|&&(hart, at)| (Some(hart), Some(at)) == (run.plan.step, run.end))
        {
            return Ok(Some(Halt::Stepped(hart)));
        } else if let Some(&(hart, _)) = hits.iter().find(|it| is_users(it.1)) {
            return Ok(Some(Halt::Breakpoint(hart)));
        }
        // Other harts that have come to the end of the step wait there for it.
        let waiting = hits
            .iter()
            .filter(|it| Some(it.1) == run.end)
            .fold(0, |all, (hart, _)| all | 1 << hart);
        run.alone = None;
        self.go_on(run, waiting).map(|()| None)
    }
}
