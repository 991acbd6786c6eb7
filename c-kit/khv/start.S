/* SPDX-License-Identifier: Apache-2.0 OR MIT */
/*
 * A guest's first instructions. a1 holds the address of its device tree.
 *
 * stvec stays 0, so at an exception the firmware stops the guest and reports it.
 */

#define R_RISCV_RELATIVE 3
#define SSTATUS_FS_INITIAL (1 << 13)

	.section .text.khv_start, "ax"
	.globl _start
_start:
	/* A flat file does not tell the loader how much memory it takes. */
	lla t0, __khv_end
	bgtu t0, a1, too_large

	/*
	 * The image is linked at 0. Each pointer is computed from the table
	 * alone, so it does no harm if the loader has done this already.
	 */
	lla t0, __khv_relocations
	lla t1, __khv_relocations_end
	lla t2, _start
	li t5, R_RISCV_RELATIVE
1:	bgeu t0, t1, 2f
	ld t3, 0(t0)
	ld t6, 8(t0)
	ld t4, 16(t0)
	addi t0, t0, 24
	/* GNU ld pads the table with entries of no type. */
	bne t6, t5, 1b
	add t3, t3, t2
	add t4, t4, t2
	sd t4, 0(t3)
	j 1b

	/* A flat file ends before this, and a restart does not clear it. */
2:	lla t0, __khv_bss
	lla t1, __khv_bss_end
3:	bgeu t0, t1, 4f
	sd zero, 0(t0)
	addi t0, t0, 8
	j 3b

4:	lla sp, __khv_end
	li t0, SSTATUS_FS_INITIAL
	csrs sstatus, t0
	mv a0, a1
	mv a1, t2
	mv a2, sp
	lla a3, __khv_constructors
	lla a4, __khv_constructors_end
	tail khv_start

	/* Logs the text with the SBI's first call, and stops as failed. */
too_large:
	lla t0, 2f
	li a7, 1
1:	lbu a0, 0(t0)
	addi t0, t0, 1
	ecall
	lbu a0, 0(t0)
	bnez a0, 1b
	li a1, 1
	li a6, 0
	li a7, 0x53525354
	ecall
2:	.asciz "the program with its stack fills its memory; give the guest more\n"
