/* SPDX-License-Identifier: BSD-2-Clause */
/*
 * RV64I, C and Zcb encodings, from the unprivileged specification's opcode
 * tables.
 */

#include "decode.h"

#define OPCODE_LOAD  0x03
#define OPCODE_STORE 0x23

static bool found(struct khv_access *access, bool store, u32 width,
		  bool sign_extend, u32 reg)
{
	*access = (struct khv_access){ store, sign_extend, width, reg & 31 };
	return true;
}

static bool decode_compressed(u32 insn, struct khv_access *access)
{
	u32 short_reg = 8 + (insn >> 2 & 7);

	switch (insn & 0xe003) {
	case 0x4000: /* c.lw */
		return found(access, false, 4, true, short_reg);
	case 0xc000: /* c.sw */
		return found(access, true, 4, false, short_reg);
	case 0x4002: /* c.lwsp */
		return found(access, false, 4, true, insn >> 7);
	case 0xc002: /* c.swsp */
		return found(access, true, 4, false, insn >> 2);
	}

	switch (insn & 0xfc03) {
	case 0x8000: /* c.lbu */
		return found(access, false, 1, false, short_reg);
	case 0x8400: /* c.lhu, c.lh */
		return found(access, false, 2, insn & 0x40, short_reg);
	case 0x8800: /* c.sb */
		return found(access, true, 1, false, short_reg);
	case 0x8c00: /* c.sh */
		return !(insn & 0x40) &&
		       found(access, true, 2, false, short_reg);
	}
	return false;
}

bool khv_decode(u32 insn, struct khv_access *access)
{
	u32 funct3 = insn >> 12 & 7, width = 1 << (funct3 & 3);

	if ((insn & 3) != 3)
		return decode_compressed(insn, access);
	if ((insn & 0x7f) == OPCODE_LOAD && width <= 4)
		return found(access, false, width, funct3 < 4, insn >> 7);
	if ((insn & 0x7f) == OPCODE_STORE && funct3 <= 2)
		return found(access, true, width, false, insn >> 20);
	return false;
}
