/* SPDX-License-Identifier: BSD-2-Clause */
/* Known chips, and where on any chip a pool is out of the boot loader's way. */

#include "socs.h"

#define MIB (1ULL << 20)
/* Boot loaders load files within this much of the start of memory. */
#define LOADING_ROOM (256 * MIB)
/* U-Boot moves itself into this much below the end of memory, or below 4 GiB. */
#define LOADER_ROOM (128 * MIB)

const struct khv_soc khv_socs[] = {
	{
		.compatible = "starfive,jh7110",
		.seals	    = true,
		/* The power controller's I2C bus; the GPIOs up to the watchdog. */
		.guarded = { 2,
			     { { 0x12050000, 0x10000 },
			       { 0x13040000, 0x40000 } } },
		/* Memory again, uncached. */
		.aliases = { 1, { { 0x400000000, 0x400000000 } } },
		/* The end of U-Boot's buffer for a compressed kernel. */
		.loader_end = 0x8c000000,
	},
	{
		.compatible = "eswin,eic7700",
		/* Each die's memory uncached, and both dies' interleaved. */
		.aliases = { 3,
			     { { 0x4000000000, 0x2000000000 },
			       { 0xc000000000, 0x4000000000 },
			       { 0x10000000000, 0x2000000000 } } },
	},
	{
		.compatible = "spacemit,k1",
		/* The power controller's I2C bus, and the watchdog. */
		.guarded    = { 2,
				{ { 0xd401d000, 0x1000 },
				  { 0xd4080000, 0x1000 } } },
		.loader_end = 0x34000000,
		.dma_end    = 0x80000000,
	},
	{
		.compatible = "sifive,hifive-unleashed-a00",
		.seals	    = true,
		.guarded    = { 1, { { 0x10060000, 0x1000 } } },
		/* U-Boot's buffer for a compressed kernel. */
		.loader_end = 0x94000000,
	},
	{ .compatible = "riscv-virtio",
	  .seals      = true,
	  .guarded    = { 1, { { 0x100000, 0x1000 } } } },
	{ 0 },
};

/* The largest run of whole grains from "start" to "end" with nothing taken. */
static struct khv_range largest(u64 start, u64 end,
				const struct khv_range *taken, u32 count)
{
	struct khv_range best = { 0 };
	u64 run		      = 0;

	for (u64 at = (start + KHV_MEMORY_GRAIN - 1) & -KHV_MEMORY_GRAIN;
	     at + KHV_MEMORY_GRAIN <= end; at += KHV_MEMORY_GRAIN) {
		run += KHV_MEMORY_GRAIN;
		if (at - (4096 * MIB - LOADER_ROOM) < LOADER_ROOM)
			run = 0;
		for (u32 i = 0; i < count; i++) {
			if (at - taken[i].base < taken[i].size ||
			    taken[i].base - at < KHV_MEMORY_GRAIN)
				run = 0;
		}
		if (run > best.size)
			best = (struct khv_range){ at + KHV_MEMORY_GRAIN - run,
						   run };
	}
	return best;
}

struct khv_range khv_carve(const struct khv_soc *soc,
			   const struct khv_partition *memory,
			   const struct khv_range *taken, u32 count, u64 size)
{
	struct khv_range best = { 0 }, room;
	u64 total = 0, lowest = -1ULL;

	for (u32 i = 0; i < memory->count; i++) {
		total += memory->ranges[i].size;
		if (memory->ranges[i].base + LOADING_ROOM < lowest)
			lowest = memory->ranges[i].base + LOADING_ROOM;
	}
	if (lowest < soc->loader_end)
		lowest = soc->loader_end;
	for (u32 i = 0; i < memory->count; i++) {
		room = memory->ranges[i];
		if (room.size > LOADER_ROOM && room.base <= soc->dma_end - 1)
			room = largest(room.base > lowest ? room.base : lowest,
				       room.base + room.size - LOADER_ROOM,
				       taken, count);
		else
			room.size = 0;
		if (room.size > best.size)
			best = room;
	}
	size = (size == KHV_POOL_BY_DEFAULT ? total / 4 : size) &
	       -KHV_MEMORY_GRAIN;
	if (!size || best.size <= KHV_CONTROL_SIZE)
		return (struct khv_range){ 0 };
	if (size > best.size - KHV_CONTROL_SIZE)
		return best;
	size += KHV_CONTROL_SIZE;
	return (struct khv_range){ best.base + best.size - size, size };
}
