// SPDX-License-Identifier: GPL-2.0
/*
 * Fencing the DMA of a guest's devices, with an IOMMU or the firmware's IOPMP.
 */

#include "khv.h"

#include <linux/pci.h>
#include <linux/reset.h>

/*
 * Polled, so that a device which faults without end costs the root no more than
 * one that does not.
 */
#define REPORT_EVERY (HZ / 10)

static void report(struct work_struct *work);
static DECLARE_DELAYED_WORK(report_work, report);

/*
 * Has a root port check its device's ID, and send all that the device does up
 * to the IOMMU.
 */
static bool isolate(struct pci_dev *port)
{
	const u16 wanted = PCI_ACS_SV | PCI_ACS_RR | PCI_ACS_CR | PCI_ACS_UF;
	int acs = pci_find_ext_capability(port, PCI_EXT_CAP_ID_ACS);
	u16 control = 0;

	if (pci_pcie_type(port) != PCI_EXP_TYPE_ROOT_PORT || !acs)
		return false;
	pci_read_config_word(port, acs + PCI_ACS_CTRL, &control);
	pci_write_config_word(port, acs + PCI_ACS_CTRL, control | wanted);
	pci_read_config_word(port, acs + PCI_ACS_CTRL, &control);
	return (control & wanted) == wanted;
}

/* Linux's own function for "iommu-map" differs between its versions. */
static struct device_node *map_id(struct device_node *host, u32 requester,
				  u32 *id)
{
	struct {
		__be32 requester, iommu, id, count;
	} const *entry;
	int size = 0;

	for (entry = of_get_property(host, "iommu-map", &size);
	     size >= (int)sizeof(*entry); size -= sizeof(*entry), entry++) {
		u32 offset = requester - be32_to_cpu(entry->requester);

		*id = be32_to_cpu(entry->id) + offset;
		if (offset < be32_to_cpu(entry->count))
			return of_find_node_by_phandle(
				be32_to_cpu(entry->iommu));
	}
	return NULL;
}

/*
 * Only where no other function's DMA can carry its ID, or reach it without
 * passing the IOMMU.
 */
static struct device_node *iommu_of_function(struct pci_dev *function, u32 *id)
{
	struct device *host = pci_find_host_bridge(function->bus)->dev.parent;
	struct pci_dev *bridge = pci_upstream_bridge(function);
	u32 mask = U16_MAX;

	if (!host)
		return NULL;
	/*
	 * A mask that drops more than the function's number gives other slots
	 * the same ID.
	 */
	of_property_read_u32(host->of_node, "iommu-map-mask", &mask);
	if ((u16)(mask | 7) != U16_MAX || function->multifunction ||
	    PCI_FUNC(function->devfn) || (bridge && !isolate(bridge)))
		return NULL;
	return map_id(host->of_node, pci_dev_id(function) & mask, id);
}

/*
 * A device can be fenced only if it can also be stopped, as its fence goes with
 * its guest.
 */
struct khv_fence khv_dma_fence_of(struct device *device)
{
	struct device_node *iommu __free(device_node) = NULL;
	struct khv_fence fence = { KHV_FENCE_NONE };
	struct of_phandle_args link;

	if (dev_is_pci(device)) {
		iommu = iommu_of_function(to_pci_dev(device), &fence.id);
	} else if (!of_property_present(device->of_node, "resets")) {
		return fence;
	} else if (of_count_phandle_with_args(device->of_node, "iommus",
					      "#iommu-cells") == 1 &&
		   !of_parse_phandle_with_args(device->of_node, "iommus",
					       "#iommu-cells", 0, &link)) {
		iommu = link.np;
		fence.id = link.args[0];
	} else if (!of_property_read_u32(device->of_node, "khv,iopmp-rrid",
					 &fence.id)) {
		fence.kind = KHV_FENCE_IOPMP;
	}
	if (iommu && khv_iommu_is(iommu))
		fence.kind = KHV_FENCE_IOMMU;
	else if (iommu && khv_domain_can_fence(device))
		fence.kind = KHV_FENCE_DOMAIN;
	return fence;
}

/*
 * All that a guest's devices may reach, at the guest's addresses. An MSI is DMA
 * to an interrupt file, so they can interrupt only their own guest's harts.
 */
bool khv_dma_map_all(struct khv_guest *guest, khv_mapper *map, void *tables)
{
	u64 base = guest->records->memory_base;

	for (u32 i = 0; i < guest->file_count; i++) {
		if (!map(tables, guest->files[i].address,
			 guest->files[i].physical, PAGE_SIZE))
			return false;
	}
	if (khv_is_vm(guest))
		return khv_vm_map_all(guest->vm, map, tables);
	return map(tables, base, base, guest->records->memory_size);
}

int khv_dma_enclose(struct khv_guest *guest, struct khv_device *lent,
		    struct khv_refusal *refusal)
{
	struct khv_fence fence = lent->fence;

	if (fence.kind == KHV_FENCE_NONE)
		return 0;
	guest->records->fences_dma = true;
	khv_dma_watch();
	if (fence.kind == KHV_FENCE_IOPMP) {
		int err = khv_ask(refusal, 0, KHV_SBI_GUEST_ADD_REQUESTER,
				  guest->number, fence.id, 0);

		/*
		 * Unlike a device with no fence at all, this one is refused to
		 * a trusted guest too.
		 */
		if (refusal->reason == KHV_REFUSED_NO_FENCE)
			refusal->detail = KHV_NO_FENCE_IN_IOPMP;
		return err;
	}
	if (khv_is_vm(guest)) {
		int err = khv_vm_pin(guest->vm, refusal);

		if (err)
			return err;
	}
	if (fence.kind == KHV_FENCE_DOMAIN)
		return khv_domain_attach(guest, lent, refusal);
	return khv_iommu_attach(guest, fence.id, refusal);
}

/* Makes the device drop what its last owner told it to do. */
int khv_dma_stop(struct device *device, struct khv_fence fence)
{
	if (!dev_is_pci(device))
		return fence.kind == KHV_FENCE_NONE ? 0 : device_reset(device);
	/* Even one that cannot be reset starts no DMA without this bit. */
	pci_clear_master(to_pci_dev(device));
	return pci_reset_function(to_pci_dev(device));
}

/* For a device that has stopped, and whose guest is gone. */
void khv_dma_open(struct khv_device *lent)
{
	if (lent->fence.kind == KHV_FENCE_IOMMU)
		khv_iommu_return(lent->fence.id);
	else if (lent->fence.kind == KHV_FENCE_DOMAIN)
		khv_domain_return(lent);
	else if (lent->fence.kind == KHV_FENCE_IOPMP)
		khv_sbi(KHV_SBI_REQUESTER_RETURN, lent->fence.id, 0, 0);
}

static void report(struct work_struct *work)
{
	guard(mutex)(&khv_mutex);
	khv_iommu_collect();
	khv_sbi(KHV_SBI_COLLECT_DMA_FAULT, 0, 0, 0);
	khv_for_each_guest(guest) {
		if (guest->destroyed || !guest->records->fences_dma)
			continue;
		if (guest->page->dma_faults != guest->dma_faults_logged)
			pr_warn_ratelimited(
				"blocked DMA to %#llx by a device of guest %u\n",
				(u64)guest->page->dma_fault_address,
				guest->number);
		guest->dma_faults_logged = guest->page->dma_faults;
		khv_dma_watch();
	}
}

/* Goes on for as long as a guest has a fenced device. */
void khv_dma_watch(void)
{
	schedule_delayed_work(&report_work, REPORT_EVERY);
}

void khv_dma_exit(void)
{
	cancel_delayed_work_sync(&report_work);
	khv_domain_exit();
	khv_iommu_exit();
}
