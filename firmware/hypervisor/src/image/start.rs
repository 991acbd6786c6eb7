//! The image's first instructions, and the switch into the guest and back.

use core::arch::global_asm;

use khv_abi::vm::{HYPERVISOR_KNOWS_PCI, HYPERVISOR_KNOWS_VIRT, HYPERVISOR_MAGIC, VM_STACK_SIZE};

global_asm!(
    r#"
    .section .text.start, "ax"
    .globl _start
_start:
    j 1f
    .balign 4
    .word {knows_virt}, {magic}, {version}, {knows_pci}

    # Every relocation is R_RISCV_RELATIVE. Each hart writes the same values, so they cannot race.
1:  lla t0, __relocations
    lla t1, __relocations_end
    lla t2, _start
2:  bgeu t0, t1, 3f
    ld t3, 0(t0)
    ld t4, 16(t0)
    add t3, t3, t2
    add t4, t4, t2
    sd t4, 0(t3)
    addi t0, t0, 24
    j 2b

3:  ld sp, 0(a1)
    addi t0, a0, 1
    slli t0, t0, {stack_shift}
    add sp, sp, t0
    lla t0, own_trap
    csrw stvec, t0
    j {main}

    .balign 4
own_trap:
    j {trapped}

    # a0 points to the guest's registers. The place of x0 holds our stack pointer meanwhile.
    .globl switch_to_guest
switch_to_guest:
    addi sp, sp, -28 * 8
    .irp n, 1,8,9,18,19,20,21,22,23,24,25,26,27
    sd x\n, \n * 8(sp)
    .endr
    sd sp, 0(a0)
    csrw sscratch, a0
    lla t0, guest_trap
    csrw stvec, t0
    .irp n, 1,2,3,4,5,6,7,8,9,11,12,13,14,15,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31,10
    ld x\n, \n * 8(a0)
    .endr
    sret

    .balign 4
guest_trap:
    csrrw a0, sscratch, a0
    .irp n, 1,2,3,4,5,6,7,8,9,11,12,13,14,15,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31
    sd x\n, \n * 8(a0)
    .endr
    # The firmware looks there for the guest's registers, if the guest stops while we run.
    csrrw t0, sscratch, a0
    sd t0, 10 * 8(a0)
    lla t0, own_trap
    csrw stvec, t0
    ld sp, 0(a0)
    sd zero, 0(a0)
    .irp n, 1,8,9,18,19,20,21,22,23,24,25,26,27
    ld x\n, \n * 8(sp)
    .endr
    addi sp, sp, 28 * 8
    ret
    "#,
    knows_virt = const HYPERVISOR_KNOWS_VIRT,
    knows_pci = const HYPERVISOR_KNOWS_PCI,
    magic = const HYPERVISOR_MAGIC,
    version = const khv_abi::ABI_VERSION,
    stack_shift = const VM_STACK_SIZE.ilog2(),
    main = sym crate::main,
    trapped = sym crate::trapped,
);
