/* SPDX-License-Identifier: BSD-2-Clause */
/*
 * The decoder against a table of encodings, and a whole fault against what the
 * table says it does.
 */

#include "decode.h"
#include "input.h"

/* The register is "first" plus the field of "bits" bits at "shift". */
static const struct encoding {
	u32 mask, match;
	bool store, sign_extend;
	u8 width, first, shift, bits;
} encodings[] = {
	{ 0x707f, 0x0003, false, true, 1, 0, 7, 5 },  /* lb */
	{ 0x707f, 0x1003, false, true, 2, 0, 7, 5 },  /* lh */
	{ 0x707f, 0x2003, false, true, 4, 0, 7, 5 },  /* lw */
	{ 0x707f, 0x4003, false, false, 1, 0, 7, 5 }, /* lbu */
	{ 0x707f, 0x5003, false, false, 2, 0, 7, 5 }, /* lhu */
	{ 0x707f, 0x6003, false, false, 4, 0, 7, 5 }, /* lwu */
	{ 0x707f, 0x0023, true, false, 1, 0, 20, 5 }, /* sb */
	{ 0x707f, 0x1023, true, false, 2, 0, 20, 5 }, /* sh */
	{ 0x707f, 0x2023, true, false, 4, 0, 20, 5 }, /* sw */
	{ 0xe003, 0x4000, false, true, 4, 8, 2, 3 },  /* c.lw */
	{ 0xe003, 0xc000, true, false, 4, 8, 2, 3 },  /* c.sw */
	{ 0xe003, 0x4002, false, true, 4, 0, 7, 5 },  /* c.lwsp */
	{ 0xe003, 0xc002, true, false, 4, 0, 2, 5 },  /* c.swsp */
	{ 0xfc03, 0x8000, false, false, 1, 8, 2, 3 }, /* c.lbu */
	{ 0xfc43, 0x8400, false, false, 2, 8, 2, 3 }, /* c.lhu */
	{ 0xfc43, 0x8440, false, true, 2, 8, 2, 3 },  /* c.lh */
	{ 0xfc03, 0x8800, true, false, 1, 8, 2, 3 },  /* c.sb */
	{ 0xfc43, 0x8c00, true, false, 2, 8, 2, 3 },  /* c.sh */
};

static struct khv_hart *self;
static u32 answer;

static const struct encoding *look_up(u32 insn)
{
	for (u32 i = 0; i < COUNT(encodings); i++) {
		if ((insn & encodings[i].mask) == encodings[i].match)
			return &encodings[i];
	}
	return NULL;
}

static u32 register_of(const struct encoding *encoding, u32 insn)
{
	return encoding->first +
	       (insn >> encoding->shift) % KHV_BIT(encoding->bits);
}

static void check_decoder(u32 insn)
{
	const struct encoding *encoding = look_up(insn);
	struct khv_access access;

	EQUAL(khv_decode(insn, &access), encoding != NULL);
	if (encoding) {
		EQUAL(access.store, encoding->store);
		EQUAL(access.sign_extend, encoding->sign_extend);
		EQUAL(access.width, encoding->width);
		EQUAL(access.reg, register_of(encoding, insn));
	}
}

static void daemon_answers(void)
{
	struct khv_slot_page *page = khv_slot_page(self->runs, 0);

	page->reply = page->request >> KHV_ACCESS_TAG_SHIFT
					       << KHV_ACCESS_TAG_SHIFT |
		      answer;
}

/*
 * The instruction lies at the very end of the guest's memory, and may not fit.
 */
static void check_fault(u32 insn)
{
	struct khv_slot_page *page = khv_slot_page(self->runs, 0);
	u64 room = 2 * below(4), pc = memory_of(1) + 4 * MIB - room,
	    length = (insn & 3) == 3 ? 4 : 2;
	u64 regs[32], expected[32], start = pc, offset = below(8), ones;
	u32 tinst			= below(2) ? insn | 1 : 0, reg;
	const struct encoding *encoding = look_up(tinst ? tinst | 2 : insn);
	bool handled;

	memcpy((void *)pc, &insn, room < 4 ? room : 4);
	answer = take(4);
	for (u32 i = 0; i < 32; i++)
		regs[i] = expected[i] = 0x8182838485868788 * (i + 1);
	handled = khv_window_fault(self, regs, &pc, 0,
				   khv.control + KHV_WINDOW_SLOTS + offset,
				   tinst);
	EQUAL(handled, encoding && offset % encoding->width == 0 &&
			       (tinst || length <= room));
	if (!handled)
		EQUAL(pc - start, 0);
	else if (!tinst)
		EQUAL(pc - start, length);
	else
		EQUAL(pc - start, tinst & 2 ? 4 : 2);

	if (handled) {
		reg  = register_of(encoding, insn);
		ones = KHV_BIT(8 * encoding->width) - 1;
		EQUAL(!!(page->request & KHV_ACCESS_WRITE), encoding->store);
		EQUAL((u32)page->request,
		      encoding->store && reg ? expected[reg] & ones : 0);
		if (!encoding->store && reg)
			expected[reg] =
				encoding->sign_extend &&
						(answer & ones) > ones / 2
					? answer | ~ones
					: answer & ones;
	}
	EQUAL(memcmp(regs, expected, sizeof(regs)), 0);
}

int LLVMFuzzerTestOneInput(const u8 *data, size_t size)
{
	u32 insn;

	if (!self) {
		mock_reset();
		self				   = run(1, 1);
		khv_slot_page(self->runs, 0)->kind = KHV_SLOT_UART;
		mock.meanwhile			   = daemon_answers;
	}
	input = (struct input){ data, size };
	insn  = take(4);
	check_decoder(insn);
	check_fault(insn);
	return 0;
}
