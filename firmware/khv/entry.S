/* SPDX-License-Identifier: BSD-2-Clause */
/* The registers that C cannot clear. */

	.text

	.globl khv_zero_vectors
khv_zero_vectors:
	.option push
	.option arch, +v
	vsetvli	t0, zero, e8, m8, ta, ma
	.irp n, 0, 8, 16, 24
	vmv.v.i	v\n, 0
	.endr
	vsetivli zero, 0, e8, m1, tu, mu
	.option pop
	ret

/* Returns to mepc with nothing but a0 and a1. */
	.globl khv_enter
khv_enter:
	.irp n, 1,2,3,4,5,6,7,8,9,12,13,14,15,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31
	li	x\n, 0
	.endr
	mret
