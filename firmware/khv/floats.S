/* SPDX-License-Identifier: BSD-2-Clause */
/* A held hart's f0 to f31 and fcsr, at a0. The guest may have its unit off. */

#include <sbi/riscv_encoding.h>

	.text
	.option arch, +d

	.macro	each name, operation
	.globl	\name
\name:
	li	t0, MSTATUS_FS
	csrrs	t0, mstatus, t0
	.irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31
	\operation f\n, 8 * \n(a0)
	.endr
	.endm

	each	khv_save_floats, fsd
	frcsr	t1
	sd	t1, 8 * 32(a0)
	csrw	mstatus, t0
	ret

	each	khv_load_floats, fld
	ld	t1, 8 * 32(a0)
	fscsr	t1
	csrw	mstatus, t0
	ret
