//! A guest for gdb, with paging on. Hart 1 counts, and hart 0 logs the count on each tick of its timer.

#![no_std]
#![no_main]

use core::arch::asm;
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::SeqCst;
use core::time::Duration;

use khv_guest::{Machine, Periodic, harts, interrupts, println};

#[unsafe(no_mangle)]
static COUNT: AtomicU64 = AtomicU64::new(0);

/// Its first two instructions take 6 bytes.
#[unsafe(no_mangle)]
#[unsafe(naked)]
extern "C" fn count(from: u64, weight: f64) -> u64 {
    core::arch::naked_asm!(
        ".option push",
        ".option arch, +c",
        "c.addi a0, 1",
        ".option pop",
        "xori a0, a0, 0",
        "ret"
    )
}

/// Panics unless the guest takes the trap of its own `ebreak`.
fn trap_itself() {
    let cause: usize;
    // SAFETY: the trap lands on the label, and the old trap vector is put back.
    unsafe {
        asm!("lla {vector}, 1f", "csrrw {vector}, stvec, {vector}", "csrw scause, zero", "ebreak",
            ".balign 4", "1: csrr {cause}, scause", "csrw stvec, {vector}",
            vector = out(reg) _, cause = out(reg) cause);
    }
    assert_eq!(cause, 3);
}

khv_guest::entry!(main);

fn main(machine: &Machine) {
    harts::start(1, |_| {
        loop {
            trap_itself();
            COUNT.store(count(COUNT.load(SeqCst), 2.5), SeqCst);
            khv_guest::sbi::set_timer(khv_guest::cpu::time() + 100_000);
            khv_guest::cpu::await_interrupt(khv_guest::cpu::TIMER_INTERRUPT);
        }
    })
    .unwrap();
    interrupts::on_tick(Periodic::new(machine, Duration::from_millis(50)), |_| {
        khv_guest::pet_watchdog();
        println!("count {}", COUNT.load(SeqCst));
    });
    interrupts::enable();
    interrupts::sleep_until(|| false);
}
