// SPDX-License-Identifier: GPL-2.0
/*
 * The pool: reserved memory that Linux maps and has pages for, but never
 * allocates.
 */

#include "khv.h"

#include <linux/bitmap.h>
#include <linux/io.h>
#include <linux/libnvdimm.h>
#include <linux/mm.h>
#include <linux/slab.h>

static struct region {
	u64 base, end;
	/* A bit for each grain. The second is so that none is cleared twice. */
	unsigned long *claimed, *zeroed;
} regions[KHV_MAX_RANGES];
static int region_count;

phys_addr_t khv_control;

#define for_each_region(r) \
	for (struct region *r = regions; r < regions + region_count; r++)

static unsigned long grains(const struct region *region)
{
	return (region->end - region->base) / KHV_MEMORY_GRAIN;
}

int khv_memory_init(void)
{
	khv_control = khv_layout.control.base;
	for (region_count = 0; region_count < KHV_MAX_RANGES &&
			       khv_layout.pool[region_count].size;
	     region_count++) {
		struct region *region = &regions[region_count];

		region->base = khv_layout.pool[region_count].base;
		region->end = region->base + khv_layout.pool[region_count].size;
		region->claimed = kcalloc(2 * BITS_TO_LONGS(grains(region)),
					  sizeof(long), GFP_KERNEL);
		if (!region->claimed) {
			khv_memory_exit();
			return -ENOMEM;
		}
		region->zeroed =
			region->claimed + BITS_TO_LONGS(grains(region));
	}
	return 0;
}

void khv_memory_exit(void)
{
	for_each_region(region)
		kfree(region->claimed);
}

/* Finds the first free range from *start on. */
static bool next_free(const struct region *region, u64 *start, u64 *end)
{
	unsigned long first =
		find_next_zero_bit(region->claimed, grains(region),
				   (*start - region->base) / KHV_MEMORY_GRAIN);

	*start = region->base + first * KHV_MEMORY_GRAIN;
	*end = region->base +
	       find_next_bit(region->claimed, grains(region), first) *
		       KHV_MEMORY_GRAIN;
	return *start < region->end;
}

#define for_each_free_range(start, end)             \
	for_each_region(region)                     \
		for (u64 start = region->base, end; \
		     next_free(region, &start, &end); start = end)

void khv_memory_info(struct khv_info *info)
{
	for_each_region(region)
		info->pool_size += region->end - region->base;
	for_each_free_range(start, end) {
		info->pool_free += end - start;
		info->largest_free = max(info->largest_free, end - start);
	}
}

/*
 * Sets the base to the smallest free range that fits, or checks a fixed base.
 */
int khv_memory_find(struct khv_range *range, bool fixed,
		    struct khv_refusal *refusal)
{
	u64 base = range->base, size = range->size, largest = 0, best = U64_MAX;

	for_each_free_range(start, end) {
		largest = max(largest, end - start);
		if (fixed && base >= start && base < end &&
		    size <= end - base && !(base % KHV_MEMORY_GRAIN))
			return 0;
		if (!fixed && end - start >= size && end - start < best) {
			best = end - start;
			range->base = start;
		}
	}
	if (fixed && size <= largest)
		return khv_refuse(refusal, KHV_REFUSED_RANGE, base);
	return best == U64_MAX ?
		       khv_refuse(refusal, KHV_REFUSED_NO_MEMORY, largest) :
		       0;
}

u64 khv_memory_last_grain(void)
{
	return regions[region_count - 1].end - KHV_MEMORY_GRAIN;
}

/*
 * Written back too: the next owner can map the page uncached, and must not find
 * the last one's data.
 */
void khv_scrub_page(void *page)
{
	clear_page(page);
	arch_wb_cache_pmem(page, PAGE_SIZE);
}

static void mark(u64 base, u64 size, bool claimed, bool scrub)
{
	for_each_region(region) {
		for (u64 at = max(base, region->base);
		     at < min(base + size, region->end);
		     at += KHV_MEMORY_GRAIN) {
			unsigned long grain =
				(at - region->base) / KHV_MEMORY_GRAIN;

			if (scrub && !test_bit(grain, region->zeroed)) {
				for (u64 page = at;
				     page < at + KHV_MEMORY_GRAIN;
				     page += PAGE_SIZE)
					khv_scrub_page(phys_to_virt(page));
				cond_resched();
			}
			__assign_bit(grain, region->claimed, claimed);
			__assign_bit(grain, region->zeroed, !claimed);
		}
	}
}

void khv_memory_claim(u64 base, u64 size, bool scrub)
{
	mark(base, size, true, scrub);
}

void khv_memory_free(u64 base, u64 size)
{
	mark(base, size, false, true);
}

/* A free base for the range that is a multiple of "align", or 0. */
u64 khv_memory_find_aligned(u64 size, u64 align)
{
	for_each_free_range(start, end) {
		if (ALIGN(start, align) + size <= end)
			return ALIGN(start, align);
	}
	return 0;
}

/* A reserved page has one reference. Mappings and pins add theirs. */
bool khv_memory_referenced(phys_addr_t base, u64 size)
{
	for (unsigned long pfn = PHYS_PFN(base); pfn < PHYS_PFN(base + size);
	     pfn++) {
		if (page_ref_count(pfn_to_page(pfn)) > 1)
			return true;
	}
	return false;
}
