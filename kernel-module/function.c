// SPDX-License-Identifier: GPL-2.0
/*
 * The configuration space of a PCI function that a guest owns, for the daemon
 * that shows it to the guest.
 *
 * That daemon decides which writes pass. Going through here, it loses the
 * function when the guest does, and cannot have it decode other addresses or
 * raise a line that the guest does not own.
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

/*
 * Memory decoding stays on, as a guest's access that nothing answers can be
 * fatal to the board. The guest may have reset the function through its
 * registers, so its BARs are put back first.
 */
static int write_command(struct khv_device *lent, u16 wanted)
{
	struct pci_dev *function = to_pci_dev(lent->device);

	for (int i = 0; i < KHV_DEVICE_RANGES; i++) {
		u32 bar = lent->bars[i];

		pci_read_config_dword(function, PCI_BASE_ADDRESS_0 + 4 * i,
				      &bar);
		if (bar != lent->bars[i])
			pci_write_config_dword(function,
					       PCI_BASE_ADDRESS_0 + 4 * i,
					       lent->bars[i]);
	}
	wanted &= PCI_COMMAND_MASTER | PCI_COMMAND_INTX_DISABLE;
	if (!lent->has_interrupt)
		wanted |= PCI_COMMAND_INTX_DISABLE;
	return pci_write_config_word(function, PCI_COMMAND,
				     wanted | PCI_COMMAND_MEMORY);
}

static int write(struct khv_device *lent, u32 offset, u32 width, u32 value)
{
	struct pci_dev *function = to_pci_dev(lent->device);

	if (offset < PCI_STD_HEADER_SIZEOF)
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
		return khv_dma_stop(lent->device, lent->fence) ?
			       khv_refuse(&request->refusal,
					  KHV_REFUSED_NOT_RESET, 0) :
			       0;
	if (request->action == KHV_FUNCTION_READ && is_valid) {
		err = pci_read_config_dword(to_pci_dev(lent->device),
					    offset & ~3, &request->value);
		request->value >>= offset % 4 * 8;
		request->value &= GENMASK(8 * width - 1, 0);
	} else if (request->action == KHV_FUNCTION_WRITE && is_valid &&
		   (offset >= PCI_STD_HEADER_SIZEOF ||
		    (offset == PCI_COMMAND && width == 2))) {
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
		khv_dma_stop(lent->device, lent->fence);
		write_command(lent, PCI_COMMAND_MASTER);
	}
}
