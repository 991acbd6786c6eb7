/* SPDX-License-Identifier: BSD-2-Clause */
/* What we know of chips that their device trees do not say. */

#ifndef KHV_SOCS_H
#define KHV_SOCS_H

#include "partition.h"

struct khv_soc {
	const char *compatible;
	/* Whether guests can be sealed with no word of that in the tree. */
	bool seals;
	/* The registers that reset the board. */
	struct khv_partition guarded;
	struct khv_partition aliases;
	/* The boot loader loads files below this. */
	u64 loader_end;
	/* If not 0: devices find memory at the harts' addresses only below this. */
	u64 dma_end;
};

/* It ends with one that has no name, for every other chip. */
extern const struct khv_soc khv_socs[];

/*
 * Finds room for the control region and a pool of up to "size" bytes right
 * after it, in the largest part of "memory" that is not "taken".
 */
struct khv_range khv_carve(const struct khv_soc *soc,
			   const struct khv_partition *memory,
			   const struct khv_range *taken, u32 count, u64 size);

#endif
