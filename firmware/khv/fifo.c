/* SPDX-License-Identifier: BSD-2-Clause */
/*
 * From a guest to its daemons: the notify FIFO, the doorbell, and synchronous
 * accesses.
 *
 * The root can write every page used here, so nothing read from one is an
 * address or an index.
 */

#include "machine.h"

struct khv_slot_page *khv_slot_page(const struct khv_guest *guest, u32 slot)
{
	return (void *)((u8 *)guest->page + KHV_BLOCK_SLOTS +
			slot * KHV_SLOT_SIZE);
}

/*
 * Returns whether the doorbell rang. It does not while the root has yet to
 * answer the last one.
 */
bool khv_ring(struct khv_guest *guest, u64 why)
{
	/* Pairs with the module's exchange of the word. */
	if (khv_set_bits(&guest->page->pending, why))
		return false;
	khv_machine_doorbell();
	return true;
}

void khv_fifo_push(struct khv_guest *guest, u32 slot, u64 entry)
{
	/*
	 * Pairs with the daemon's clearing of the bit before its last look at
	 * the ring: either it sees what the guest wrote before this notify, or
	 * we see the bit clear. A plain load would not do.
	 */
	if (khv_set_bits(&khv_slot_page(guest, slot)->fifo, entry) & entry)
		return;
	if (khv_ring(guest, KHV_BIT(slot)))
		khv_count(&guest->page->doorbells);
}

void khv_slot_reset(struct khv_guest *guest, u32 slot)
{
	/*
	 * The push orders this for the daemon, which clears the bit before it
	 * looks.
	 */
	khv_count(&khv_slot_page(guest, slot)->resets);
	khv_fifo_push(guest, slot, KHV_FIFO_CONTROL);
}

static bool answered(struct khv_slot_page *page, u16 tag, u32 *value)
{
	/*
	 * Pairs with the daemon's release: what it did for the access is
	 * visible to the guest.
	 */
	u64 reply = khv_acquire(&page->reply);

	*value = reply;
	return reply >> KHV_ACCESS_TAG_SHIFT == tag;
}

static bool ask_daemon(struct khv_hart *self, u32 slot, u64 request, u32 *value)
{
	struct khv_guest *guest	   = self->runs;
	struct khv_slot *state	   = &guest->slots[slot];
	struct khv_slot_page *page = khv_slot_page(guest, slot);
	u64 start		   = khv_machine_milliseconds(),
	    patience		   = KHV_ACCESS_DEADLINE_MS;

	if (state->overdue && !answered(page, state->tag, value)) {
		/*
		 * The device has missed a write, so it must not go on as if it
		 * had not. A PCI function's configuration is no step of its
		 * driver's, and a real function's I/O goes on without a daemon.
		 */
		if (request & KHV_ACCESS_WRITE &&
		    (request >> KHV_ACCESS_OFFSET_SHIFT & 0xfff) <
			    KHV_SLOT_PCI_CONFIG)
			khv_slot_reset(guest, slot);
		return false;
	}

	state->overdue = false;
	state->tag++;
	khv_count(&guest->page->sync_accesses);
	/*
	 * Pairs with the daemon's load: it sees the resets and the rings as
	 * they were before this.
	 */
	khv_release(&page->request,
		    request | (u64)state->tag << KHV_ACCESS_TAG_SHIFT);
	khv_fifo_push(guest, slot, KHV_FIFO_CONTROL);

	while (!answered(page, state->tag, value)) {
		if (!khv_serve(self))
			return false;
		/*
		 * A sealed guest distrusts its daemons, so they cannot ask it
		 * for more time.
		 */
		if (khv_peek(&page->reply) & KHV_ACCESS_TAKEN &&
		    !guest->private_size)
			patience = KHV_ACCESS_TAKEN_DEADLINE_MS;
		if (khv_machine_milliseconds() > start + patience) {
			khv_count(&guest->page->sync_timeouts);
			state->overdue = true;
			return false;
		}
	}
	return true;
}

/*
 * False if no daemon answered. The guest's harts take turns, and serve their
 * events meanwhile.
 */
bool khv_sync_access(struct khv_hart *self, u32 slot, u32 offset, u32 width,
		     bool write, u32 *value)
{
	struct khv_slot *state = &self->runs->slots[slot];
	u64 request	       = (u64)offset << KHV_ACCESS_OFFSET_SHIFT |
		      (u64)width << KHV_ACCESS_WIDTH_SHIFT;
	bool done = true;

	khv_watchdog_excuse(self->runs, true);
	/* Pairs with the release below, and guards the tag. */
	while (done && __atomic_exchange_n(&state->busy, 1, __ATOMIC_ACQUIRE))
		done = khv_serve(self);
	if (done) {
		done = ask_daemon(self, slot,
				  write ? request | KHV_ACCESS_WRITE | *value
					: request,
				  value);
		khv_release(&state->busy, 0);
	}
	khv_watchdog_excuse(self->runs, false);
	return done;
}
