// SPDX-License-Identifier: GPL-2.0
/* Pass-through: taking a device from the root's driver, and giving it back. */

#include "khv.h"

#include <linux/clk.h>
#include <linux/interrupt.h>
#include <linux/irq.h>
#include <linux/irqdomain.h>
#include <linux/module.h>
#include <linux/of_pci.h>
#include <linux/pci.h>
#include <linux/platform_device.h>
#include <linux/reset.h>
#include <linux/slab.h>

/* Devices that could not be reset after a guest had run with them. */
static LIST_HEAD(stuck);

/* Returns the guest that owns the device, or 0. */
static u32 owner_of(struct device *device)
{
	struct khv_device *lent;

	khv_for_each_guest(guest) {
		list_for_each_entry(lent, &guest->devices, link) {
			if (lent->device == device)
				return guest->number;
		}
	}
	return 0;
}

/*
 * An unbound driver would switch the clocks off and hold the device in reset,
 * and the guest has no way to undo either.
 */
static int take_over(struct khv_device *lent)
{
	int count = clk_bulk_get_all(lent->device, &lent->clocks), err;
	struct reset_control *resets;

	if (count < 0)
		return count;
	err = clk_bulk_prepare_enable(count, lent->clocks);
	if (err) {
		clk_bulk_put_all(count, lent->clocks);
		return err;
	}
	lent->clock_count = count;
	lent->had_driver = lent->device->driver;
	device_release_driver(lent->device);
	if (dev_is_pci(lent->device)) {
		err = pci_enable_device_mem(to_pci_dev(lent->device));
		if (err)
			return err;
		lent->enabled = true;
		/* What the root has left in one that has no reset is no threat. */
		khv_dma_stop(lent->device, lent->fence);
		for (int i = 0; i < KHV_DEVICE_RANGES; i++)
			pci_read_config_dword(to_pci_dev(lent->device),
					      PCI_BASE_ADDRESS_0 + 4 * i,
					      &lent->bars[i]);
		return 0;
	}
	err = khv_dma_stop(lent->device, lent->fence);
	if (err)
		return err;
	resets = of_reset_control_array_get_optional_shared(
		lent->device->of_node);
	if (IS_ERR(resets))
		return PTR_ERR(resets);
	lent->resets = resets;
	return reset_control_deassert(resets);
}

static struct resource *registers_of(struct device *device, int index)
{
	struct resource *bar;

	if (!dev_is_pci(device))
		return platform_get_resource(to_platform_device(device),
					     IORESOURCE_MEM, index);
	bar = pci_resource_n(to_pci_dev(device), index);
	return resource_type(bar) == IORESOURCE_MEM ? bar : NULL;
}

static int add_registers(struct khv_guest *guest, struct khv_device *lent,
			 struct khv_add_device *request)
{
	for (int i = 0; i < KHV_DEVICE_RANGES; i++) {
		struct resource *registers = registers_of(lent->device, i);
		struct khv_range range, pages;
		int err;

		if (!registers)
			continue;
		range = (struct khv_range){ registers->start,
					    resource_size(registers) };
		pages.base = round_down(range.base, PAGE_SIZE);
		pages.size = PAGE_ALIGN(range.base + range.size) - pages.base;
		/*
		 * This also keeps the driver from binding again. khv checks for
		 * neighbours in the pages.
		 */
		if (!request_mem_region(range.base, range.size, "khv guest"))
			return khv_refuse(&request->refusal,
					  KHV_REFUSED_DEVICE_OWNED, 0);
		lent->claimed[i] = request->ranges[i] = range;
		if (khv_is_vm(guest)) {
			err = khv_vm_add_registers(guest->vm, pages,
						   &request->refusal);
			if (err)
				return err;
		}
		err = khv_ask(&request->refusal, 0, KHV_SBI_GUEST_ADD_REGISTERS,
			      guest->number, pages.base, pages.size);
		if (err)
			return err;
	}
	return 0;
}

static int irq_of(struct device *device)
{
	if (dev_is_pci(device))
		return of_irq_parse_and_map_pci(to_pci_dev(device), 0, 0);
	return platform_get_irq_optional(to_platform_device(device), 0);
}

static int add_interrupt(struct khv_guest *guest, struct device *device,
			 struct khv_add_device *request)
{
	struct khv_refusal *refusal = &request->refusal;
	struct device_node *controller = NULL;
	int irq = irq_of(device);
	struct irq_data *data = irq > 0 ? irq_get_irq_data(irq) : NULL;
	struct sbiret ret;
	u32 trigger;

	if (!data)
		return 0;
	if (data->domain)
		controller = irq_domain_get_of_node(data->domain);
	/* The firmware knows only the controller that leads straight to the harts. */
	if (!of_device_is_compatible(controller, "riscv,aplic") &&
	    (!of_property_present(controller, "interrupts-extended") ||
	     of_property_present(controller, "gpio-controller")))
		return khv_refuse(refusal, KHV_REFUSED_NO_ROUTE, data->hwirq);
	if (irq_has_action(irq))
		return khv_refuse(refusal, KHV_REFUSED_INTERRUPT_SHARED,
				  data->hwirq);

	trigger = irqd_get_trigger_type(data);
	if (trigger == IRQ_TYPE_NONE)
		trigger = IRQ_TYPE_LEVEL_HIGH;
	ret = khv_sbi(KHV_SBI_GUEST_ADD_INTERRUPT, guest->number, data->hwirq,
		      trigger);
	if (ret.error && ret.value == KHV_REFUSED_DEVICE_OWNED)
		return khv_refuse(refusal, KHV_REFUSED_INTERRUPT_SHARED,
				  data->hwirq);
	if (ret.error)
		return khv_refuse(refusal, ret.value, data->hwirq);
	request->source = ret.value;
	return 0;
}

static bool does_without_line(struct device *device, u32 flags)
{
	return flags & KHV_DEVICE_MESSAGES_SUFFICE && dev_is_pci(device) &&
	       !to_pci_dev(device)->broken_intx_masking &&
	       (pci_find_capability(to_pci_dev(device), PCI_CAP_ID_MSIX) ||
		pci_find_capability(to_pci_dev(device), PCI_CAP_ID_MSI));
}

static int hand_over(struct khv_guest *guest, struct khv_device *lent,
		     struct khv_add_device *request)
{
	int err;

	memset(request->ranges, 0, sizeof(request->ranges));
	request->source = 0;
	err = take_over(lent);
	if (err)
		return err;
	err = add_registers(guest, lent, request);
	if (err)
		return err;
	err = add_interrupt(guest, lent->device, request);
	if (err && !does_without_line(lent->device, request->flags))
		return err;
	request->refusal = (struct khv_refusal){};
	lent->has_interrupt = request->source;
	err = khv_dma_enclose(guest, lent, &request->refusal);
	if (err)
		return err;
	if (dev_is_pci(lent->device)) {
		pci_set_master(to_pci_dev(lent->device));
		pci_intx(to_pci_dev(lent->device), lent->has_interrupt);
	}
	return 0;
}

static void give_back(struct khv_device *lent)
{
	khv_dma_open(lent);
	if (lent->enabled)
		pci_disable_device(to_pci_dev(lent->device));
	for (int i = 0; i < KHV_DEVICE_RANGES; i++) {
		if (lent->claimed[i].size)
			release_mem_region(lent->claimed[i].base,
					   lent->claimed[i].size);
	}
	if (lent->had_driver && device_attach(lent->device) <= 0)
		dev_warn(lent->device, "no driver took it back from KHV\n");
	if (lent->clock_count) {
		clk_bulk_disable_unprepare(lent->clock_count, lent->clocks);
		clk_bulk_put_all(lent->clock_count, lent->clocks);
	}
	put_device(lent->device);
	list_del(&lent->link);
	kfree(lent);
}

/* If the device is stuck, tries its reset once more. */
static bool is_free(struct device *device)
{
	struct khv_device *lent;

	list_for_each_entry(lent, &stuck, link) {
		if (lent->device != device)
			continue;
		if (khv_device_reset(lent))
			return false;
		give_back(lent);
		module_put(THIS_MODULE);
		break;
	}
	return true;
}

static struct device *find_device(const char *name)
{
	struct device *device =
		bus_find_device_by_name(&platform_bus_type, NULL, name);

	return device ? device :
			bus_find_device_by_name(&pci_bus_type, NULL, name);
}

/*
 * What has been done by a failure is undone with the guest, which can no longer
 * be committed.
 */
int khv_device_add(struct khv_guest *guest, struct khv_add_device *request)
{
	struct khv_refusal *refusal = &request->refusal;
	struct device *device __free(put_device) = NULL;
	struct khv_device *lent;
	struct khv_fence fence;
	u32 owner;
	int err;

	if (request->flags &
		    ~(KHV_DEVICE_NEEDS_FENCE | KHV_DEVICE_MESSAGES_SUFFICE) ||
	    !memchr(request->name, 0, sizeof(request->name)))
		return khv_refuse(refusal, KHV_REFUSED_ARGUMENT, 0);
	if (!guest->creator)
		return khv_refuse(refusal, KHV_REFUSED_STATE,
				  khv_guest_state(guest, NULL));
	device = find_device(request->name);
	if (!device)
		return khv_refuse(refusal, KHV_REFUSED_NO_DEVICE, 0);
	owner = owner_of(device);
	if (owner)
		return khv_refuse(refusal, KHV_REFUSED_DEVICE_OWNED, owner);
	if (!is_free(device))
		return khv_refuse(refusal, KHV_REFUSED_NOT_RESET, 0);
	fence = khv_dma_fence_of(device);
	/* Linux's fence ends at a kexec, and a sealed guest cannot be ended with it. */
	if (fence.kind == KHV_FENCE_DOMAIN && guest->records->private_size &&
	    request->flags & KHV_DEVICE_NEEDS_FENCE)
		fence.kind = KHV_FENCE_NONE;
	if (fence.kind == KHV_FENCE_NONE &&
	    request->flags & KHV_DEVICE_NEEDS_FENCE)
		return khv_refuse(refusal, KHV_REFUSED_NO_FENCE,
				  KHV_NO_FENCE_FOUND);
	lent = kzalloc(sizeof(*lent), GFP_KERNEL);
	if (!lent)
		return -ENOMEM;

	lent->device = get_device(device);
	lent->fence = fence;
	list_add(&lent->link, &guest->devices);
	err = hand_over(guest, lent, request);
	if (err)
		guest->spoilt = true;
	return err;
}

int khv_device_clocks(struct khv_clocks *request)
{
	struct device *device __free(put_device) = NULL;
	struct clk_bulk_data *clocks;
	int count;

	request->name[sizeof(request->name) - 1] = 0;
	device = find_device(request->name);
	if (!device)
		return khv_refuse(&request->refusal, KHV_REFUSED_NO_DEVICE, 0);
	count = clk_bulk_get_all(device, &clocks);
	if (count < 0)
		return count;
	request->count = min(count, KHV_DEVICE_CLOCKS);
	for (int i = 0; i < request->count; i++)
		request->rates[i] = clk_get_rate(clocks[i].clk);
	if (count)
		clk_bulk_put_all(count, clocks);
	return 0;
}

/* Before the guest's harts go, as its devices may send to their files. */
void khv_devices_block(struct khv_guest *guest)
{
	struct khv_device *lent;

	khv_iommu_release(guest);
	list_for_each_entry(lent, &guest->devices, link) {
		khv_domain_release(lent);
		if (lent->enabled)
			pci_clear_master(to_pci_dev(lent->device));
	}
}

/*
 * The firmware has given their interrupts back by now. One that cannot be reset
 * may go on with the guest's DMA once a driver enables it. So it stays blocked,
 * with its registers claimed, and the module stays to remember that.
 */
void khv_devices_return(struct khv_guest *guest)
{
	struct khv_device *lent, *next;

	list_for_each_entry_safe(lent, next, &guest->devices, link) {
		bool is_safe;

		reset_control_put(lent->resets);
		is_safe = !khv_device_reset(lent);
		/* Its line is shared, and the guest may have left it raised. */
		if (lent->enabled)
			pci_intx(to_pci_dev(lent->device), false);
		if (is_safe || !guest->records->starts) {
			give_back(lent);
			continue;
		}
		dev_warn(
			lent->device,
			"cannot be reset after KHV guest %u, so it stays blocked\n",
			guest->number);
		list_move(&lent->link, &stuck);
		__module_get(THIS_MODULE);
	}
}
