// SPDX-License-Identifier: GPL-2.0
/*
 * Fencing a device with an IOMMU that Linux drives: each gets a domain of its
 * own. Unlike those of iommu.c, these tables do not outlast this kernel.
 */

#include "khv.h"

#include <linux/iommu.h>
#include <linux/reboot.h>

/* Linux's driver opens the IOMMU as it leaves for a kexec. */
static int end_guests(struct notifier_block *block, unsigned long event,
		      void *unused)
{
	guard(mutex)(&khv_mutex);
	khv_for_each_guest(guest) {
		struct khv_destroy request = {};

		if (!guest->destroyed && guest->records->fenced_by_linux)
			khv_guest_destroy(guest, &request);
	}
	return NOTIFY_DONE;
}

static struct notifier_block leaving = { .notifier_call = end_guests };

void khv_domain_init(void)
{
	register_reboot_notifier(&leaving);
}

void khv_domain_exit(void)
{
	unregister_reboot_notifier(&leaving);
}

static int is_another(struct device *member, void *device)
{
	return member != device;
}

/* A group's devices share their tables. */
bool khv_domain_can_fence(struct device *device)
{
	struct iommu_group *group = iommu_group_get(device);
	bool is_alone =
		group && !iommu_group_for_each_dev(group, device, is_another);

	iommu_group_put(group);
	return is_alone;
}

static bool map(void *domain, u64 address, u64 physical, u64 size)
{
	int kind = pfn_valid(PHYS_PFN(physical)) ? IOMMU_CACHE : IOMMU_MMIO;

	return !iommu_map(domain, address, physical, size,
			  IOMMU_READ | IOMMU_WRITE | kind, GFP_KERNEL);
}

/* While we claim it, no driver binds, and without our domain it reaches nothing. */
int khv_domain_attach(struct khv_guest *guest, struct khv_device *lent,
		      struct khv_refusal *refusal)
{
	struct iommu_domain *domain;
	int err;

	if (iommu_device_claim_dma_owner(lent->device, lent))
		return khv_refuse(refusal, KHV_REFUSED_DEVICE_OWNED, 0);
	lent->fence.claimed = true;
	guest->records->fenced_by_linux = !guest->records->private_size;
	domain = iommu_paging_domain_alloc(lent->device);
	if (IS_ERR(domain))
		return PTR_ERR(domain);
	if (khv_dma_map_all(guest, map, domain))
		err = iommu_attach_device(domain, lent->device);
	else
		err = khv_refuse(refusal, KHV_REFUSED_FENCE_FULL, 0);
	if (err)
		iommu_domain_free(domain);
	else
		lent->fence.domain = domain;
	return err;
}

void khv_domain_release(struct khv_device *lent)
{
	if (!lent->fence.domain)
		return;
	iommu_detach_device(lent->fence.domain, lent->device);
	iommu_domain_free(lent->fence.domain);
	lent->fence.domain = NULL;
}

void khv_domain_return(struct khv_device *lent)
{
	if (lent->fence.claimed)
		iommu_device_release_dma_owner(lent->device);
}
