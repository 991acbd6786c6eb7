//! The page table that catches a stack's overflow. S-mode has no PMP of its own to do that.
//!
//! It maps every address to itself, so that a pointer is still what a device or the firmware needs,
//! and a stray access still meets the PMP. Only the guards are left out, and the code is read-only.
//! The format is Sv39's (RISC-V privileged specification, "Sv39: Page-Based 39-bit Virtual-Memory
//! System"), which every hart with translation has.

use core::arch::asm;
use core::ops::Range;

use super::home::PAGE;
use crate::Machine;

const SATP_SV39: usize = 8 << 60;
/// The lower half of Sv39's addresses. The upper half's are not their own physical addresses.
const REACH: usize = 1 << 38;
/// Each level's entries map 2 to the power of this many bytes.
const SHIFTS: [usize; 3] = [30, 21, 12];

const VALID: usize = 1 << 0;
const READ: usize = 1 << 1;
const WRITE: usize = 1 << 2;
const EXECUTE: usize = 1 << 3;
/// Set from the start, as some harts fault instead of setting them.
const ACCESSED_AND_DIRTY: usize = 3 << 6;
const CODE: usize = VALID | READ | EXECUTE | ACCESSED_AND_DIRTY;
const ANYTHING: usize = CODE | WRITE;

/// Why this guest cannot have the table.
pub fn obstacle(machine: &Machine) -> Option<&'static str> {
    let fdt = machine.fdt();
    let mmu = fdt.cpus().next().and_then(|cpu| cpu.property("mmu-type"));
    if !mmu.is_some_and(|mmu| mmu.value.starts_with(b"riscv,sv")) {
        return Some("the harts have no Sv39");
    }
    let mut regions = fdt.all_nodes().filter_map(|node| node.reg()).flatten();
    let beyond = regions.any(|it| it.starting_address as usize + it.size.unwrap_or(0) > REACH);
    beyond.then_some("the guest has addresses above 256 GiB")
}

/// Enough for the tables of a program of this size, wherever it lies.
pub fn room(program: usize) -> usize {
    (1 + (program >> SHIFTS[0]) + 2 + (program >> SHIFTS[1]) + 2) * PAGE
}

/// Builds the table, and returns its value for `satp`.
///
/// # Safety
///
/// `room` must be pages that nothing else uses.
pub unsafe fn build(
    room: Range<usize>,
    code: Range<usize>,
    guards: impl Iterator<Item = Range<usize>>,
) -> usize {
    let root = room.start;
    let mut tables = Tables { root, room };
    tables.add(0, SHIFTS[0]);
    code.step_by(PAGE).for_each(|page| tables.set(page, CODE));
    let holes = guards.flat_map(|guard| guard.step_by(PAGE));
    holes.for_each(|page| tables.set(page, 0));
    SATP_SV39 | (root / PAGE)
}

/// Has the calling hart use what [`build`] returned.
pub fn turn_on(satp: usize) {
    // SAFETY: no address changes its meaning. The first fence lets the walk see the tables.
    unsafe { asm!("sfence.vma", "csrw satp, {}", "sfence.vma", in(reg) satp) };
}

struct Tables {
    root: usize,
    room: Range<usize>,
}

fn entry(address: usize, flags: usize) -> usize {
    (address / PAGE) << 10 | flags
}

impl Tables {
    /// A new table, which maps the addresses from `base` on to themselves.
    fn add(&mut self, base: usize, shift: usize) -> usize {
        let table = self.room.start;
        self.room.start += PAGE;
        assert!(self.room.start <= self.room.end);
        let entries = (0..512).map(|index| base + (index << shift));
        for (index, address) in entries.enumerate() {
            let flags = if address < REACH { ANYTHING } else { 0 };
            // SAFETY: the page is from the room that `build` was given.
            unsafe {
                (table as *mut usize)
                    .add(index)
                    .write(entry(address, flags))
            };
        }
        table
    }

    /// Gives one page these flags, splitting the larger pages that it is part of.
    fn set(&mut self, page: usize, flags: usize) {
        let slot = |table: usize, shift: usize| {
            // SAFETY: `add` has filled the table, and no hart uses it yet.
            unsafe { &mut *(table as *mut usize).add(page >> shift & 511) }
        };
        let mut table = self.root;
        for &[shift, below] in SHIFTS.array_windows() {
            let slot = slot(table, shift);
            if *slot & READ != 0 {
                *slot = entry(self.add(page >> shift << shift, below), VALID);
            }
            table = (*slot >> 10) * PAGE;
        }
        *slot(table, SHIFTS[2]) = entry(page, flags);
    }
}
