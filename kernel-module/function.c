// SPDX-License-Identifier: GPL-2.0
/*
 * The configuration space of a PCI function that a guest owns, for the daemon
 * that shows it to the guest.
 *
 * That daemon loses the function when the guest does. It can write only what
 * concerns nobody but the guest, so the root need not trust it.
 */

#include "khv.h"

#include <linux/pci.h>

static struct khv_device *find(struct khv_guest *guest, const char *name)
{
	struct khv_device *lent;

	/* The list changes only before the commit, and after the guest's end. */
	if (!guest->records->committed)
		return NULL;
	list_for_each_entry(lent, &guest->devices, link) {
		if (dev_is_pci(lent->device) &&
		    !strncmp(dev_name(lent->device), name,
			     KHV_DEVICE_NAME_SIZE))
			return lent;
	}
	return NULL;
}

/* The guest may have reset the function through its registers. */
static void restore_bars(struct khv_device *lent)
{
	struct pci_dev *function = to_pci_dev(lent->device);

	for (int i = 0; lent->enabled && i < KHV_DEVICE_RANGES; i++) {
		int offset = PCI_BASE_ADDRESS_0 + 4 * i;
		u32 bar = lent->bars[i];

		pci_read_config_dword(function, offset, &bar);
		if (bar != lent->bars[i])
			pci_write_config_dword(function, offset, lent->bars[i]);
	}
}

/* For any device. Linux would put back the BARs that it finds before the reset. */
int khv_device_reset(struct khv_device *lent)
{
	if (dev_is_pci(lent->device))
		restore_bars(lent);
	return khv_dma_stop(lent->device, lent->fence);
}

/* Memory decoding stays on, as some boards do not survive an access that nothing answers. */
static int write_command(struct khv_device *lent, u16 wanted)
{
	struct pci_dev *function = to_pci_dev(lent->device);

	restore_bars(lent);
	wanted &= PCI_COMMAND_MASTER | PCI_COMMAND_INTX_DISABLE;
	if (!lent->has_interrupt)
		wanted |= PCI_COMMAND_INTX_DISABLE;
	return pci_write_config_word(function, PCI_COMMAND,
				     wanted | PCI_COMMAND_MEMORY);
}

/* Whether these bytes are Command, or lie in the capability of MSI or MSI-X. */
static bool may_write(struct pci_dev *function, u32 offset, u32 width)
{
	u32 msi = function->msi_cap, msi_x = function->msix_cap;
	u16 flags = 0;

	if (msi)
		pci_read_config_word(function, msi + PCI_MSI_FLAGS, &flags);
	return (offset == PCI_COMMAND && width == 2) ||
	       (msi_x && offset - msi_x < 4) ||
	       (msi &&
		offset - msi < 12 + (flags & PCI_MSI_FLAGS_64BIT ? 4 : 0) +
				       (flags & PCI_MSI_FLAGS_MASKBIT ? 4 : 0));
}

static int write(struct khv_device *lent, u32 offset, u32 width, u32 value)
{
	struct pci_dev *function = to_pci_dev(lent->device);

	if (offset == PCI_COMMAND)
		return write_command(lent, value);
	if (width == 1)
		return pci_write_config_byte(function, offset, value);
	if (width == 2)
		return pci_write_config_word(function, offset, value);
	return pci_write_config_dword(function, offset, value);
}

int khv_function_request(struct khv_guest *guest, struct khv_function *request)
{
	struct khv_device *lent = find(guest, (char *)request->name);
	u32 offset = request->offset, width = request->width;
	bool is_valid = (width == 1 || width == 2 || width == 4) &&
			offset < 256 && !(offset % width);
	int err;

	if (!lent)
		return khv_refuse(&request->refusal, KHV_REFUSED_NO_DEVICE, 0);
	for (int i = 0; i < KHV_DEVICE_RANGES; i++)
		request->sizes[i] = lent->claimed[i].size;

	if (request->action == KHV_FUNCTION_RESET)
		return khv_device_reset(lent) ?
			       khv_refuse(&request->refusal,
					  KHV_REFUSED_NOT_RESET, 0) :
			       0;
	if (request->action == KHV_FUNCTION_READ && is_valid) {
		err = pci_read_config_dword(to_pci_dev(lent->device),
					    offset & ~3, &request->value);
		request->value >>= offset % 4 * 8;
		request->value &= GENMASK(8 * width - 1, 0);
	} else if (request->action == KHV_FUNCTION_WRITE && is_valid &&
		   may_write(to_pci_dev(lent->device), offset, width)) {
		err = write(lent, offset, width, request->value);
	} else {
		return khv_refuse(&request->refusal, KHV_REFUSED_ARGUMENT,
				  offset);
	}
	return pcibios_err_to_errno(err);
}

/* Or DMA that the last run has asked for could land in the next one's images. */
void khv_functions_prepare(struct khv_guest *guest)
{
	struct khv_device *lent;

	if (!guest->records->starts)
		return;
	list_for_each_entry(lent, &guest->devices, link) {
		if (!lent->enabled ||
		    lent->reset_after == guest->records->starts)
			continue;
		lent->reset_after = guest->records->starts;
		/* A guest with no bus could not turn bus mastering on again. */
		if (!khv_device_reset(lent) ||
		    !(guest->page->traits & KHV_TRAIT_PCI))
			write_command(lent, PCI_COMMAND_MASTER);
	}
}
