//! Where a stopped guest's harts were, and a report of that in words.

use std::mem::offset_of;
use std::ops::Range;

use khv_abi::MAX_GUEST_HARTS;
use khv_abi::ioctl::{MAP_HARTS, Status};
use khv_abi::pages::{GuestPage, HART_ENDED, HartRecord};
use khv_client::{Result, State, Stopped};

use super::handle::Guest;
use crate::board::Board;
use crate::boot::Memory;

/// One hart, as it left the guest.
#[derive(Clone, Copy, Debug, Default)]
pub struct Hart {
    /// The guest's number for it.
    pub number: u32,
    /// `pc`, then `x1` to `x31`. After a fault, `pc` is that of the faulting instruction.
    pub registers: [u64; 32],
    /// Its page table, and the kind of that.
    pub satp: u64,
    /// `scause` and `stval`, if it took a trap for which it had no handler.
    pub fault: Option<(u64, u64)>,
}

impl Guest {
    /// The harts that ran when the guest stopped, and first the one that stopped it.
    pub(super) fn last_harts(&self, status: &Status) -> Result<Vec<Hart>> {
        const SIZE: usize = size_of::<HartRecord>();

        let (State::Stopped(reason), 0) = (State::of(status), status.sealed) else {
            return Ok(Vec::new());
        };
        let page = self.page()?;
        if page.word(offset_of!(GuestPage, features)) & khv_abi::FEATURE_TRAITS == 0 {
            // Such firmware keeps one hart's, which in a VM guest may be the hypervisor's.
            let hart = Hart {
                registers: std::array::from_fn(|it| {
                    page.word(offset_of!(GuestPage, last_registers) + 8 * it)
                }),
                satp: page.word(offset_of!(GuestPage, last_satp)),
                ..Hart::default()
            };
            return Ok(Vec::from_iter((status.cluster == 0).then_some(hart)));
        }
        let records = Memory::read_only(
            self.file(),
            MAP_HARTS,
            u64::from(MAX_GUEST_HARTS) * SIZE as u64,
        )?;
        let mut harts = Vec::new();
        for number in 0..MAX_GUEST_HARTS {
            let word = |offset| records.word(number as usize * SIZE + offset);
            let mut hart = Hart {
                number,
                registers: std::array::from_fn(|it| {
                    word(offset_of!(HartRecord, registers) + 8 * it)
                }),
                satp: word(offset_of!(HartRecord, satp)),
                fault: None,
            };
            match word(offset_of!(HartRecord, role)) {
                0 => {}
                HART_ENDED => {
                    if reason == Stopped::Crash
                        && hart.registers[0] == word(offset_of!(HartRecord, stvec)) & !3
                    {
                        hart.registers[0] = word(offset_of!(HartRecord, sepc));
                        hart.fault = Some((
                            word(offset_of!(HartRecord, scause)),
                            word(offset_of!(HartRecord, stval)),
                        ));
                    }
                    harts.insert(0, hart);
                }
                _ => harts.push(hart),
            }
        }
        Ok(harts)
    }

    /// Lines that tell of the fault that has stopped the guest, or where each hart was when it was
    /// stopped by force or by its watchdog. There are none in any other state, or for a sealed guest.
    pub fn ending(&self, board: &Board) -> Result<Vec<String>> {
        let (_pinned, status) = self.pin()?;
        let loaded = board.record(self.number()).ok().and_then(|it| it.loaded);
        let image = loaded.map(|it| it.image).unwrap_or_default();
        let how = match State::of(&status) {
            State::Stopped(Stopped::Forced) => Some("by force"),
            _ => {
                (self.page()?.word(offset_of!(GuestPage, bitten)) != 0).then_some("by the watchdog")
            }
        };
        let line = |hart: &Hart| {
            let [pc, ra] = [0, 1].map(|index| locate(hart.registers[index], &image));
            match hart.fault {
                Some((cause, value)) => Some(format!(
                    "hart {} {} at pc {pc}, with ra {ra}",
                    hart.number,
                    in_words(cause, value)
                )),
                None => how.map(|how| {
                    format!(
                        "hart {} was stopped {how} at pc {pc}, with ra {ra}",
                        hart.number
                    )
                }),
            }
        };
        Ok(self.last_harts(&status)?.iter().filter_map(line).collect())
    }
}

fn locate(address: u64, image: &Range<u64>) -> String {
    match image.contains(&address) {
        true => format!("{address:#x} (image offset {:#x})", address - image.start),
        false => format!("{address:#x}"),
    }
}

/// Completes "hart 0 ...". The causes are those of the privileged specification.
fn in_words(cause: u64, value: u64) -> String {
    let what = match cause {
        0 => "a misaligned instruction fetch from",
        1 => "an instruction access fault on",
        2 => return format!("took an illegal instruction ({value:#x})"),
        3 => return "took a breakpoint".into(),
        4 => "a misaligned load from",
        5 => "a load access fault on",
        6 => "a misaligned store to",
        7 => "a store access fault on",
        8 => return "took a system call from user mode".into(),
        12 => "an instruction page fault on",
        13 => "a load page fault on",
        15 => "a store page fault on",
        0x8000_0000_0000_0001 => return "took a software interrupt".into(),
        0x8000_0000_0000_0005 => return "took a timer interrupt".into(),
        0x8000_0000_0000_0009 => return "took an external interrupt".into(),
        _ => return format!("took a trap with the cause {cause:#x}"),
    };
    format!("took {what} address {value:#x}")
}
