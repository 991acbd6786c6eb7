//! Each hart's first instructions. The symbols are those of `khv-guest.ld`.

use core::arch::global_asm;

use crate::virtio::Dma;
use crate::{Machine, harts, sbi};

global_asm!(
    r#"
    .section .text.khv_start, "ax"
    .globl _start
_start:
    # Every relocation is R_RISCV_RELATIVE, and the image is linked at 0.
    lla t0, __khv_relocations
    lla t1, __khv_relocations_end
    lla t2, _start
1:  bgeu t0, t1, 2f
    ld t3, 0(t0)
    ld t4, 16(t0)
    add t3, t3, t2
    add t4, t4, t2
    sd t4, 0(t3)
    addi t0, t0, 24
    j 1b
    # A flat file ends before this, so a second start would find what the first left here.
2:  lla t0, __khv_bss
    lla t1, __khv_bss_end
3:  bgeu t0, t1, 4f
    sd zero, 0(t0)
    addi t0, t0, 8
    j 3b
4:  lla t2, {first}
    j 5f

    .globl _start_other
_start_other:
    lla t2, {other}
5:  lla sp, __khv_stack
    slli t0, a0, 14
    add sp, sp, t0
    # sstatus.FS: the compiler may use the floating-point registers anywhere.
    li t0, 1 << 13
    csrs sstatus, t0
    jr t2
    "#,
    first = sym first,
    other = sym other,
);

unsafe extern "C" {
    safe fn _start();
    safe fn _start_other();
    safe static __khv_end: u8;
}

unsafe extern "Rust" {
    safe fn khv_guest_main(machine: &Machine);
}

/// Names the `fn(&Machine)` that hart 0 runs. When it returns, the guest powers off.
#[macro_export]
macro_rules! entry {
    ($main:path) => {
        #[unsafe(no_mangle)]
        fn khv_guest_main(machine: &$crate::Machine) {
            $main(machine)
        }
    };
}

extern "C" fn first(_hart: usize, tree: *const u8) -> ! {
    let image = _start as *const () as usize..&raw const __khv_end as usize;
    // SAFETY: `khv start` passes the address of the device tree.
    let machine = unsafe { Machine::from_tree(tree, image) }.expect("this is a KHV guest");
    // A flat file does not tell the loader how much memory it takes.
    assert!(
        !machine.free.is_empty(),
        "the program fills its memory; give the guest more"
    );
    // SAFETY: this is the only call, and nothing has used that memory.
    unsafe { Dma::init(&machine) };
    khv_guest_main(&machine);
    sbi::power_off()
}

extern "C" fn other(hart: usize, work: *const ()) -> ! {
    // SAFETY: `start` passed a function of this type.
    let work = unsafe { core::mem::transmute::<*const (), fn(usize)>(work) };
    work(hart);
    harts::stop()
}

/// Takes a hart, which becomes number `hart` and runs `work` with that number, on a stack of 16 KiB.
/// When `work` returns, the hart goes back.
pub fn start(hart: usize, work: fn(usize)) -> Result<(), sbi::Error> {
    let arguments = [hart, _start_other as *const () as usize, work as usize];
    // SAFETY: each number has a stack, and the firmware starts no number that runs.
    unsafe { sbi::call(sbi::HSM, 0, &arguments) }.map(drop)
}

#[panic_handler]
fn panic(info: &core::panic::PanicInfo) -> ! {
    crate::println!("{info}");
    sbi::crash()
}
