//! A session, as the crate gdbstub wants it. Hart N is thread N + 1, as gdb has no thread 0.

use std::mem::offset_of;

use gdbstub::common::{Signal, Tid};
use gdbstub::target::ext::auxv::{Auxv, AuxvOps};
use gdbstub::target::ext::base::BaseOps;
use gdbstub::target::ext::base::multithread::*;
use gdbstub::target::ext::breakpoints::{
    Breakpoints, BreakpointsOps, SwBreakpoint, SwBreakpointOps,
};
use gdbstub::target::ext::thread_extra_info::{ThreadExtraInfo, ThreadExtraInfoOps};
use gdbstub::target::{self, TargetError, TargetResult};
use khv_abi::MAX_GUEST_HARTS;
use khv_abi::pages::HeldHart;
use khv_client::{Error, Result};

use super::registers::{PC, REGISTERS, Riscv, Values, WRITABLE};
use super::session::{Plan, Session};
use super::view::View;
use crate::board::harts;

const AT_ENTRY: u64 = 9;

pub struct Target {
    pub session: Session,
    /// The harts that gdb has named for the next resumption.
    named: Plan,
    /// Whether the others are to stay held.
    locked: bool,
}

pub fn thread(hart: u32) -> Tid {
    Tid::MIN.saturating_add(hart as usize)
}

fn hart(thread: Tid) -> Option<u32> {
    u32::try_from(thread.get() - 1)
        .ok()
        .filter(|&it| it < MAX_GUEST_HARTS)
}

impl Target {
    pub fn new(session: Session) -> Self {
        Self {
            session,
            named: Plan {
                harts: 0,
                step: None,
            },
            locked: false,
        }
    }

    /// Works on a thread that is held. If that gives nothing, gdb gets an error.
    fn with<T>(
        &self,
        thread: Tid,
        work: impl FnOnce(&View<'_>, u32) -> Option<T>,
    ) -> TargetResult<T, Self> {
        let hart = hart(thread).filter(|it| self.session.harts >> it & 1 != 0);
        let done = self.session.view(|view| work(view, hart?));
        done.map_err(TargetError::Fatal)?
            .ok_or(TargetError::NonFatal)
    }
}

impl target::Target for Target {
    type Arch = Riscv;
    type Error = Error;

    fn base_ops(&mut self) -> BaseOps<'_, Riscv, Error> {
        BaseOps::MultiThread(self)
    }

    fn support_breakpoints(&mut self) -> Option<BreakpointsOps<'_, Self>> {
        Some(self)
    }

    fn support_auxv(&mut self) -> Option<AuxvOps<'_, Self>> {
        Some(self)
    }
}

fn values(view: &View<'_>, hart: u32) -> Vec<u64> {
    Vec::from_iter(
        REGISTERS
            .iter()
            .map(|it| it.offset.map_or(0, |at| view.word(hart, at))),
    )
}

impl MultiThreadBase for Target {
    fn read_registers(&mut self, into: &mut Values, thread: Tid) -> TargetResult<(), Self> {
        into.0 = self.with(thread, |view, hart| Some(values(view, hart)))?;
        Ok(())
    }

    fn write_registers(&mut self, Values(new): &Values, thread: Tid) -> TargetResult<(), Self> {
        self.with(thread, |view, hart| {
            let old = values(view, hart);
            if old[WRITABLE..] != new[WRITABLE..] {
                return None;
            }
            if old[PC] != new[PC] {
                view.set_word(hart, offset_of!(HeldHart, deliver), 0);
            }
            for (register, &value) in REGISTERS.iter().zip(new) {
                register
                    .offset
                    .iter()
                    .for_each(|&at| view.set_word(hart, at, value));
            }
            Some(())
        })
    }

    fn read_addrs(
        &mut self,
        address: u64,
        bytes: &mut [u8],
        thread: Tid,
    ) -> TargetResult<usize, Self> {
        self.with(thread, |view, hart| {
            Some(view.read(hart, address, bytes)).filter(|&it| it != 0)
        })
    }

    fn write_addrs(&mut self, address: u64, bytes: &[u8], thread: Tid) -> TargetResult<(), Self> {
        self.with(thread, |view, hart| {
            view.write(hart, address, bytes).then_some(())
        })
    }

    fn list_active_threads(&mut self, each: &mut dyn FnMut(Tid)) -> Result<()> {
        harts::ids(self.session.harts.into())
            .map(thread)
            .for_each(each);
        Ok(())
    }

    fn support_resume(&mut self) -> Option<MultiThreadResumeOps<'_, Self>> {
        Some(self)
    }

    fn support_thread_extra_info(&mut self) -> Option<ThreadExtraInfoOps<'_, Self>> {
        Some(self)
    }
}

impl MultiThreadResume for Target {
    fn resume(&mut self) -> Result<()> {
        let harts = if self.locked {
            self.named.harts
        } else {
            u32::MAX
        };
        if harts & self.session.harts == 0 && self.session.end()?.is_none() {
            return Err(Error::invalid("gdb resumes no thread that the guest has"));
        }
        self.session.resume(Plan {
            harts,
            ..self.named
        })
    }

    fn clear_resume_actions(&mut self) -> Result<()> {
        (self.named.harts, self.named.step, self.locked) = (0, None, false);
        Ok(())
    }

    // A guest has no signals, so those that gdb passes on are dropped.
    fn set_resume_action_continue(&mut self, thread: Tid, _: Option<Signal>) -> Result<()> {
        self.named.harts |= hart(thread).map_or(0, |it| 1 << it);
        Ok(())
    }

    fn support_single_step(&mut self) -> Option<MultiThreadSingleStepOps<'_, Self>> {
        Some(self)
    }

    fn support_scheduler_locking(&mut self) -> Option<MultiThreadSchedulerLockingOps<'_, Self>> {
        Some(self)
    }
}

impl MultiThreadSingleStep for Target {
    fn set_resume_action_step(&mut self, thread: Tid, signal: Option<Signal>) -> Result<()> {
        self.named.step = hart(thread);
        self.set_resume_action_continue(thread, signal)
    }
}

impl MultiThreadSchedulerLocking for Target {
    fn set_resume_action_scheduler_lock(&mut self) -> Result<()> {
        self.locked = true;
        Ok(())
    }
}

impl Breakpoints for Target {
    fn support_sw_breakpoint(&mut self) -> Option<SwBreakpointOps<'_, Self>> {
        Some(self)
    }
}

impl SwBreakpoint for Target {
    fn add_sw_breakpoint(&mut self, address: u64, _: usize) -> TargetResult<bool, Self> {
        self.session
            .add_breakpoint(address)
            .map_err(TargetError::Fatal)
    }

    fn remove_sw_breakpoint(&mut self, address: u64, _: usize) -> TargetResult<bool, Self> {
        Ok(self.session.remove_breakpoint(address))
    }
}

/// From the address of its entry, gdb tells where a position-independent program was loaded.
impl Auxv for Target {
    fn get_auxv(&self, offset: u64, length: usize, into: &mut [u8]) -> TargetResult<usize, Self> {
        let entry = self
            .session
            .loaded
            .iter()
            .filter(|it| !it.linux)
            .flat_map(|it| [AT_ENTRY, it.entry]);
        let bytes = entry.chain([0, 0]).flat_map(u64::to_le_bytes);
        Ok(fill(into, bytes.skip(offset as usize).take(length)))
    }
}

impl ThreadExtraInfo for Target {
    fn thread_extra_info(&self, thread: Tid, into: &mut [u8]) -> Result<usize> {
        Ok(fill(into, format!("hart {}", thread.get() - 1).bytes()))
    }
}

fn fill(into: &mut [u8], bytes: impl Iterator<Item = u8>) -> usize {
    into.iter_mut()
        .zip(bytes)
        .map(|(place, byte)| *place = byte)
        .count()
}
