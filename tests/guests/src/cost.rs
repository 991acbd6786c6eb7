//! What a guest's work costs in traps and exits, and each basic step between two marks, for
//! `tests/board/benches/paper/steps.rs`.

use core::arch::asm;
use core::ops::RangeInclusive;
use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::SeqCst;

use khv_abi::window::SOURCE_SLOTS;

use crate::attempt::{
    EXTERNAL_INTERRUPT, SOFTWARE_INTERRUPT, TIMER_INTERRUPT, await_interrupt, load,
    pending_interrupts, time,
};
use crate::devices::{
    INTERRUPT_ACK, INTERRUPT_STATUS, PLIC_CLAIM, QUEUE_NOTIFY, Ring, SLOT_0, STATUS, Window,
};
use crate::sbi;
use crate::start::Machine;

static IPIS: AtomicUsize = AtomicUsize::new(0);

pub fn mark() {
    // SAFETY: a hint, which changes no state.
    unsafe { asm!("slti x0, x0, 0x6b1") };
}

pub fn marked(step: impl FnOnce()) {
    mark();
    step();
    mark();
}

fn count_ipis(_: usize) {
    loop {
        IPIS.fetch_add(1, SeqCst);
        await_interrupt(SOFTWARE_INTERRUPT);
        // SAFETY: clears the interrupt that is pending.
        unsafe { asm!("csrc sip, {}", in(reg) SOFTWARE_INTERRUPT) };
    }
}

fn acknowledge(window: Window) {
    assert_eq!(window.read(PLIC_CLAIM), SOURCE_SLOTS);
    window.write(
        SLOT_0 + INTERRUPT_ACK,
        window.read(SLOT_0 + INTERRUPT_STATUS),
    );
    window.write(PLIC_CLAIM, SOURCE_SLOTS);
}

/// An alarm that is due at once interrupts the store that sets it.
fn device_interrupt(window: Window, (clock, source): (usize, u32)) {
    let clock = Window::At(clock);
    window.listen(source);
    clock.write(0x10, 1);
    clock.write(0xc, 0);
    marked(|| {
        clock.write(0x8, 0);
        await_interrupt(EXTERNAL_INTERRUPT);
    });
    while pending_interrupts() & EXTERNAL_INTERRUPT != 0 {
        assert_eq!(window.read(PLIC_CLAIM), source);
        clock.write(0x1c, 1);
        window.write(PLIC_CLAIM, source);
    }
}

/// Spins through this many ticks of its own timer (Sstc), a millisecond apart.
pub fn compute(machine: &Machine, ticks: usize) {
    for _ in 0..ticks {
        let due = time() + machine.ticks_per_second / 1000;
        // SAFETY: sets stimecmp, whose interrupt is not enabled.
        unsafe { asm!("csrw 0x14d, {}", in(reg) due) };
        while pending_interrupts() & TIMER_INTERRUPT == 0 {}
    }
}

/// Makes SBI calls, and loads from nowhere, whose faults the firmware hands back.
pub fn enter_firmware(calls: usize, faults: usize) {
    (0..calls).for_each(|_| _ = sbi::call(sbi::BASE, 0, &[]));
    (0..faults).for_each(|_| assert!(load(0).is_err()));
}

pub fn run(machine: &Machine, repeats: usize) {
    let window = Window::At(machine.window);
    let mut ring = Ring::new(machine, window);
    let repeat = |step: &mut dyn FnMut()| {
        for _ in 0..repeats {
            // Until the daemon sleeps, so that a notify has to ring the doorbell.
            let until = time() + machine.ticks_per_second / 200;
            while time() < until {}
            step();
        }
    };
    repeat(&mut || marked(|| _ = sbi::call(sbi::KHV, 0, &[])));
    for way in [window, Window::Calls] {
        repeat(&mut || marked(|| way.write(SLOT_0 + QUEUE_NOTIFY, 0)));
    }
    repeat(&mut || device_interrupt(window, machine.clock.unwrap()));
    window.listen(SOURCE_SLOTS);
    repeat(&mut || {
        ring.offer(window);
        await_interrupt(EXTERNAL_INTERRUPT);
        marked(|| acknowledge(window));
    });
    repeat(&mut || {
        ring.offer(window);
        marked(|| await_interrupt(EXTERNAL_INTERRUPT));
        acknowledge(window);
    });
    khv_guest::harts::start(1, count_ipis).unwrap();
    repeat(&mut || {
        while IPIS.swap(0, SeqCst) == 0 {}
        marked(|| {
            sbi::call(sbi::IPI, 0, &[2, 0]);
            while IPIS.load(SeqCst) == 0 {}
        });
    });
    repeat(&mut || marked(|| _ = window.read(SLOT_0 + STATUS)));
}

/// Runs `code` for each register `x\n`, and has a row of the registers as it left them. Before it,
/// each holds its own number, and `0(x31)` holds `word`.
macro_rules! for_every_register {
    ($code:literal, $word:expr) => {{
        let mut seen = [[$word; 32]; 32];
        // SAFETY: every register is put back from the first row, and sscratch is ours.
        unsafe {
            asm!(
                concat!(r".macro each_register what
                  .irp m, 1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30
                  \what \m
                  .endr
                  .endm
                  .macro keep m
                  sd x\m, 8 * \m(x31)
                  .endm
                  .macro number m
                  li x\m, \m
                  .endm
                  .macro restore m
                  ld x\m, 8 * \m(x31)
                  .endm
                  each_register keep
                  csrw sscratch, x31
                  .irp n, 1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30
                  addi x31, x31, 256
                  each_register number
                  ", $code, r"
                  each_register keep
                  .endr
                  csrr x31, sscratch
                  each_register restore
                  .purgem each_register
                  .purgem keep
                  .purgem number
                  .purgem restore"),
                in("x31") &raw mut seen,
            );
        }
        seen
    }};
}

fn assert_only_targets_changed(seen: &[[usize; 32]; 32], expected: RangeInclusive<usize>) {
    for (target, register) in (1..31).flat_map(|row| (1..31).map(move |it| (row, it))) {
        let value = seen[target][register];
        assert!(
            if register == target {
                expected.contains(&value)
            } else {
                value == register
            },
            "x{target}, x{register}"
        );
    }
}

/// Asserts that each register gets the time and that no other changes. Then it takes one illegal
/// instruction of another kind.
pub fn read_time_into_every_register() {
    let before = time();
    let seen = for_every_register!(r"rdtime x\n", 0);
    assert_only_targets_changed(&seen, before..=time());
    assert_eq!(attempt!("csrr {v}, mscratch", v = out(reg) _), Err(2));
}

/// The same for a slot's magic number.
pub fn load_into_every_register(machine: &Machine) {
    const MAGIC: usize = 0x7472_6976;
    let seen = for_every_register!(r"ld x\n, 0(x31); lw x\n, 0(x\n)", machine.window + SLOT_0);
    assert_only_targets_changed(&seen, MAGIC..=MAGIC);
}
