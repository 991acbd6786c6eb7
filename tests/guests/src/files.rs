//! A guest that owns its harts' interrupt files.

use crate::attempt::{TIMER_INTERRUPT, await_interrupt, store, time};
use crate::start::Machine;

/// What every scenario here sends.
pub const IDENTITY: u32 = 5;

/// The address of hart 0's file.
pub fn own(machine: &Machine) -> usize {
    let node = machine.fdt().find_compatible(&["riscv,imsics"]).unwrap();
    node.reg().unwrap().next().unwrap().starting_address as usize
}

/// The identities below 64 that have come to this hart's file since the last call.
pub fn take() -> usize {
    let pending;
    // SAFETY: `siselect` and `sireg` reach only the hart's own file, here its `eip0`.
    unsafe {
        core::arch::asm!("csrw 0x150, {}", "csrrw {}, 0x151, zero", in(reg) 0x80, out(reg) pending);
    }
    pending
}

pub fn send_to_own(machine: &Machine) {
    say!("found {:#x}", take());
    store(own(machine), IDENTITY).unwrap();
    say!("sent {:#x}", take());
    // For the hart's next owner not to find.
    store(own(machine), IDENTITY + 1).unwrap();
}

pub fn send(address: usize) {
    say!("send {address:#x}: {:?}", store(address, IDENTITY));
}

/// Logs what has come, ten times a second, for ever.
pub fn watch(machine: &Machine) {
    loop {
        say!("came {:#x}", take());
        khv_guest::sbi::set_timer(time() + machine.ticks_per_second / 10);
        await_interrupt(TIMER_INTERRUPT);
    }
}
