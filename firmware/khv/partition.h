/* SPDX-License-Identifier: BSD-2-Clause */
/*
 * Partitions: the address ranges that PMP opens to a guest, and closes
 * everything else.
 */

#ifndef KHV_PARTITION_H
#define KHV_PARTITION_H

#include "base.h"

#define KHV_PMP_PLAN 32
#define KHV_PMP_R    1
#define KHV_PMP_RW   3
#define KHV_PMP_RWX  7

struct khv_partition {
	u32 count;
	struct khv_range ranges[KHV_MAX_RANGES];
};

/*
 * Values for pmpcfg and pmpaddr. Every entry from count on is off. count may
 * exceed the room.
 */
struct khv_pmp {
	u32 count;
	u8 config[KHV_PMP_PLAN];
	u64 address[KHV_PMP_PLAN];
};

bool khv_partition_contains(const struct khv_partition *partition, u64 base,
			    u64 size);
bool khv_partition_overlaps(const struct khv_partition *partition, u64 base,
			    u64 size);
void khv_pmp_entry(struct khv_pmp *plan, u8 config, u64 address);
void khv_pmp_append(struct khv_pmp *plan, const struct khv_pmp *more);
/* Saves entries, where two that close ranges can be one. */
void khv_pmp_merge(struct khv_pmp *plan);
/*
 * Gives S-mode this access to the ranges. What no entry matches, it is denied.
 */
void khv_pmp_add(struct khv_pmp *plan, const struct khv_partition *ranges,
		 u8 access);

/*
 * Translates as the hart did under satp, reading page tables only inside the
 * partition.
 */
bool khv_translate(const struct khv_partition *partition, u64 satp, u64 virt,
		   u64 *phys);

#endif
