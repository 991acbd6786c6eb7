/* SPDX-License-Identifier: BSD-2-Clause */
/*
 * Interrupts from outside a guest: from the root, and from a channel's peers.
 *
 * The sender takes none of the guest's locks. It leaves a mark, and one of the
 * guest's own harts brings the PLIC up to date. A hart is kicked for that only
 * if it would get the interrupt, so a flood on a source that is disabled,
 * pending or claimed costs the guest no instruction.
 */

#include "machine.h"

#define INTERRUPT_BITS 3

/* The marks are KHV_POST_*. "source" is the line that this one may raise. */
void khv_post(struct khv_guest *guest, u32 mark, u32 source)
{
	const struct khv_plic *plic = &guest->plic;
	u64 line		    = KHV_BIT(khv_source(guest, source));

	/*
	 * Pairs with the exchange in khv_take_posts, which follows every change
	 * of the PLIC or of the guest's harts: it finds this mark, or we see
	 * that change.
	 */
	if (khv_set_bits(&guest->posted, KHV_BIT(mark)) & KHV_BIT(mark) ||
	    line & (khv_peek(&plic->level) | khv_peek(&plic->claimed)))
		return;
	/* An APLIC passes an edge on at once, and no exchange follows that. */
	if (line & khv_peek(&plic->edge) && !(guest->traits & KHV_TRAIT_IMSIC))
		return;
	khv_for_each_bit(index, khv_peek(&guest->running)) {
		struct khv_hart *hart = khv_peek(&guest->harts[index]);

		if (!hart || !(khv_peek(&plic->enabled[index]) & line))
			continue;
		/* If the hart has just left, its next guest finds no news. */
		khv_set_bits(&hart->events, KHV_EVENT_PLIC);
		khv_machine_kick(hart);
		return;
	}
}

void khv_inject(struct khv_guest *guest, u32 source, u32 bits)
{
	u32 slot = source - KHV_SOURCE_SLOTS, kind = KHV_SLOT_UART;

	/* Pairs with the one in khv_serial_start. */
	khv_fence_memory();
	if (khv_acquire(&guest->state) != KHV_STATE_RUNNING)
		return;
	khv_count(&guest->page->interrupts);
	if (slot < KHV_MAX_SLOTS) {
		kind = khv_peek(&khv_slot_page(guest, slot)->kind);
		khv_count(&khv_slot_page(guest, slot)->interrupts);
	}
	bits &= INTERRUPT_BITS;
	if (kind == KHV_SLOT_SERIAL) {
		khv_serial_wake(guest, slot);
	} else if (kind == KHV_SLOT_UART) {
		khv_post(guest, KHV_POST_EDGE(source), source);
	} else if (bits) {
		/* Pairs with the acquire in virtio_access. */
		khv_set_bits(&guest->slots[slot].interrupt_status, bits);
		/* Or else the write that enables INTx finds those bits. */
		if (!khv_peek(&guest->slots[slot].quiet))
			khv_post(guest, KHV_POST_STATUS + slot, source);
	}
}

/* As khv_source, for a set of sources. */
static u64 lines_of(const struct khv_guest *guest, u64 usual)
{
	u64 differ = (usual >> KHV_SOURCE_CONSOLE ^
		      usual >> KHV_VIRT_SOURCE_CONSOLE) &
		     3;

	if (!(guest->traits & KHV_TRAIT_VIRT))
		return usual;
	return usual ^ differ << KHV_SOURCE_CONSOLE ^
	       differ << KHV_VIRT_SOURCE_CONSOLE;
}

/* Its time grows only with the slots that the guest itself uses. */
void khv_take_posts(struct khv_guest *guest)
{
	u64 posted = __atomic_exchange_n(&guest->posted, 0, __ATOMIC_SEQ_CST);
	u64 slots  = posted >> KHV_POST_STATUS & (KHV_BIT(KHV_MAX_SLOTS) - 1);
	u64 edges  = posted & ~(slots << KHV_POST_STATUS) &
		    ~KHV_BIT(KHV_POST_SERIAL);

	khv_plic_edges(&guest->plic, lines_of(guest, edges));
	if (posted & KHV_BIT(KHV_POST_SERIAL))
		khv_serial_settle(guest);
	if (!slots)
		return;
	/* Only khv_acknowledge can have lowered a line since its mark. */
	guest->plic.level |= lines_of(guest, (slots & ~guest->acknowledged)
						     << KHV_SOURCE_SLOTS);
	khv_for_each_bit(slot, slots & guest->acknowledged)
		khv_set_slot_line(
			guest, slot,
			khv_peek(&guest->slots[slot].interrupt_status));
}
