/* SPDX-License-Identifier: BSD-2-Clause */
/*
 * A guest's PCI bus, whose device N is slot N. The slot's daemon answers for
 * its configuration space and its BAR, except for the two registers that a
 * virtio request uses, and the bits that show and disable its INTx.
 */

#include "khv.h"

#define ECAM_DEVICE_SIZE 0x8000
#define CONFIG_SIZE	 256

/* Two bytes of the header, and a bit of each. */
#define COMMAND_HIGH	 5
#define INTX_DISABLE	 4
#define STATUS		 6
#define STATUS_INTERRUPT 8

static bool is_function(const struct khv_guest *guest, u32 slot)
{
	/* Pairs with the daemon's release in State::announce. */
	return khv_acquire(&khv_slot_page(guest, slot)->kind) == KHV_SLOT_PCI;
}

/* As on any PCI bus, what is not there reads as all ones. */
u32 khv_pci_config(struct khv_hart *self, u32 offset, u32 width, bool write,
		   u32 value)
{
	u32 slot = offset / ECAM_DEVICE_SIZE;
	struct khv_slot *own;

	offset %= ECAM_DEVICE_SIZE;
	if (slot >= KHV_MAX_SLOTS || offset >= CONFIG_SIZE ||
	    !is_function(self->runs, slot))
		return -1u;
	own = &self->runs->slots[slot];
	if (write && COMMAND_HIGH - offset < width) {
		bool quiet =
			value >> 8 * (COMMAND_HIGH - offset) & INTX_DISABLE;

		khv_release(&own->quiet, quiet);
		/* This sets the line, and pairs with khv_set_bits in khv_inject. */
		khv_acknowledge(self, slot, 0);
	}
	if (!khv_sync_access(self, slot, KHV_SLOT_PCI_CONFIG + offset, width,
			     write, &value))
		return -1u;
	if (STATUS - offset < width && khv_peek(&own->interrupt_status))
		value |= STATUS_INTERRUPT << 8 * (STATUS - offset);
	return value;
}

static u32 bar_access(struct khv_hart *self, u32 slot, u32 offset, u32 width,
		      bool write, u32 value)
{
	bool reset = write && offset == KHV_SLOT_PCI_STATUS && !value;

	if (write && offset == KHV_QUEUE_NOTIFY) {
		khv_notify(self->runs, slot, value);
	} else if (!write && offset == KHV_INTERRUPT_STATUS) {
		/* Pairs with khv_set_bits in khv_inject. */
		value = khv_acquire(&self->runs->slots[slot].interrupt_status);
		khv_acknowledge(self, slot, value);
	} else if (offset >= KHV_SLOT_PCI_CONFIG ||
		   !khv_sync_access(self, slot, offset, width, write, &value)) {
		/* Linux waits for ever for a status that stays all ones. */
		value = 0;
	}
	if (reset)
		khv_acknowledge(self, slot, -1u);
	return value;
}

/* A BAR starts in the page of its slot's number, so the search starts there. */
u32 khv_pci_bar(struct khv_hart *self, u32 offset, u32 width, bool write,
		u32 value)
{
	u32 page = offset / KHV_WINDOW_SLOT_SIZE;

	for (u32 i = page; i < page + KHV_MAX_SLOTS; i++) {
		u32 slot = i % KHV_MAX_SLOTS;

		if (khv_peek(&khv_slot_page(self->runs, slot)->bar) ==
			    page + 1 &&
		    is_function(self->runs, slot))
			return bar_access(self, slot,
					  offset % KHV_WINDOW_SLOT_SIZE, width,
					  write, value);
	}
	return 0;
}
