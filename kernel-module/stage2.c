// SPDX-License-Identifier: GPL-2.0
/*
 * Building Sv39x4 tables, which a hart's G-stage and an IOMMU's second stage
 * both read.
 */

#include "khv.h"

#include <linux/io.h>
#include <linux/sizes.h>

#define VALID 0x01
/* Readable, writable, user (as this stage requires), accessed and dirty. */
#define LEAF 0xd7

static u64 *descend(struct khv_stage2 *tables, u64 *entry)
{
	if (!*entry) {
		void *table = tables->new_table(tables);

		if (!table)
			return NULL;
		*entry = virt_to_pfn(table) << 10 | VALID;
	}
	return pfn_to_virt(*entry >> 10);
}

/* For a struct khv_stage2, with 2 MiB pages where it can. */
bool khv_stage2_map(void *stage2, u64 address, u64 physical, u64 size)
{
	struct khv_stage2 *tables = stage2;

	if (address + size > BIT_ULL(41))
		return false;
	for (u64 step; size; address += step, physical += step, size -= step) {
		u64 *table = descend(tables, &tables->root[address >> 30]),
		    *entry;

		if (!table)
			return false;
		entry = &table[address >> 21 & 511];
		step = size >= SZ_2M && IS_ALIGNED(address | physical, SZ_2M) ?
			       SZ_2M :
			       PAGE_SIZE;
		if (step == PAGE_SIZE) {
			table = descend(tables, entry);
			if (!table)
				return false;
			entry = &table[address >> 12 & 511];
		}
		*entry = PHYS_PFN(physical) << 10 | LEAF;
	}
	return true;
}
