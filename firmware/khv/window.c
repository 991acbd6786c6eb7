/* SPDX-License-Identifier: BSD-2-Clause */
/*
 * KHV-IO: a guest's accesses to its device window, and the interrupts that come
 * back.
 */

#include "decode.h"
#include "khv.h"

/* virtio 1.2, section 4.2.2, "MMIO Device Register Layout". */
#define MMIO_MAGIC	   0x00
#define MMIO_VERSION	   0x04
#define MMIO_INTERRUPT_ACK 0x64
#define MMIO_STATUS	   0x70
#define STATUS_NEEDS_RESET 0x40
#define UART_REGISTERS	   8

void khv_notify(struct khv_guest *guest, u32 slot, u16 queue)
{
	khv_count(&khv_slot_page(guest, slot)->notifies);
	if (queue < KHV_MAX_QUEUES)
		khv_fifo_push(guest, slot, KHV_BIT(queue));
}

void khv_acknowledge(struct khv_hart *self, u32 slot, u32 bits)
{
	struct khv_guest *guest = self->runs;

	khv_lock(&guest->lock);
	guest->acknowledged |= KHV_BIT(slot);
	/* An injection that this misses is posted after it. */
	bits = __atomic_fetch_and(&guest->slots[slot].interrupt_status, ~bits,
				  __ATOMIC_SEQ_CST) &
	       ~bits;
	khv_set_slot_line(guest, slot, bits);
	khv_plic_unlock(self, guest);
}

static u32 plic_access(struct khv_hart *self, u32 offset, bool write, u32 value)
{
	struct khv_guest *guest = self->runs;
	u32 context		= khv_plic_context(offset);

	if (guest->traits & KHV_TRAIT_IMSIC)
		return khv_aplic_access(self, offset, write, value);
	khv_lock(&guest->lock);
	if (khv_peek(&guest->posted))
		khv_take_posts(guest);
	if (write)
		khv_plic_write(&guest->plic, offset, value);
	else
		value = khv_plic_read(&guest->plic, offset);
	if (guest->masked)
		khv_routes_rearm(guest);
	/*
	 * The unlock shows only running harts' contexts, and one hart may
	 * change any.
	 */
	if (guest->plic.mirrored && context < KHV_MAX_GUEST_HARTS &&
	    !guest->harts[context])
		khv_mirror_show(guest, context);
	khv_plic_unlock(self, guest);
	return value;
}

/*
 * An empty slot is a device with ID 0, which drivers pass over. So is one whose
 * daemon is gone.
 */
static u32 read_absent(const struct khv_guest *guest, u32 offset, u32 status)
{
	switch (offset) {
	case MMIO_MAGIC:
		return 0x74726976;
	case MMIO_VERSION:
		return guest->traits & KHV_TRAIT_LEGACY_VIRTIO ? 1 : 2;
	case MMIO_STATUS:
		return status;
	}
	return 0;
}

static u32 virtio_access(struct khv_hart *self, u32 slot, u32 offset, u32 width,
			 bool write, u32 value)
{
	struct khv_guest *guest = self->runs;
	bool reset		= write && offset == MMIO_STATUS && !value;

	if (write && offset == KHV_QUEUE_NOTIFY) {
		khv_notify(guest, slot, value);
	} else if (write && offset == MMIO_INTERRUPT_ACK) {
		khv_acknowledge(self, slot, value);
	} else if (!write && offset == KHV_INTERRUPT_STATUS) {
		/*
		 * Pairs with khv_set_bits in khv_inject: the used ring
		 * is visible.
		 */
		value = khv_acquire(&guest->slots[slot].interrupt_status);
	} else {
		if (!khv_sync_access(self, slot, offset, width, write, &value))
			value = read_absent(guest, offset, STATUS_NEEDS_RESET);
		/*
		 * Only now: the daemon interrupts for the I/O that it finishes
		 * before it resets.
		 */
		if (reset)
			khv_acknowledge(self, slot, -1u);
	}
	return value;
}

static u32 slot_access(struct khv_hart *self, u32 slot, u32 offset, u32 width,
		       bool write, u32 value)
{
	/*
	 * Pairs with the daemon's release in State::announce: the slot's pages
	 * are ready.
	 */
	switch (khv_acquire(&khv_slot_page(self->runs, slot)->kind)) {
	case KHV_SLOT_VIRTIO:
		return virtio_access(self, slot, offset, width, write, value);
	case KHV_SLOT_UART:
		/*
		 * All ones, as on a bus with nothing there: Linux then neither
		 * waits nor handles. The root chooses the kind, and must not be
		 * able to make a notify or an acknowledgement wait.
		 */
		return offset < UART_REGISTERS &&
				       khv_sync_access(self, slot, offset,
						       width, write, &value)
			       ? value
			       : -1u;
	case KHV_SLOT_SERIAL:
		/* Its daemon's first injection tells the 16550 where it is. */
		if (!(self->runs->traits & KHV_TRAIT_CONSOLE) &&
		    slot == khv_peek(&self->runs->serial.slot))
			return khv_serial_access(self, offset, write, value);
		break;
	case KHV_SLOT_PCI:
		return read_absent(self->runs, offset, 0);
	}
	/* A device may have left its interrupt raised. */
	if (write)
		khv_acknowledge(self, slot, -1u);
	return read_absent(self->runs, offset, 0);
}

/*
 * A take also withdraws an interrupt that nobody has claimed, so a loop with no
 * handler traps once for a ring and not three times. A claim from the mirror is
 * not seen, so there it must stay.
 */
static bool channel_access(struct khv_hart *self, u32 index, u32 offset,
			   bool write, u32 *value)
{
	struct khv_guest *guest = self->runs;
	u64 line		= KHV_BIT(KHV_SOURCE_CHANNELS + index);

	/* First, or it could swallow the interrupt of a ring that is not taken. */
	if (!write && offset == KHV_CHANNEL_TAKE &&
	    khv_peek(&guest->plic.edge) & line &&
	    !khv_peek(&guest->plic.mirrored)) {
		khv_lock(&guest->lock);
		guest->plic.edge &= ~line;
		guest->plic.again &= ~line;
		khv_plic_unlock(self, guest);
	}
	return khv_channel_access(guest->channels[index],
				  khv_guest_number(guest), offset, write,
				  value);
}

static u32 slot_changes(const struct khv_guest *guest)
{
	u32 sum = 0;

	for (u32 slot = 0; slot < KHV_MAX_SLOTS; slot++) {
		const struct khv_slot_page *page = khv_slot_page(guest, slot);

		if (khv_peek(&page->kind) != KHV_SLOT_EMPTY)
			sum += khv_peek(&page->arrival);
	}
	return sum;
}

/* False if there is no such register, and the access is a fault. */
bool khv_window_access(struct khv_hart *self, u64 offset, u64 width, bool write,
		       u32 *value)
{
	u64 slot    = (offset - KHV_WINDOW_SLOTS) / KHV_WINDOW_SLOT_SIZE;
	u64 channel = (offset - KHV_WINDOW_CHANNELS) / KHV_WINDOW_SLOT_SIZE;
	bool found  = true;
	u32 mask;

	if ((width != 1 && width != 2 && width != 4) || offset & (width - 1))
		return false;
	mask = KHV_BIT(8 * width) - 1;

	if (slot < KHV_MAX_SLOTS)
		*value = mask & slot_access(self, slot,
					    offset % KHV_WINDOW_SLOT_SIZE,
					    width, write, *value & mask);
	else if (offset - KHV_WINDOW_PLIC < KHV_WINDOW_PLIC_SIZE && width == 4)
		*value = plic_access(self, offset - KHV_WINDOW_PLIC, write,
				     *value);
	else if (offset - KHV_WINDOW_BARS <
			 KHV_MAX_SLOTS * KHV_WINDOW_SLOT_SIZE &&
		 self->runs->traits & KHV_TRAIT_PCI)
		*value = mask & khv_pci_bar(self, offset - KHV_WINDOW_BARS,
					    width, write, *value & mask);
	else if (channel < self->runs->channel_count)
		found = width == 4 &&
			channel_access(self, channel,
				       offset % KHV_WINDOW_SLOT_SIZE, write,
				       value);
	else if (offset == KHV_WINDOW_SPARE_HARTS && width == 4 && !write)
		*value = khv_harts_available(self->runs);
	else if (offset == KHV_WINDOW_SLOT_CHANGES && width == 4 && !write)
		*value = slot_changes(self->runs);
	else if (offset - KHV_WINDOW_CLOCK < KHV_WINDOW_SLOT_SIZE && width == 4)
		*value = khv_clock_access(self, offset - KHV_WINDOW_CLOCK,
					  write, *value);
	else if (offset - KHV_WINDOW_CONSOLE < KHV_WINDOW_SLOT_SIZE &&
		 self->runs->traits & KHV_TRAIT_CONSOLE)
		*value = khv_serial_access(self, offset - KHV_WINDOW_CONSOLE,
					   write, *value);
	else if (offset - KHV_WINDOW_WATCHDOG < KHV_WINDOW_SLOT_SIZE &&
		 width == 4 && self->runs->watchdog.milliseconds)
		*value = khv_watchdog_access(self, offset - KHV_WINDOW_WATCHDOG,
					     write, *value);
	else if (offset - KHV_WINDOW_PCI < KHV_WINDOW_PCI_SIZE &&
		 self->runs->traits & KHV_TRAIT_PCI)
		*value = mask & khv_pci_config(self, offset - KHV_WINDOW_PCI,
					       width, write, *value & mask);
	else
		return false;
	if (found)
		khv_count(&self->runs->page->traps);
	return found;
}

static bool fetch_half(const struct khv_partition *partition, u64 satp, u64 pc,
		       u32 *half)
{
	u64 phys;

	if (!khv_translate(partition, satp, pc & ~1ULL, &phys) ||
	    !khv_partition_contains(partition, phys, 2))
		return false;
	*half = khv_peek((u16 *)phys);
	return true;
}

/*
 * Carries out the instruction at *pc, which met the PMP at a virtual address,
 * if it is a device access. regs holds x0 to x31. tinst is the hart's
 * transformed instruction, or 0.
 */
bool khv_window_fault(struct khv_hart *self, u64 *regs, u64 *pc, u64 satp,
		      u64 address, u32 tinst)
{
	const struct khv_partition *partition = self->runs->partition;
	u32 insn = tinst | 2, high = 0, value, unused_bits;
	/*
	 * A transformed instruction is always the long form, with bit 1 clear
	 * if it was short.
	 */
	bool is_long = tinst & 2;
	struct khv_access access;
	u64 offset;

	if (!khv_translate(partition, satp, address, &address))
		return false;
	offset = address - khv.control;
	/* Only here: calls name context N for hart N on every machine. */
	if (offset - KHV_WINDOW_PLIC < KHV_WINDOW_PLIC_SIZE &&
	    self->runs->traits & KHV_TRAIT_VIRT)
		offset = KHV_WINDOW_PLIC +
			 khv_plic_from_virt(offset - KHV_WINDOW_PLIC);
	if (offset >= KHV_WINDOW_SIZE &&
	    !khv_mirror_find(self->runs, address, &offset))
		return false;
	if (!(tinst & 1)) {
		if (!fetch_half(partition, satp, *pc, &insn))
			return false;
		is_long = (insn & 3) == 3;
		if (is_long && !fetch_half(partition, satp, *pc + 2, &high))
			return false;
	}
	if (!khv_decode(insn | high << 16, &access))
		return false;

	value = access.reg ? regs[access.reg] : 0;
	if (!khv_window_access(self, offset, access.width, access.store,
			       &value))
		return false;
	unused_bits = 64 - 8 * access.width;
	if (!access.store && access.reg)
		regs[access.reg] =
			access.sign_extend
				? (u64)((long)((u64)value << unused_bits) >>
					unused_bits)
				: value;
	*pc += is_long ? 4 : 2;
	return true;
}
