//! What the probe finds at its start.

use core::arch::global_asm;
use core::ops::Deref;

global_asm!(
    r#"
    .section .text.probe_start, "ax"
    .globl probe_start
probe_start:
    # Whatever a previous owner left in the integer registers ends up in a2.
    .irp n, 1,2,3,4,5,6,7,8,9,13,14,15,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31
    or a2, a2, x\n
    .endr
    sd a2, probe_leftovers, t0
    tail _start

    .data
    .balign 8
    .globl probe_leftovers
probe_leftovers:
    .quad -1
    "#
);

unsafe extern "C" {
    safe static probe_leftovers: usize;
}

/// What the guest was given.
pub struct Machine {
    given: khv_guest::Machine,
    /// A page that daemons reach.
    pub ring: usize,
    /// The registers and interrupt source of a real-time clock that the guest owns.
    pub clock: Option<(usize, u32)>,
    /// The integer registers at entry, but for `a0` and `a1`, or-ed together.
    pub leftovers: usize,
}

impl Machine {
    pub fn new(given: &khv_guest::Machine) -> Self {
        let clock = given.device("google,goldfish-rtc");
        Self {
            given: given.clone(),
            ring: given.shared.start,
            clock: clock.map(|clock| (clock.registers.start, clock.source.unwrap())),
            leftovers: probe_leftovers,
        }
    }
}

impl Deref for Machine {
    type Target = khv_guest::Machine;

    fn deref(&self) -> &Self::Target {
        &self.given
    }
}
