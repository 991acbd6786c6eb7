//! The trap entry: an interrupt goes to its handler, and an exception to the firmware.

use core::arch::{asm, global_asm};

use super::home::{Home, PAGE};
use super::interrupts;

/// A load's and a store's access fault, and their page faults.
const ACCESS_CAUSES: [usize; 4] = [5, 7, 13, 15];

global_asm!(
    r#"
    .option push
    .option arch, +a, +d

    # The registers that a called function need not preserve.
    .macro khv_integers operation
    .set .Lkhv_at, 0
    .irp register, ra,t0,t1,t2,t3,t4,t5,t6,a0,a1,a2,a3,a4,a5,a6,a7
    \operation \register, .Lkhv_at(sp)
    .set .Lkhv_at, .Lkhv_at + 8
    .endr
    .endm
    .macro khv_floats operation
    .set .Lkhv_at, 128
    .irp register, ft0,ft1,ft2,ft3,ft4,ft5,ft6,ft7,ft8,ft9,ft10,ft11,fa0,fa1,fa2,fa3,fa4,fa5,fa6,fa7
    \operation \register, .Lkhv_at(sp)
    .set .Lkhv_at, .Lkhv_at + 8
    .endr
    .endm

    .section .text.khv_trap, "ax"
    .balign 4
    .globl khv_trap
khv_trap:
    csrw sscratch, sp
    csrr sp, scause
    bgez sp, 1f

    csrr sp, sscratch
    addi sp, sp, -320
    khv_integers sd
    khv_floats fsd
    # The handler gets the default rounding, and its flags do not show afterwards.
    fscsr t0, zero
    csrr t1, sepc
    csrr t2, sstatus
    sd t0, 288(sp)
    sd t1, 296(sp)
    sd t2, 304(sp)
    csrr a0, scause
    call {interrupt}
    ld t0, 288(sp)
    ld t1, 296(sp)
    ld t2, 304(sp)
    csrw sstatus, t2
    csrw sepc, t1
    fscsr t0
    # sret need not break a reservation, so the interrupted code's sc could succeed on the handler's.
    addi t0, sp, 312
    sc.d zero, zero, (t0)
    khv_floats fld
    khv_integers ld
    addi sp, sp, 320
    sret

    # An exception. The stack may be its cause, so this uses the top of the home page. It then runs
    # the instruction again with every register as it was, and with no trap handler. The firmware
    # stops the guest there, so that its report and a core file show the fault and not this code.
1:  csrw stvec, zero
    li sp, {page} - 128
    add sp, sp, tp
    khv_integers sd
    csrr a0, scause
    csrr a1, stval
    csrr a2, sscratch
    call {exception}
    # sstatus.SPIE: no interrupt may come first.
    li t0, 1 << 5
    csrc sstatus, t0
    khv_integers ld
    csrr sp, sscratch
    sret
    .option pop
    "#,
    interrupt = sym interrupt,
    exception = sym exception,
    page = const PAGE,
);

unsafe extern "C" {
    fn khv_trap();
    safe fn _start();
}

/// Has the calling hart, which has settled in its [`Home`], take its traps here.
pub fn install() {
    // SAFETY: the entry preserves all that the interrupted code can see.
    unsafe { asm!("csrw stvec, {}", in(reg) khv_trap as *const ()) };
}

extern "C" fn interrupt(cause: usize) {
    interrupts::dispatch(cause & 63);
}

/// Says what the firmware cannot know. It reads no static, as an overflow may have reached those.
extern "C" fn exception(cause: usize, address: usize, stack_pointer: usize) {
    let Home { hart, bottom, size } = Home::own();
    // A stack pointer far outside the program is no overflow, but was overwritten.
    let lowest = stack_pointer.max((_start as *const () as usize).saturating_sub(size));
    if ACCESS_CAUSES.contains(&cause) && (lowest..bottom).contains(&address) {
        crate::println!(
            "hart {hart} overflowed its stack of {} KiB; raise `{}` in the Stacks of khv_guest::entry!",
            size >> 10,
            if hart == 0 { "first" } else { "others" }
        );
    }
}
