/* SPDX-License-Identifier: GPL-2.0 */
/*
 * What vm.c and pages.c share of a VM guest.
 *
 * The hypervisor can write all of its cluster, so nothing read from there is
 * trusted: the map that counts is our own, and the hypervisor gets a copy. The
 * cluster's mutex guards both, and all counts.
 */

#ifndef KHV_VM_H
#define KHV_VM_H

#include "khv.h"

#include <linux/io.h>
#include <linux/mm.h>

#define CHUNK KHV_VM_CHUNK_PAGES

struct khv_vm {
	struct khv_guest *guest;
	struct khv_cluster *cluster;
	u32 pages, holes, lazy;
	/*
	 * The cluster keeps "allowance" frames for the guest, which holds no
	 * more than that.
	 */
	u32 minimum, allowance, held;
	bool pinned; /* a device has its frames, so they stay */
	u32 *map;
	/*
	 * Frames of pages that were given up. They count as held until nothing
	 * can reach them.
	 */
	u32 *leaving, leaving_count;
	struct page *dummy;
	struct delayed_work want;
	bool waiting; /* the last page that was touched got no frame */
	/*
	 * A process wrote to a page that got none, while the guest did not run.
	 */
	bool lost_writes;

	/* Its devices' registers and its channels, and where it has each. */
	struct khv_extra {
		u64 address;
		struct khv_range range;
	} extras[KHV_MAX_RANGES + KHV_MAX_GUEST_CHANNELS];
	u32 extra_count;
	u64 channels_size;

	u64 generation;
	void *tables;
	size_t tables_size;
	struct khv_vm_page layout; /* what *shared starts as */
	struct khv_vm_page *shared;
};

void khv_vm_set_allowance(struct khv_vm *vm, u64 wanted);
void khv_vm_serve_wants(struct work_struct *work);
bool khv_vm_strip(struct khv_vm *vm);
void khv_vm_make_lazy(struct khv_vm *vm);

#endif
