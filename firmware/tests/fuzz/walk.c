/* SPDX-License-Identifier: BSD-2-Clause */
/*
 * The page walk against the privileged specification's "Virtual Address
 * Translation Process".
 *
 * The tables lie in the pool's pages 0, 2 and 3. Page 1 is not the partition's,
 * and is poisoned.
 */

#include <sanitizer/asan_interface.h>

#include "input.h"

#define PAGE	4096ULL
#define VALID	1
#define READ	2
#define WRITE	4
#define EXECUTE 8

enum outcome { TRANSLATES, FAULTS, UNSPECIFIED };

static struct khv_partition partition;

static bool is_table(u64 address)
{
	u64 page = (address - mock.pool) / PAGE;

	return page < 4 && page != 1;
}

static u64 page_number(void)
{
	return below(4) ? mock.pool / PAGE + below(6) - 1
			: take(6) % KHV_BIT(44);
}

/*
 * A hart faults on a malformed leaf before it meets the PMP, so the firmware
 * may do as it likes.
 */
static enum outcome translate(u64 satp, u64 virt, u64 *phys)
{
	u64 mode = satp >> 60, ppn = satp % KHV_BIT(44);

	*phys = virt;
	if (mode == 0)
		return TRANSLATES;
	/* Modes 8 to 10 are Sv39, Sv48 and Sv57, whose top levels are 2 to 4. */
	for (int level = mode >= 8 && mode <= 10 ? (int)mode - 6 : -1;
	     level >= 0; level--) {
		u64 pte, pages = KHV_BIT(9 * level);

		if (!is_table(ppn * PAGE))
			return FAULTS;
		pte = ((u64 *)(ppn * PAGE))[virt / PAGE / pages % 512];
		ppn = (pte >> 10) % KHV_BIT(44);
		if (!(pte & VALID))
			return FAULTS;
		if ((pte & (READ | WRITE)) == WRITE)
			return UNSPECIFIED;
		if (!(pte & (READ | EXECUTE)))
			continue;
		if (pte >> 63) {
			if (level || ppn % 16 != 8)
				return UNSPECIFIED;
			ppn -= 8;
			pages = 16;
		}
		*phys = ppn * PAGE + virt % (pages * PAGE);
		return ppn % pages ? UNSPECIFIED : TRANSLATES;
	}
	return FAULTS;
}

int LLVMFuzzerTestOneInput(const u8 *data, size_t size)
{
	u64 satp, virt, expected, phys = 0;
	enum outcome outcome;
	bool found;

	if (!partition.count) {
		mock_reset();
		partition = (struct khv_partition){ 2,
						    { { mock.pool, PAGE },
						      { mock.pool + 2 * PAGE,
							2 * PAGE } } };
		ASAN_POISON_MEMORY_REGION((void *)(mock.pool + PAGE), PAGE);
		ASAN_POISON_MEMORY_REGION((void *)(mock.pool + 4 * PAGE),
					  4 * PAGE);
	}
	memset((void *)mock.pool, 0, PAGE);
	memset((void *)(mock.pool + 2 * PAGE), 0, 2 * PAGE);

	input = (struct input){ data, size };
	satp  = (u64)below(16) << 60;
	satp |= take(2) << 44;
	satp |= page_number();
	virt = take(8);
	/* Only the entries that this address can reach matter. */
	for (u32 i = 0; i < 16 && input.left; i++) {
		u64 *table = (u64 *)(mock.pool + below(4) * PAGE);
		u64 pte	   = page_number() << 10;

		pte |= take(1);
		pte |= take(1) << 56;
		if (is_table((u64)table))
			table[virt >> (12 + 9 * below(5)) & 511] = pte;
	}

	outcome = translate(satp, virt, &expected);
	found	= khv_translate(&partition, satp, virt, &phys);
	if (outcome != UNSPECIFIED)
		EQUAL(found, outcome == TRANSLATES);
	if (outcome == TRANSLATES)
		EQUAL(phys, expected);
	return 0;
}
