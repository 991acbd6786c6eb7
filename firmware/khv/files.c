/* SPDX-License-Identifier: BSD-2-Clause */
/*
 * A guest that owns its harts' interrupt files, so that IPIs and MSIs reach it
 * with no trap.
 *
 * A file belongs to one hart of the board, and PMP cannot move it. So each of
 * such a guest's harts is always run by the same one, which stays reserved.
 */

#include "khv.h"

#define FILE_SIZE 4096

/* A VM guest has the first guest file of each hart. 0 if there is none. */
u64 khv_file(const struct khv_guest *guest, u64 index)
{
	if (index >= guest->files.count)
		return 0;
	return khv.harts[guest->files.harts[index]].file +
	       (khv_is_vm(guest) ? FILE_SIZE : 0);
}

/* Opens all of a hart's files below M-level. Neighbours share a range. */
static bool add_pages(struct khv_partition *pages, u64 base)
{
	struct khv_range *last = &pages->ranges[pages->count - !!pages->count];

	if (pages->count && last->base + last->size == base)
		last->size += khv.file_stride;
	else if (pages->count < KHV_MAX_RANGES)
		pages->ranges[pages->count++] =
			(struct khv_range){ base, khv.file_stride };
	else
		return false;
	return true;
}

u64 khv_files_give(struct khv_guest *guest)
{
	struct khv_files files = { 0 };
	struct khv_pmp plan;

	/* The root can write to every file, and a sealed guest distrusts it. */
	if (guest->private_size)
		return KHV_REFUSED_SEALED;
	if (guest->running || guest->files.count)
		return KHV_REFUSED_STATE;
	if (khv.file_stride % khv.pmp_grain ||
	    (khv_is_vm(guest) && khv.file_stride <= FILE_SIZE))
		return KHV_REFUSED_NO_FILES;
	khv_for_each_hart(hart) {
		if (hart->reserved_for != guest)
			continue;
		if (!hart->file || files.count == guest->max_harts)
			return KHV_REFUSED_NO_FILES;
		if (!add_pages(&files.pages, hart->file))
			return KHV_REFUSED_PMP_ENTRIES;
		files.harts[files.count++] = khv_hart_id(hart);
	}
	if (files.count != guest->max_harts)
		return KHV_REFUSED_NO_FILES;
	khv_guest_plan(guest, &plan);
	khv_pmp_add(&plan, &files.pages, KHV_PMP_RW);
	if (plan.count > khv.pmp_entries)
		return KHV_REFUSED_PMP_ENTRIES;
	guest->files = files;
	return 0;
}
