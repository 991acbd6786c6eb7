// SPDX-License-Identifier: GPL-2.0
/* Where the firmware has its memory, and whether Linux keeps out of that. */

#include "khv.h"

#include <linux/capability.h>
#include <linux/io.h>
#include <linux/mm.h>
#include <linux/of_address.h>
#include <linux/uaccess.h>

struct khv_layout khv_layout;

static void ask(u32 list, struct khv_range *ranges, u32 count)
{
	for (u32 i = 0; i < count; i++) {
		ranges[i].base = khv_sbi(KHV_SBI_LAYOUT, list, i, 0).value;
		ranges[i].size = khv_sbi(KHV_SBI_LAYOUT, list, i, 1).value;
	}
}

static struct khv_range range_of(struct device_node *node)
{
	struct resource range;

	if (!node || of_address_to_resource(node, 0, &range))
		return (struct khv_range){};
	return (struct khv_range){ range.start, resource_size(&range) };
}

static struct khv_range region_of(struct device_node *node, int index)
{
	struct device_node *target __free(device_node) =
		of_parse_phandle(node, "memory-region", index);

	return range_of(target);
}

/*
 * With "no-map" there are no pages for O_DIRECT; with "reusable", Linux has its
 * data there.
 */
static bool is_reserved(struct khv_range wanted)
{
	struct device_node *all __free(device_node) =
		of_find_node_by_path("/reserved-memory");
	bool found = false;

	for_each_available_child_of_node_scoped(all, node) {
		struct khv_range range = range_of(node);

		found |= range.base <= wanted.base &&
			 range.base + range.size >= wanted.base + wanted.size &&
			 !of_property_present(node, "no-map") &&
			 !of_property_present(node, "reusable");
	}
	for (u64 at = 0; found && at < wanted.size; at += KHV_MEMORY_GRAIN) {
		unsigned long pfn = PHYS_PFN(wanted.base + at);

		found = pfn_valid(pfn) && PageReserved(pfn_to_page(pfn));
	}
	return found;
}

/* Firmware that cannot tell is taken to have the same node as Linux. */
struct khv_refusal khv_layout_init(struct device_node *node)
{
	struct khv_layout *layout = &khv_layout;

	if (khv_all_features() & KHV_FEATURE_LAYOUT) {
		ask(KHV_LIST_CONTROL, &layout->control, 1);
		ask(KHV_LIST_POOL, layout->pool, KHV_MAX_RANGES);
		ask(KHV_LIST_GUARDED, layout->guarded, KHV_MAX_RANGES);
		ask(KHV_LIST_ALIASES, layout->aliases, KHV_MAX_RANGES);
	} else if (node) {
		layout->control = region_of(node, 0);
		for (int i = 0; i < KHV_MAX_RANGES; i++)
			layout->pool[i] = region_of(node, i + 1);
	}
	if (!layout->control.size || !layout->pool[0].size)
		return (struct khv_refusal){ KHV_REFUSED_NO_POOL };
	for (int i = -1; i < KHV_MAX_RANGES; i++) {
		struct khv_range range =
			i < 0 ? layout->control : layout->pool[i];

		if (range.size && !is_reserved(range))
			return (struct khv_refusal){ KHV_REFUSED_NOT_RESERVED,
						     range.base };
	}
	return (struct khv_refusal){};
}

/* Linux exports its function for a load, but not that for a store. */
static int store_nofault(void __iomem *word)
{
	u32 zero = 0;

	__put_kernel_nofault((__force u32 *)word, &zero, u32, fault);
	return 0;
fault:
	return -EFAULT;
}

/* For `khv selftest`. /dev/mem would not map what it has to try. */
int khv_touch(struct khv_touch *request)
{
	void __iomem *word;
	u32 value;

	if (!capable(CAP_SYS_RAWIO))
		return -EPERM;
	word = request->address % 4 ? NULL : ioremap(request->address, 4);
	if (!word)
		return khv_refuse(&request->refusal, KHV_REFUSED_ARGUMENT,
				  request->address);
	if (request->store)
		request->faulted = !!store_nofault(word);
	else
		request->faulted =
			!!get_kernel_nofault(value, (__force u32 *)word);
	iounmap(word);
	return 0;
}
