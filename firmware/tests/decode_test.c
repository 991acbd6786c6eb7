/* SPDX-License-Identifier: BSD-2-Clause */
/* Instruction decoding, against encodings from GNU as. */

#include "decode.h"
#include "test.h"

TEST(integer_loads_and_stores_of_up_to_4_bytes_are_decoded)
{
	static const struct {
		u32 insn;
		struct khv_access access;
	} cases[] = {
		{ 0x00058503, { false, true, 1, 10 } },	 /* lb a0, 0(a1) */
		{ 0x00259f83, { false, true, 2, 31 } },	 /* lh t6, 2(a1) */
		{ 0x0605a783, { false, true, 4, 15 } },	 /* lw a5, 96(a1) */
		{ 0x0005c083, { false, false, 1, 1 } },	 /* lbu ra, 0(a1) */
		{ 0x0005d503, { false, false, 2, 10 } }, /* lhu a0, 0(a1) */
		{ 0x0005e503, { false, false, 4, 10 } }, /* lwu a0, 0(a1) */
		{ 0x00058023, { true, false, 1, 0 } },	 /* sb zero, 0(a1) */
		{ 0x01259023, { true, false, 2, 18 } },	 /* sh s2, 0(a1) */
		{ 0x04e5a823, { true, false, 4, 14 } },	 /* sw a4, 80(a1) */
		{ 0x51bc, { false, true, 4, 15 } },	 /* c.lw a5, 96(a1) */
		{ 0xc9a0, { true, false, 4, 8 } },	 /* c.sw s0, 80(a1) */
		{ 0x4282, { false, true, 4, 5 } },	 /* c.lwsp t0, 0(sp) */
		{ 0xc07e, { true, false, 4, 31 } },	 /* c.swsp t6, 0(sp) */
		/*
		 * These five are from the Zcb tables, which binutils 2.40
		 * lacks.
		 */
		{ 0x8188, { false, false, 1, 10 } }, /* c.lbu a0, 0(a1) */
		{ 0x8588, { false, false, 2, 10 } }, /* c.lhu a0, 0(a1) */
		{ 0x85c8, { false, true, 2, 10 } },  /* c.lh a0, 0(a1) */
		{ 0x8988, { true, false, 1, 10 } },  /* c.sb a0, 0(a1) */
		{ 0x8d88, { true, false, 2, 10 } },  /* c.sh a0, 0(a1) */
	};

	for (u32 i = 0; i < COUNT(cases); i++) {
		struct khv_access access;

		CHECK(khv_decode(cases[i].insn, &access));
		EQUAL(memcmp(&access, &cases[i].access, sizeof(access)), 0);
	}
}

TEST(wide_float_vector_and_atomic_accesses_are_not)
{
	static const u32 others[] = {
		0x0005b503, /* ld a0, 0(a1) */
		0x00a5b023, /* sd a0, 0(a1) */
		0x6188,	    /* c.ld a0, 0(a1) */
		0xe188,	    /* c.sd a0, 0(a1) */
		0x0005a507, /* flw fa0, 0(a1) */
		0x02058007, /* vle8.v v0, (a1) */
		0x00a5a52f, /* amoadd.w a0, a0, (a1) */
		0x1005a52f, /* lr.w a0, (a1) */
		0,
	};
	struct khv_access access;

	for (u32 i = 0; i < COUNT(others); i++)
		CHECK(!khv_decode(others[i], &access));
}

TEST(a_faulting_access_is_carried_out_and_stepped_over)
{
	struct khv_hart *self = run(1, 1);
	u64 regs[32]	      = { [14] = 0xffffffff00000005 },
	    priority	      = khv.control + 4;
	u16 *code	      = (u16 *)memory_of(1);
	u64 pc		      = (u64)(code + 1);

	/* sw a4 across a word boundary, then c.lw a5, then lw zero. */
	memcpy(code + 1, (u16[]){ 0xa823, 0x04e5, 0x51bc, 0xa003, 0x0605 }, 10);
	for (int i = 0; i < 3; i++)
		CHECK(khv_window_fault(self, regs, &pc, 0, priority, 0));
	EQUAL(pc, (u64)(code + 6));
	EQUAL(regs[15], 5);
	EQUAL(regs[0], 0);

	/* A transformed c.lw needs no fetch, and is two bytes long. */
	pc = 0;
	CHECK(khv_window_fault(self, regs, &pc, 0, priority, 0x00002501));
	CHECK(pc == 2 && regs[10] == 5);
	CHECK(!khv_window_fault(self, regs, &pc, 0, priority, 0));
	CHECK(!khv_window_fault(self, regs, &pc, 0, memory_of(2), 0x00002501));
}
