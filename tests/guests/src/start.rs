//! Entry points, and what the guest learns from its device tree.

use core::arch::global_asm;
use core::ops::Range;

use fdt::Fdt;
use fdt::node::FdtNode;

use crate::sbi;

global_asm!(
    r#"
    .section .text.start, "ax"
    .globl _start
_start:
    # Whatever a previous owner left in the integer registers ends up in a2.
    .irp n, 1,2,3,4,5,6,7,8,9,13,14,15,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31
    or a2, a2, x\n
    .endr
    # Every relocation is R_RISCV_RELATIVE, and the image is linked at 0.
    lla t0, __relocations
    lla t1, __relocations_end
    lla t2, _start
1:  bgeu t0, t1, 2f
    ld t3, 0(t0)
    ld t4, 16(t0)
    add t3, t3, t2
    add t4, t4, t2
    sd t4, 0(t3)
    addi t0, t0, 24
    j 1b
2:  lla t2, {first}
    j 3f

    .globl _start_other
_start_other:
    mv t2, a1
3:  lla sp, __stacks
    addi t0, a0, 1
    slli t0, t0, 14
    add sp, sp, t0
    jr t2
    "#,
    first = sym first,
);

unsafe extern "C" {
    safe fn _start();
    safe fn _start_other();
    safe static __end: u8;
}

/// What the guest was given.
pub struct Machine {
    pub memory: Range<usize>,
    pub image: Range<usize>,
    pub tree: Range<usize>,
    pub window: usize,
    /// A page that daemons reach.
    pub ring: usize,
    /// The registers and interrupt source of a real-time clock that the guest owns.
    pub clock: Option<(usize, u32)>,
    pub ticks_per_second: usize,
    /// The integer registers at entry, but for `a0` and `a1`, or-ed together.
    pub leftovers: usize,
}

extern "C" fn first(_hart: usize, tree: *const u8, leftovers: usize) -> ! {
    // SAFETY: `khv start` passes the address of a device tree.
    let fdt = unsafe { Fdt::from_ptr(tree) }.unwrap();
    let memory = fdt.memory().regions().next().unwrap();
    let plic = fdt.find_compatible(&["riscv,plic0"]).unwrap();
    let base = memory.starting_address as usize;
    let address = |node: FdtNode| node.reg().unwrap().next().unwrap().starting_address as usize;
    let (shared, clock) = (
        fdt.find_compatible(&["khv,shared-memory"]),
        fdt.find_compatible(&["google,goldfish-rtc"]),
    );
    let source = |node: FdtNode| node.property("interrupts").unwrap().as_usize().unwrap() as u32;
    let machine = Machine {
        ring: shared.map_or(&raw const __end as usize, address),
        clock: clock.map(|node| (address(node), source(node))),
        memory: base..base + memory.size.unwrap(),
        image: _start as *const () as usize..&raw const __end as usize,
        tree: tree as usize..tree as usize + fdt.total_size(),
        window: address(plic),
        ticks_per_second: fdt.cpus().next().unwrap().timebase_frequency(),
        leftovers,
    };
    crate::main(&machine, fdt.chosen().bootargs().unwrap_or(""))
}

/// Starts another hart in `work`, which gets the hart's number. Returns the SBI error.
pub fn start_hart(hart: usize, work: extern "C" fn(usize) -> !) -> isize {
    let entry = _start_other as *const () as usize;
    sbi::call(sbi::HSM, 0, &[hart, entry, work as usize]).0
}

#[panic_handler]
fn panic(info: &core::panic::PanicInfo) -> ! {
    say!("probe: {info}");
    sbi::reset(0, 1)
}
