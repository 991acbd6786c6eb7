/* SPDX-License-Identifier: BSD-2-Clause */
/*
 * Prints how many PMP entries the firmware plans for a board: the root's, while
 * a sealed guest with a device runs, and that guest's own. The guarded ranges follow. The arguments are
 * "KIND BASE SIZE", any number of times, with the kinds closed (by OpenSBI),
 * guarded, memory and device. The first is the chip's compatible string.
 */

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "khv.h"
#include "socs.h"

int main(int count, char **words)
{
	struct khv_partition closed = { 0 };
	struct khv_guest *guest	    = &khv.guests[0];
	struct khv_pmp root, own;

	guest->partition = &khv.partitions[0];
	for (const struct khv_soc *soc = khv_socs; soc->compatible; soc++) {
		if (!strcmp(soc->compatible, words[1])) {
			khv.guarded = soc->guarded;
			khv.aliases = soc->aliases;
		}
	}
	for (int i = 2; i + 2 < count; i += 3) {
		struct khv_partition *to = &guest->devices;

		if (!strcmp(words[i], "closed"))
			to = &closed;
		else if (!strcmp(words[i], "guarded"))
			to = &khv.guarded;
		else if (!strcmp(words[i], "memory"))
			to = guest->partition;
		if (khv_partition_contains(to, strtoull(words[i + 1], NULL, 0),
					   strtoull(words[i + 2], NULL, 0)))
			continue;
		if (to->count == KHV_MAX_RANGES)
			return 1;
		to->ranges[to->count].base   = strtoull(words[i + 1], NULL, 0);
		to->ranges[to->count++].size = strtoull(words[i + 2], NULL, 0);
	}
	khv_pmp_add(&khv.root_pmp, &closed, 0);
	khv_pmp_merge(&khv.root_pmp);
	khv_pmp_entry(&khv.root_pmp, 0x18 | KHV_PMP_RWX, -1ULL);
	guest->private_size =
		guest->partition->ranges[0].size - KHV_MEMORY_GRAIN;
	khv_root_plan(&root, true);
	khv_guest_plan(guest, &own);
	printf("%u %u\n", root.count, own.count);
	for (u32 i = 0; i < khv.guarded.count; i++)
		printf("%lu %lu\n", khv.guarded.ranges[i].base,
		       khv.guarded.ranges[i].size);
	return 0;
}
