/* SPDX-License-Identifier: BSD-2-Clause */
/*
 * The page walk: a fault reports a virtual address, and the device window is
 * physical.
 *
 * Permissions are not checked. The hart checked them before it met the PMP, and
 * a guest that rewrites its tables in between reaches nothing that it could not
 * map anyway.
 */

#include "partition.h"

#define SATP_BARE 0
#define SATP_SV39 8
#define SATP_SV57 10
#define PPN_MASK  (KHV_BIT(44) - 1)
#define PTE_VALID 0x1
#define PTE_LEAF  0xe
#define PTE_NAPOT KHV_BIT(63)

bool khv_translate(const struct khv_partition *partition, u64 satp, u64 virt,
		   u64 *phys)
{
	u64 mode = satp >> 60, table = (satp & PPN_MASK) << 12;

	if (mode == SATP_BARE) {
		*phys = virt;
		return true;
	}
	if (mode < SATP_SV39 || mode > SATP_SV57)
		return false;

	for (u32 shift = 30 + 9 * (mode - SATP_SV39); shift >= 12; shift -= 9) {
		u64 entry = table + (virt >> shift & 511) * 8, pte, span;

		if (!khv_partition_contains(partition, entry, 8))
			return false;
		pte = khv_peek((u64 *)entry);
		if (!(pte & PTE_VALID))
			return false;
		table = (pte >> 10 & PPN_MASK) << 12;
		if (pte & PTE_LEAF) {
			/* Svnapot defines one size, 64 KiB. */
			span = KHV_BIT(
				shift == 12 && (pte & PTE_NAPOT) ? 16 : shift);
			*phys = (table & -span) | (virt & (span - 1));
			return true;
		}
	}
	return false;
}
