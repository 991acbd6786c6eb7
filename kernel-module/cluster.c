// SPDX-License-Identifier: GPL-2.0
/*
 * Clusters: partitions that hold the hypervisor, and the frames that it lends
 * to VM guests.
 */

#include "khv.h"

#include <linux/bitmap.h>
#include <linux/firmware.h>
#include <linux/io.h>
#include <linux/module.h>
#include <linux/sizes.h>
#include <linux/slab.h>
#include <linux/unaligned.h>
#include <asm/cpufeature.h>

#define HYPERVISOR_FILE "khv-hypervisor.bin"
MODULE_FIRMWARE(HYPERVISOR_FILE);

static struct khv_cluster *clusters[KHV_MAX_CLUSTERS];

#define for_each_range(cluster, r)                    \
	for (struct khv_range *r = (cluster)->ranges; \
	     r < (cluster)->ranges + KHV_MAX_RANGES && r->size; r++)

struct khv_cluster *khv_cluster(u64 number)
{
	return number - 1 < KHV_MAX_CLUSTERS ? clusters[number - 1] : NULL;
}

/*
 * The bitmap numbers frames through all the ranges, each of which is whole
 * chunks.
 */
static u32 frame_at(struct khv_cluster *cluster, unsigned long index)
{
	for_each_range(cluster, range) {
		if (index < PFN_DOWN(range->size))
			return PHYS_PFN(range->base) + index;
		index -= PFN_DOWN(range->size);
	}
	return KHV_VM_PAGE_HOLE;
}

static unsigned long index_of(struct khv_cluster *cluster, u32 frame)
{
	unsigned long before = 0;

	for_each_range(cluster, range) {
		if (PFN_PHYS(frame) - range->base < range->size)
			return before + frame - PHYS_PFN(range->base);
		before += PFN_DOWN(range->size);
	}
	return cluster->frames;
}

/*
 * Takes a zeroed frame, of which the caller's allowance says there is one. It
 * is the wished one if that is free; with no wish, the one at this offset of a
 * free chunk. Both make for 2 MiB pages.
 */
u32 khv_frame_take(struct khv_cluster *cluster, u32 wish, u32 offset)
{
	unsigned long index;

	if (wish)
		index = index_of(cluster, wish);
	else
		index = offset + bitmap_find_next_zero_area(
					 cluster->used, cluster->frames,
					 cluster->lowest_free,
					 KHV_VM_CHUNK_PAGES,
					 KHV_VM_CHUNK_PAGES - 1);
	if (index < cluster->arena || index >= cluster->frames ||
	    test_bit(index, cluster->used)) {
		index = find_next_zero_bit(cluster->used, cluster->frames,
					   cluster->lowest_free);
		cluster->lowest_free = index;
	}
	__set_bit(index, cluster->used);
	cluster->free--;
	return frame_at(cluster, index);
}

void khv_frame_give(struct khv_cluster *cluster, u32 frame)
{
	unsigned long index = index_of(cluster, frame);

	khv_scrub_page(pfn_to_virt(frame));
	__clear_bit(index, cluster->used);
	cluster->lowest_free = min_t(u32, cluster->lowest_free, index);
	cluster->free++;
}

/* Contiguous memory for a guest's tables, from the hypervisor's share. */
void *khv_tables_take(struct khv_cluster *cluster, size_t size)
{
	unsigned long index = bitmap_find_next_zero_area(
		cluster->used, cluster->arena, 0, PFN_UP(size),
		PFN_DOWN(KHV_VM_ROOT_SIZE) - 1);

	if (index + PFN_UP(size) > cluster->arena)
		return NULL;
	bitmap_set(cluster->used, index, PFN_UP(size));
	return pfn_to_virt(frame_at(cluster, index));
}

void khv_tables_give(struct khv_cluster *cluster, void *tables, size_t size)
{
	memset(tables, 0, size);
	bitmap_clear(cluster->used, index_of(cluster, virt_to_pfn(tables)),
		     PFN_UP(size));
}

static void cluster_free(struct khv_cluster *cluster)
{
	khv_sbi(KHV_SBI_PARTITION_CLEAR, KHV_MAX_GUESTS + cluster->number, 0,
		0);
	for_each_range(cluster, range)
		khv_memory_free(range->base, range->size);
	kvfree(cluster->used);
	kfree(cluster);
}

/*
 * One range if one is large enough; else the largest ones, for the fewest PMP
 * entries.
 */
static int gather(struct khv_cluster *cluster, u64 size,
		  struct khv_refusal *refusal)
{
	struct khv_info info = {};
	int err;

	khv_memory_info(&info);
	if (size > info.pool_free)
		return khv_refuse(refusal, KHV_REFUSED_NO_MEMORY,
				  info.pool_free);
	for (int i = 0; size; i++) {
		struct khv_range range = {};

		if (i == KHV_MAX_RANGES)
			return khv_refuse(refusal, KHV_REFUSED_PMP_ENTRIES, i);
		info.largest_free = 0;
		khv_memory_info(&info);
		range.size = min(size, info.largest_free);
		err = khv_memory_find(&range, false, refusal);
		if (err)
			return err;
		err = khv_ask(refusal, i, KHV_SBI_PARTITION_ADD,
			      KHV_MAX_GUESTS + cluster->number, range.base,
			      range.size);
		if (err)
			return err;
		khv_memory_claim(range.base, range.size, true);
		cluster->ranges[i] = range;
		size -= range.size;
	}
	return 0;
}

static int load_hypervisor(struct khv_cluster *cluster, struct device *device)
{
	const struct firmware *image __free(firmware) = NULL;

	if (request_firmware_direct(&image, HYPERVISOR_FILE, device) ||
	    image->size < 16 || image->size > PFN_PHYS(cluster->arena) / 2 ||
	    get_unaligned_le32(image->data + 8) != KHV_HYPERVISOR_MAGIC ||
	    get_unaligned_le32(image->data + 12) != KHV_ABI_VERSION)
		return -ENOENT;
	/*
	 * The first allocation, so at the start of the first range: that is
	 * where harts enter.
	 */
	memcpy(khv_tables_take(cluster, image->size), image->data, image->size);
	return 0;
}

static int check_create(struct khv_create_cluster *request)
{
	struct khv_refusal *refusal = &request->refusal;

	if (!riscv_isa_extension_available(NULL, h))
		return khv_refuse(refusal, KHV_REFUSED_NO_H, 0);
	if (!request->name[0] ||
	    !memchr(request->name, 0, sizeof(request->name)) ||
	    !request->size || request->size % KHV_MEMORY_GRAIN ||
	    PFN_DOWN(request->size) > INT_MAX)
		return khv_refuse(refusal, KHV_REFUSED_ARGUMENT, 0);

	request->cluster = 0;
	for (int number = KHV_MAX_CLUSTERS; number; number--) {
		if (!khv_cluster(number))
			request->cluster = number;
		else if (!strcmp(khv_cluster(number)->name, request->name))
			return khv_refuse(refusal, KHV_REFUSED_CLUSTER_EXISTS,
					  number);
	}
	return request->cluster ?
		       0 :
		       khv_refuse(refusal, KHV_REFUSED_CLUSTER_EXISTS, 0);
}

int khv_cluster_create(struct device *device,
		       struct khv_create_cluster *request)
{
	struct khv_cluster *cluster;
	int err = check_create(request);

	if (err)
		return err;
	cluster = kzalloc(sizeof(*cluster), GFP_KERNEL);
	if (!cluster)
		return -ENOMEM;
	mutex_init(&cluster->mutex);
	strscpy(cluster->name, request->name);
	cluster->number = request->cluster;
	cluster->frames = PFN_DOWN(request->size);
	cluster->used = kvcalloc(BITS_TO_LONGS(cluster->frames), sizeof(long),
				 GFP_KERNEL);
	/*
	 * Tables take 0.3% of a guest, so this is room for guests of over twice
	 * the cluster's size.
	 */
	cluster->arena = max_t(u32, cluster->frames / 128, PFN_DOWN(SZ_512K));
	cluster->lowest_free = cluster->arena;
	cluster->free = cluster->unpromised = cluster->frames - cluster->arena;

	err = cluster->used ?
		      gather(cluster, request->size, &request->refusal) :
		      -ENOMEM;
	if (!err && load_hypervisor(cluster, device))
		err = khv_refuse(&request->refusal, KHV_REFUSED_NO_HYPERVISOR,
				 0);
	if (err) {
		cluster_free(cluster);
		return err;
	}
	__module_get(THIS_MODULE);
	clusters[cluster->number - 1] = cluster;
	return 0;
}

int khv_cluster_destroy(struct khv_destroy_cluster *request)
{
	struct khv_cluster *cluster = khv_cluster(request->cluster);

	if (!cluster)
		return khv_refuse(&request->refusal, KHV_REFUSED_NO_CLUSTER,
				  request->cluster);
	khv_for_each_guest(guest) {
		if (guest->records->cluster == cluster->number)
			return khv_refuse(&request->refusal,
					  KHV_REFUSED_CLUSTER_IN_USE,
					  guest->number);
	}
	clusters[cluster->number - 1] = NULL;
	cluster_free(cluster);
	module_put(THIS_MODULE);
	return 0;
}

/* Fills in a list that is all zeros. */
void khv_clusters_list(struct khv_clusters *list)
{
	for (int i = 0; i < KHV_MAX_CLUSTERS; i++) {
		struct khv_cluster_info *info = &list->clusters[i];
		struct khv_cluster *cluster = clusters[i];

		if (!cluster)
			continue;
		guard(mutex)(&cluster->mutex);
		memcpy(info->name, cluster->name, sizeof(info->name));
		memcpy(info->ranges, cluster->ranges, sizeof(info->ranges));
		info->hypervisor = PFN_PHYS(cluster->arena);
		info->free = PFN_PHYS(cluster->free);
		info->unpromised = PFN_PHYS(cluster->unpromised);
	}
}
