/* SPDX-License-Identifier: BSD-2-Clause */
/* Range checks and PMP planning. */

#include "partition.h"

/* Privileged specification, "Physical Memory Protection CSRs". */
#define PMP_RWX		0x07
#define PMP_TOR		0x08
#define PMP_NAPOT	0x18

/* No sum of a caller's values is formed, so a range that wraps cannot pass. */
bool khv_partition_contains(const struct khv_partition *partition, u64 base, u64 size)
{
	for (u32 i = 0; i < partition->count; i++) {
		const struct khv_range *range = &partition->ranges[i];
		u64 offset = base - range->base;

		if (offset < range->size && size <= range->size - offset)
			return true;
	}
	return false;
}

bool khv_partition_overlaps(const struct khv_partition *partition, u64 base, u64 size)
{
	for (u32 i = 0; i < partition->count; i++) {
		const struct khv_range *range = &partition->ranges[i];

		if (base - range->base < range->size || range->base - base < size)
			return true;
	}
	return false;
}

static void plan_entry(struct khv_pmp *plan, u8 config, u64 address)
{
	plan->config[plan->count] = config;
	plan->address[plan->count++] = address >> 2;
}

/* S-mode is denied whatever no entry matches, so a plan holds only what is allowed. */
void khv_pmp_plan(const struct khv_partition *partition, struct khv_pmp *plan)
{
	plan->count = 0;
	for (u32 i = 0; i < partition->count; i++) {
		u64 base = partition->ranges[i].base, size = partition->ranges[i].size;

		if (!(size & (size - 1)) && !(base & (size - 1))) {
			plan_entry(plan, PMP_NAPOT | PMP_RWX, base | (size / 2 - 1));
		} else {
			plan_entry(plan, 0, base);
			plan_entry(plan, PMP_TOR | PMP_RWX, base + size);
		}
	}
}
