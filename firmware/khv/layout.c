/* SPDX-License-Identifier: BSD-2-Clause */
/*
 * Where the control region and the pool are, and what a seal must close: from
 * the khv,root node if there is one, and from what we know of the chip.
 */

#include <libfdt.h>
#include <sbi/sbi_console.h>
#include <sbi_utils/fdt/fdt_helper.h>

#include "opensbi.h"
#include "socs.h"

#define MOST_TAKEN 64

/* `khv board firmware` changes this in the image. */
static const volatile u64 setting[] = { KHV_POOL_SETTING, KHV_POOL_BY_DEFAULT };

/*
 * Reads the region that a phandle names. It must be memory that the root could
 * use itself.
 */
static bool read_region(const void *fdt, fdt32_t phandle,
			struct khv_range *range)
{
	int node = fdt_node_offset_by_phandle(fdt, fdt32_to_cpu(phandle));

	return node >= 0 &&
	       !fdt_get_node_addr_size(fdt, node, 0, &range->base,
				       &range->size) &&
	       range->base + range->size > range->base &&
	       !((range->base | range->size) % KHV_MEMORY_GRAIN) &&
	       khv_machine_is_roots(range->base, range->size);
}

static u64 read_u64(const fdt32_t *cells)
{
	return (u64)fdt32_to_cpu(cells[0]) << 32 | fdt32_to_cpu(cells[1]);
}

static bool read_regions(const void *fdt, const fdt32_t *cells, int size)
{
	struct khv_range control, range;

	if (size < 8 || size > 4 * (1 + KHV_MAX_RANGES) ||
	    !read_region(fdt, cells[0], &control) ||
	    control.size < KHV_CONTROL_SIZE)
		return false;
	for (int i = 1; i < size / 4; i++) {
		if (!read_region(fdt, cells[i], &range) ||
		    khv_partition_overlaps(&khv.pool, range.base, range.size))
			return false;
		khv.pool.ranges[khv.pool.count++] = range;
	}
	khv.control = control.base;
	return !khv_partition_overlaps(&khv.pool, control.base, control.size);
}

/*
 * Adds a property's ranges to a list, but for those that it has already. A
 * guarded range stays readable, so it must not be one that OpenSBI closes.
 */
static bool read_ranges(const void *fdt, int node, const char *name,
			struct khv_partition *list)
{
	int size;
	const fdt32_t *cells = fdt_getprop(fdt, node, name, &size);

	for (; cells && size >= 16; size -= 16, cells += 4) {
		struct khv_range range = { read_u64(cells),
					   read_u64(cells + 2) };

		if (khv_partition_contains(list, range.base, range.size) ||
		    (list == &khv.guarded &&
		     !khv_machine_is_roots(range.base, range.size)))
			continue;
		if (list->count == KHV_MAX_RANGES || !range.size ||
		    (range.base | range.size) % khv.pmp_grain)
			return false;
		list->ranges[list->count++] = range;
	}
	return !cells || !size;
}

/* Appends a node's "reg". The count goes on beyond the room. */
static void read_reg(const void *fdt, int node, struct khv_range *list,
		     u32 *count, u32 room)
{
	int parent = fdt_parent_offset(fdt, node), size = 0;
	int entry = 4 * (fdt_address_cells(fdt, parent) +
			 fdt_size_cells(fdt, parent));

	fdt_getprop(fdt, node, "reg", &size);
	for (int i = 0; entry > 0 && i < size / entry; i++, ++*count) {
		if (*count < room)
			fdt_get_node_addr_size(fdt, node, i, &list[*count].base,
					       &list[*count].size);
	}
}

static u64 chosen_address(const void *fdt, const char *name)
{
	int size;
	const fdt32_t *cells =
		fdt_getprop(fdt, fdt_path_offset(fdt, "/chosen"), name, &size);

	return !cells ? 0 : size == 8 ? read_u64(cells) : fdt32_to_cpu(*cells);
}

/* U-Boot copies these nodes into any other tree that it gives Linux. */
static bool reserve(void *fdt, const char *name, u64 base, u64 size)
{
	int parent = fdt_path_offset(fdt, "/reserved-memory"), node;
	char whole[32];

	sbi_snprintf(whole, sizeof(whole), "%s@%lx", name, (ulong)base);
	node = fdt_add_subnode(fdt, parent, whole);
	return node >= 0 &&
	       !fdt_appendprop_addrrange(fdt, parent, node, "reg", base, size);
}

/* Takes the two regions out of memory, and says so in the tree. */
static bool carve(void *fdt, const struct khv_soc *soc)
{
	/* Too large for a stack. */
	static struct khv_range taken[MOST_TAKEN];
	u64 initrd		    = chosen_address(fdt, "linux,initrd-start");
	struct khv_partition memory = { 0 };
	struct khv_range both, *pool = &khv.pool.ranges[0];
	u32 count = 2;
	int node  = -1;

	if (!setting[1] || fdt_open_into(fdt, fdt, fdt_totalsize(fdt) + 256))
		return false;
	taken[0] = (struct khv_range){ (u64)fdt, fdt_totalsize(fdt) };
	taken[1] = (struct khv_range){
		initrd, chosen_address(fdt, "linux,initrd-end") - initrd
	};
	for (int i = 0; i < fdt_num_mem_rsv(fdt) && count < MOST_TAKEN;
	     i++, count++)
		fdt_get_mem_rsv(fdt, i, &taken[count].base, &taken[count].size);
	while ((node = fdt_node_offset_by_prop_value(fdt, node, "device_type",
						     "memory", 7)) >= 0)
		read_reg(fdt, node, memory.ranges, &memory.count,
			 KHV_MAX_RANGES);
	memory.count = MIN(memory.count, KHV_MAX_RANGES);
	/* OpenSBI has put its own memory there. */
	fdt_for_each_subnode(node, fdt,
			     fdt_path_offset(fdt, "/reserved-memory"))
		read_reg(fdt, node, taken, &count, MOST_TAKEN);
	if (count >= MOST_TAKEN)
		return false;

	both = khv_carve(soc, &memory, taken, count, setting[1]);
	if (!both.size || !khv_machine_is_roots(both.base, both.size))
		return false;
	khv.control    = both.base;
	khv.is_news    = true;
	khv.pool.count = 1;
	*pool	       = (struct khv_range){ both.base + KHV_CONTROL_SIZE,
					     both.size - KHV_CONTROL_SIZE };
	return reserve(fdt, "khv-pool", pool->base, pool->size) &&
	       reserve(fdt, "khv-control", khv.control, KHV_CONTROL_SIZE);
}

bool khv_layout_probe(void *fdt)
{
	int node = fdt_node_offset_by_compatible(fdt, -1, "khv,root"), size;
	const struct khv_soc *soc = khv_socs;
	const fdt32_t *cells = fdt_getprop(fdt, node, "khv,doorbell", &size);

	if (cells && size == 12) {
		khv.doorbell_address = read_u64(cells);
		khv.doorbell_value   = fdt32_to_cpu(cells[2]);
	}
	while (soc->compatible &&
	       fdt_node_check_compatible(fdt, 0, soc->compatible))
		soc++;
	/* A node with no such list keeps the root's SBI whole. */
	khv.can_seal = node < 0 ? soc->seals
				: !!fdt_getprop(fdt, node, "khv,guarded", NULL);
	if (khv.can_seal) {
		khv.guarded = soc->guarded;
		khv.aliases = soc->aliases;
		if (!read_ranges(fdt, node, "khv,guarded", &khv.guarded) ||
		    !read_ranges(fdt, node, "khv,aliases", &khv.aliases))
			return false;
	}
	cells = fdt_getprop(fdt, node, "memory-region", &size);
	return cells ? read_regions(fdt, cells, size) : carve(fdt, soc);
}
