//! One hart of a guest: entering it, its interrupts, and keeping up with the page map.

use core::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use khv_abi::traits::TRAIT_IMSIC;
use khv_abi::vm::VmHart;

use crate::csr::{self, EXTERNAL, SOFTWARE, STATUS_SIE, STATUS_SPIE, STATUS_SPP, TIMER};
use crate::vm::Vm;
use crate::{entry, sbi};

/// Every exception that a bare-metal guest would take itself.
const GUESTS_EXCEPTIONS: u64 = 0x4_b1ff;
/// `henvcfg`: Sstc, Svpbmt, Svadu, and the cache-block operations, with invalidate as flush. A bit
/// reads as zero unless the firmware has enabled its extension.
const STCE: u64 = 1 << 63;
const ENVIRONMENT: u64 = STCE | 3 << 61 | 0xd0;
/// `hstateen0`: `sstateen0` and `senvcfg`.
const STATE_ENABLED: u64 = 3 << 62;
/// `hstateen0`: the indirect registers, the rest of the AIA, and the interrupt file.
const FILE_ENABLED: u64 = 7 << 58;
/// `hstatus.VGEIN`: the guest has this hart's first guest interrupt file.
const FIRST_FILE: u64 = 1 << 12;

pub struct Vcpu {
    pub vm: Vm,
    pub registers: [u64; 32],
    pub pc: u64,
    /// Whether the guest is in VS-mode, not VU-mode.
    pub supervisor: bool,
    pub shared: &'static VmHart,
    index: usize,
    /// The generation of the page map that this hart has caught up with.
    generation: u64,
    has_sstc: bool,
}

impl Vcpu {
    /// Takes over a hart that the firmware has just scrubbed.
    pub fn new(vm: Vm, index: usize) -> Self {
        change_csr!("csrw", "hedeleg", GUESTS_EXCEPTIONS);
        change_csr!("csrw", "hideleg", (SOFTWARE | TIMER | EXTERNAL) << 1);
        change_csr!("csrw", "hcounteren", u64::MAX);
        change_csr!("csrw", "hgatp", vm.gstage.hgatp());
        if read_csr!("hgatp") != vm.gstage.hgatp() {
            sbi::crash("this hart has no Sv39x4: hgatp is", read_csr!("hgatp"));
        }
        // As on a bare-metal guest, the floating-point and vector units start switched on.
        change_csr!("csrw", "vsstatus", read_csr!("sstatus") & !STATUS_SPP);
        change_csr!("csrw", "sie", SOFTWARE);
        let mut state = STATE_ENABLED;
        if vm.page.traits & TRAIT_IMSIC != 0 {
            state |= FILE_ENABLED;
            change_csr!("csrs", "hstatus", FIRST_FILE);
            if read_csr!("hstatus") & FIRST_FILE == 0 {
                sbi::crash("this hart has no guest interrupt file: hart", index as u64);
            }
        }
        // Harts from before version 1.12 of the specification have neither register.
        attempt!("csrrw {value}, hstateen0, {value}", state);
        attempt!("csrrw {value}, henvcfg, {value}", ENVIRONMENT);
        let environment = attempt!("csrr {value}, henvcfg", 0);

        let shared = &vm.page.harts[index];
        // Under the lock, as the hart that started this one wrote them.
        let (pc, argument) =
            vm.locked(|| (shared.entry.load(Relaxed), shared.argument.load(Relaxed)));
        let mut registers = [0; 32];
        (registers[10], registers[11]) = (index as u64, argument);
        Self {
            vm,
            registers,
            pc,
            supervisor: true,
            shared,
            index,
            generation: 0,
            has_sstc: environment.is_some_and(|bits| bits & STCE != 0),
        }
    }

    /// Runs the guest until it traps, and returns `scause`.
    pub fn run(&mut self) -> u64 {
        self.catch_up();
        self.mirror_plic_line();
        if self.supervisor {
            change_csr!("csrs", "sstatus", STATUS_SPP);
        } else {
            change_csr!("csrc", "sstatus", STATUS_SPP);
        }
        change_csr!("csrs", "hstatus", csr::HSTATUS_SPV);
        change_csr!("csrw", "sepc", self.pc);
        // SAFETY: `sret` now leads into the guest, which reaches only what the G-stage maps.
        unsafe { entry::switch_to_guest(&mut self.registers) };

        self.pc = read_csr!("sepc");
        self.supervisor = read_csr!("sstatus") & STATUS_SPP != 0;
        self.vm.page.exits.fetch_add(1, Relaxed);
        read_csr!("scause")
    }

    /// Drops the translations of pages that the module has taken out, and tells it so.
    fn catch_up(&mut self) {
        loop {
            // Pairs with the barrier between the module's new generation and its look at `seen`:
            // it waits for this hart, or this hart sees that generation.
            self.shared.seen.store(self.generation.max(1), SeqCst);
            let latest = self.vm.page.generation.load(SeqCst);
            if latest == self.generation {
                return;
            }
            self.vm.locked(|| self.vm.gstage.refresh());
            csr::forget_translations();
            self.generation = latest;
        }
    }

    /// Before anything that may wait, so that the module does not wait for this hart in turn. The
    /// hart must not touch the guest's memory again until it runs the guest.
    pub fn step_aside(&self) {
        // Pairs with the module's acquire in `harts_caught_up`.
        self.shared.seen.store(0, Release);
    }

    /// The PLIC's line is a level. While it is high the guest has it, and we are not interrupted;
    /// only an exit can lower it, so looking at each entry is enough.
    fn mirror_plic_line(&self) {
        if read_csr!("sip") & EXTERNAL != 0 {
            change_csr!("csrs", "hvip", EXTERNAL << 1);
            change_csr!("csrc", "sie", EXTERNAL);
        } else {
            change_csr!("csrc", "hvip", EXTERNAL << 1);
            change_csr!("csrs", "sie", EXTERNAL);
        }
    }

    pub fn take_interrupt(&mut self, number: u64) {
        if 1 << number == SOFTWARE {
            // Cleared first, so that an IPI marked after our look interrupts again. The firmware
            // sets it on this hart, so that takes no fence. The acquire pairs with `mark_ipis`.
            change_csr!("csrc", "sip", SOFTWARE);
            let me = 1 << self.index;
            if self.vm.page.ipis.fetch_and(!me, Acquire) & me != 0 {
                change_csr!("csrs", "hvip", SOFTWARE << 1);
            }
        } else if 1 << number == TIMER {
            change_csr!("csrs", "hvip", TIMER << 1);
            change_csr!("csrc", "sie", TIMER);
        }
    }

    /// Sleeps until a software interrupt, and takes it. The guest's own interrupts stay pending.
    pub fn await_kick(&mut self) {
        let (ours, guests) = (read_csr!("sie"), read_csr!("hie"));
        change_csr!("csrw", "sie", SOFTWARE);
        change_csr!("csrw", "hie", 0u64);
        // SAFETY: it only waits.
        unsafe { core::arch::asm!("wfi") };
        change_csr!("csrw", "sie", ours);
        change_csr!("csrw", "hie", guests);
        self.take_interrupt(SOFTWARE.ilog2().into());
    }

    pub fn set_timer(&mut self, time: u64) -> sbi::Answer {
        if self.has_sstc {
            change_csr!("csrw", "vstimecmp", time);
            return Ok(0);
        }
        change_csr!("csrc", "hvip", TIMER << 1);
        change_csr!("csrs", "sie", TIMER);
        sbi::call(sbi::TIME, 0, &[time])
    }

    /// Makes the guest take an exception at its current instruction.
    pub fn inject(&mut self, cause: u64, value: u64) {
        let old = read_csr!("vsstatus");
        let mut status = old & !(STATUS_SPP | STATUS_SPIE | STATUS_SIE);
        if self.supervisor {
            status |= STATUS_SPP;
        }
        if old & STATUS_SIE != 0 {
            status |= STATUS_SPIE;
        }
        change_csr!("csrw", "vsstatus", status);
        change_csr!("csrw", "vsepc", self.pc);
        change_csr!("csrw", "vscause", cause);
        change_csr!("csrw", "vstval", value);
        self.pc = read_csr!("vstvec") & !3;
        self.supervisor = true;
    }
}
