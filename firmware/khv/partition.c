/* SPDX-License-Identifier: BSD-2-Clause */
/* Range checks and PMP planning. */

#include "partition.h"

/* Privileged specification, "Physical Memory Protection CSRs". */
#define PMP_TOR	  0x08
#define PMP_NAPOT 0x18

/* No sum of a caller's values is formed, so a range that wraps cannot pass. */
bool khv_partition_contains(const struct khv_partition *partition, u64 base,
			    u64 size)
{
	for (u32 i = 0; i < partition->count; i++) {
		const struct khv_range *range = &partition->ranges[i];
		u64 offset		      = base - range->base;

		if (offset < range->size && size <= range->size - offset)
			return true;
	}
	return false;
}

bool khv_partition_overlaps(const struct khv_partition *partition, u64 base,
			    u64 size)
{
	for (u32 i = 0; i < partition->count; i++) {
		const struct khv_range *range = &partition->ranges[i];

		if (base - range->base < range->size ||
		    range->base - base < size)
			return true;
	}
	return false;
}

void khv_pmp_entry(struct khv_pmp *plan, u8 config, u64 address)
{
	if (plan->count < KHV_PMP_PLAN) {
		plan->config[plan->count]  = config;
		plan->address[plan->count] = address;
	}
	plan->count++;
}

void khv_pmp_append(struct khv_pmp *plan, const struct khv_pmp *more)
{
	for (u32 i = 0; i < more->count; i++)
		khv_pmp_entry(plan, more->config[i % KHV_PMP_PLAN],
			      more->address[i % KHV_PMP_PLAN]);
}

void khv_pmp_add(struct khv_pmp *plan, const struct khv_partition *ranges,
		 u8 access)
{
	for (u32 i = 0; i < ranges->count; i++) {
		u64 base = ranges->ranges[i].base,
		    size = ranges->ranges[i].size;

		if (!(size & (size - 1)) && !(base & (size - 1))) {
			khv_pmp_entry(plan, PMP_NAPOT | access,
				      (base | (size / 2 - 1)) >> 2);
		} else {
			khv_pmp_entry(plan, 0, base >> 2);
			khv_pmp_entry(plan, PMP_TOR | access,
				      (base + size) >> 2);
		}
	}
}

/* Makes "own" close what "other" closes too, if that takes in nothing more. */
static bool absorb(u64 *own, u64 other)
{
	/* An address ends in ones, as many as its range is large. */
	u64 within = *own ^ (*own + 1), others = other ^ (other + 1);

	if ((*own ^ other) == within + 1 && within == others)
		*own = (*own & other) | within;
	else if ((*own ^ other) > (within | others))
		return false;
	else if (others > within)
		*own = other;
	return true;
}

void khv_pmp_merge(struct khv_pmp *plan)
{
again:
	if (plan->count > KHV_PMP_PLAN)
		return;
	/* Up to the first entry that opens anything, their order is all one. */
	for (u32 i = 1; i < plan->count && !(plan->config[i - 1] & KHV_PMP_RWX);
	     i++) {
		for (u32 j = 0; j < i && plan->config[i] == PMP_NAPOT; j++) {
			if (plan->config[j] != PMP_NAPOT ||
			    !absorb(&plan->address[j], plan->address[i]))
				continue;
			for (plan->count--; i < plan->count; i++) {
				plan->config[i]	 = plan->config[i + 1];
				plan->address[i] = plan->address[i + 1];
			}
			goto again;
		}
	}
}
