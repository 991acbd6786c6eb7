/* SPDX-License-Identifier: BSD-2-Clause */
/*
 * Comes after quick.S on a guest's hart that has no time CSR, such as a U74. It
 * answers rdtime without saving the registers, and leaves all else to OpenSBI.
 */

#include <sbi/riscv_encoding.h>
#include <sbi/sbi_scratch.h>

#define RDTIME	   0xc0102073
#define RD_BITS	   0xf80
#define COUNTEREN_TM 2

/* With tp at the scratch space, below which the stack is empty. */
#define SAVED_T0 SBI_SCRATCH_TMP0_OFFSET(tp)
#define SAVED_T1 -8(tp)

	.text
	.option norelax
	.option norvc
	.balign 4
	.globl khv_time_trap
khv_time_trap:
	csrrw	tp, mscratch, tp
	sd	t0, SAVED_T0
	csrr	t0, mcause
	addi	t0, t0, -CAUSE_ILLEGAL_INSTRUCTION
	bnez	t0, .Lother
	/* Not from M-mode, and from U-mode only if the guest allows it. */
	csrr	t0, mstatus
	slli	t0, t0, 62 - MSTATUS_MPP_SHIFT
	bltz	t0, .Lother
	slli	t0, t0, 1
	bltz	t0, 1f
	csrr	t0, scounteren
	andi	t0, t0, COUNTEREN_TM
	beqz	t0, .Lother

1:	sd	t1, SAVED_T1
	csrr	t0, mtval
	li	t1, RDTIME
	xor	t0, t0, t1
	li	t1, ~RD_BITS
	and	t1, t1, t0
	bnez	t1, .Lother_instruction
	srli	t0, t0, 4
	lla	t1, .Lresults
	add	t1, t1, t0
	csrr	t0, mepc
	addi	t0, t0, 4
	csrw	mepc, t0
	ld	t0, khv_time_register
	ld	t0, 0(t0)
	jr	t1

	/* Two instructions for each register that the time can go to. */
.Lresults:
	.irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31
	.if \n == 4
	csrw	mscratch, t0
	.elseif \n == 5
	sd	t0, SAVED_T0
	.elseif \n == 6
	sd	t0, SAVED_T1
	.else
	mv	x\n, t0
	.endif
	j	.Ldone
	.endr
.Ldone:
	ld	t1, SAVED_T1
	ld	t0, SAVED_T0
	csrrw	tp, mscratch, tp
	mret

.Lother_instruction:
	ld	t1, SAVED_T1
.Lother:
	ld	t0, SAVED_T0
	csrrw	tp, mscratch, tp
	j	_trap_handler
