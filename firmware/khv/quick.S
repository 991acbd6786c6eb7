/* SPDX-License-Identifier: BSD-2-Clause */
/*
 * The trap vector of a guest's hart. A kick, a device's interrupt and a call to
 * the device window go straight to trap.c, with only those registers saved that
 * C may change. So does a load or store that PMP denies, which may name any
 * register. All else goes on to the hart's usual vector.
 */

#include <sbi/riscv_encoding.h>
#include <sbi/sbi_scratch.h>

/* khv_abi.h is not for assembly. trap.c checks these. */
#include "quick.h"

/* With tp at the scratch space, below which the stack is empty. */
#define SAVED_T0 SBI_SCRATCH_TMP0_OFFSET(tp)
#define FRAME	 (17 * 8 + 8)
#define ALL	 (32 * 8)

	.macro	each operation
	.set	.Lat, 8
	.irp register, ra,t1,t2,t3,t4,t5,t6,a2,a3,a4,a5,a6,a7
	\operation \register, .Lat(sp)
	.set	.Lat, .Lat + 8
	.endr
	.endm

	/* A trap of the firmware's own would overwrite SAVED_T0. */
	.macro	enter
	sd	sp, -FRAME(tp)
	addi	sp, tp, -FRAME
	ld	t0, SAVED_T0
	csrrw	tp, mscratch, tp
	sd	t0, 14 * 8(sp)
	each	sd
	.endm

	.macro	leave
	each	ld
	ld	t0, 14 * 8(sp)
	ld	sp, 0(sp)
	.endm

	/* All but x0, sp, tp and t0, each at the place of its number. */
	.macro	most operation
	.irp n, 1,3,6,7,8,9,10,11,12,13,14,15,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31
	\operation x\n, \n * 8(sp)
	.endr
	.endm

	.macro	all_back
	most	ld
	ld	tp, 4 * 8(sp)
	ld	t0, 5 * 8(sp)
	ld	sp, 2 * 8(sp)
	.endm

	.macro	vector name, otherwise, has_mtinst=0
	.balign	4
	.globl	\name
\name:
	csrrw	tp, mscratch, tp
	sd	t0, SAVED_T0
	csrr	t0, mcause
	bltz	t0, 2f
	addi	t0, t0, -CAUSE_SUPERVISOR_ECALL
	beqz	t0, 3f
	addi	t0, t0, CAUSE_SUPERVISOR_ECALL - CAUSE_LOAD_ACCESS
	andi	t0, t0, ~(CAUSE_STORE_ACCESS - CAUSE_LOAD_ACCESS)
	beqz	t0, 5f
1:	ld	t0, SAVED_T0
	csrrw	tp, mscratch, tp
	j	\otherwise

2:	andi	t0, t0, 63 & ~(IRQ_M_SOFT ^ IRQ_M_EXT)
	addi	t0, t0, -IRQ_M_SOFT
	bnez	t0, 1b
	enter
	sd	a0, 15 * 8(sp)
	sd	a1, 16 * 8(sp)
	csrr	a0, mcause
	call	khv_quick_interrupt
	ld	a1, 16 * 8(sp)
	beqz	a0, 4f
	ld	a0, 15 * 8(sp)
	leave
	mret
4:	ld	a0, 15 * 8(sp)
	leave
	j	\otherwise

3:	li	t0, QUICK_EXTENSION
	bne	a7, t0, 1b
	andi	t0, a6, ~1
	addi	t0, t0, -QUICK_FUNCTIONS
	bnez	t0, 1b
	j	.Lcall

	/* Not from M-mode, whose stack is in use. */
5:	csrr	t0, mstatus
	slli	t0, t0, 62 - MSTATUS_MPP_SHIFT
	bltz	t0, 1b
	sd	sp, 2 * 8 - ALL(tp)
	addi	sp, tp, -ALL
	ld	t0, SAVED_T0
	sd	t0, 5 * 8(sp)
	csrrw	tp, mscratch, tp
	sd	tp, 4 * 8(sp)
	most	sd
	mv	a0, sp
	.if \has_mtinst
	csrr	a1, CSR_MTINST
	.else
	li	a1, 0
	.endif
	call	khv_quick_fault
	bnez	a0, .Lreturn
	all_back
	j	\otherwise
	.endm

	.text
	vector	khv_quick_trap, _trap_handler
	vector	khv_quick_trap_hyp, _trap_handler_hyp, 1
	vector	khv_quick_trap_time, khv_time_trap

.Lcall:
	enter
	andi	a3, a6, 1
	call	khv_quick_call
	csrr	t0, mepc
	addi	t0, t0, 4
	csrw	mepc, t0
	leave
	mret

.Lreturn:
	all_back
	mret
