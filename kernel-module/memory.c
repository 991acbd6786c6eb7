// SPDX-License-Identifier: GPL-2.0
/* The pool: reserved memory that Linux maps and has pages for, but never allocates. */

#include "khv.h"

#include <linux/bitmap.h>
#include <linux/io.h>
#include <linux/mm.h>
#include <linux/of_address.h>

#define MAX_REGIONS 8

static struct region {
	u64 base, end;
	unsigned long *zeroed;	/* one bit for each grain, so that none is cleared twice */
} regions[MAX_REGIONS];
static int region_count;

phys_addr_t khv_control;

#define for_each_region(r) for (struct region *r = regions; r < regions + region_count; r++)

static int read_region(struct device_node *node, int index, struct region *region)
{
	struct device_node *target __free(device_node) = of_parse_phandle(node, "memory-region", index);
	struct resource range;

	if (!target || of_address_to_resource(target, 0, &range))
		return -ENOENT;
	/* With "no-map" there are no pages for O_DIRECT; with "reusable", Linux has its data there. */
	if (of_property_present(target, "no-map") || of_property_present(target, "reusable"))
		return -EINVAL;
	for (u64 at = range.start; at <= range.end; at += KHV_MEMORY_GRAIN) {
		if (!pfn_valid(PHYS_PFN(at)) || !PageReserved(pfn_to_page(PHYS_PFN(at))))
			return -EINVAL;
	}
	region->base = range.start;
	region->end = range.end + 1;
	return 0;
}

int khv_memory_init(struct device_node *node)
{
	int count = node ? of_count_phandle_with_args(node, "memory-region", NULL) - 1 : 0;
	struct region control;

	if (count < 1 || count > MAX_REGIONS || read_region(node, 0, &control))
		return -EINVAL;
	khv_control = control.base;

	for (region_count = 0; region_count < count; region_count++) {
		struct region *region = &regions[region_count];

		if (!read_region(node, region_count + 1, region))
			region->zeroed = bitmap_zalloc((region->end - region->base) / KHV_MEMORY_GRAIN,
						       GFP_KERNEL);
		if (!region->zeroed) {
			khv_memory_exit();
			return -EINVAL;
		}
	}
	return 0;
}

void khv_memory_exit(void)
{
	for_each_region(region)
		bitmap_free(region->zeroed);
}

/* Finds the first free range from *start on. Guests are few, and are the only record of use. */
static bool next_free(const struct region *region, u64 *start, u64 *end)
{
	struct khv_guest *guest;
	u64 before;

	do {
		before = *start;
		*end = region->end;
		khv_for_each_guest(guest, n) {
			u64 base = guest->records->memory_base, size = guest->records->memory_size;

			if (*start - base < size)
				*start = base + size;
			else if (base > *start)
				*end = min(*end, base);
		}
	} while (*start != before);
	return *start < region->end;
}

#define for_each_free_range(start, end) \
	for_each_region(region) \
		for (u64 start = region->base, end; next_free(region, &start, &end); start = end)

void khv_memory_info(struct khv_info *info)
{
	for_each_region(region)
		info->pool_size += region->end - region->base;
	for_each_free_range(start, end) {
		info->pool_free += end - start;
		info->largest_free = max(info->largest_free, end - start);
	}
}

/* Sets memory_base to the smallest free range that fits, or checks the base that was asked for. */
int khv_memory_find(struct khv_create *request)
{
	u64 base = request->memory_base, size = request->memory_size, largest = 0, best = U64_MAX;
	bool fixed = request->flags & KHV_CREATE_FIXED_BASE;

	for_each_free_range(start, end) {
		largest = max(largest, end - start);
		if (fixed && base >= start && base < end && size <= end - base &&
		    !(base % KHV_MEMORY_GRAIN))
			return 0;
		if (!fixed && end - start >= size && end - start < best) {
			best = end - start;
			request->memory_base = start;
		}
	}
	if (fixed && size <= largest)
		return khv_refuse(&request->refusal, KHV_REFUSED_RANGE, base);
	return best == U64_MAX ? khv_refuse(&request->refusal, KHV_REFUSED_NO_MEMORY, largest) : 0;
}

static void set_zeroed(u64 base, u64 size, bool zeroed)
{
	for_each_region(region) {
		for (u64 at = max(base, region->base); at < min(base + size, region->end);
		     at += KHV_MEMORY_GRAIN) {
			unsigned long grain = (at - region->base) / KHV_MEMORY_GRAIN;

			if (zeroed && !test_bit(grain, region->zeroed)) {
				for (u64 page = at; page < at + KHV_MEMORY_GRAIN; page += PAGE_SIZE)
					clear_page(phys_to_virt(page));
				cond_resched();
			}
			__assign_bit(grain, region->zeroed, zeroed);
		}
	}
}

void khv_memory_scrub(u64 base, u64 size)
{
	set_zeroed(base, size, true);
}

void khv_memory_use(u64 base, u64 size)
{
	set_zeroed(base, size, false);
}

/* A reserved page has one reference. Mappings and pins add theirs. */
bool khv_memory_referenced(phys_addr_t base, u64 size)
{
	for (unsigned long pfn = PHYS_PFN(base); pfn < PHYS_PFN(base + size); pfn++) {
		if (page_ref_count(pfn_to_page(pfn)) > 1)
			return true;
	}
	return false;
}
