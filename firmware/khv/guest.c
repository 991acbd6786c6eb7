/* SPDX-License-Identifier: BSD-2-Clause */
/*
 * A guest's life: created, running, stopping, stopped, and perhaps running
 * again.
 */

#include "machine.h"

struct khv_state khv = { .problem = KHV_REFUSED_NO_POOL };

static void set_state(struct khv_guest *guest, u32 state, u32 stop_reason)
{
	khv_lock(&guest->lock);
	guest->stop_reason = stop_reason;
	/* Pairs with the acquire in khv_inject. */
	khv_release(&guest->state, state);
	khv_unlock(&guest->lock);
}

void khv_guest_create(struct khv_guest *guest, struct khv_partition *partition)
{
	guest->partition   = partition;
	guest->page	   = (void *)(khv.control +
				      (khv_guest_number(guest) - 1) * KHV_BLOCK_SIZE);
	guest->log_head	   = 0;
	guest->serial_head = 0;
	guest->max_harts   = 1;
	guest->pinned	   = false;
	set_state(guest, KHV_STATE_CREATED, KHV_STOP_NONE);
}

/* The harts that it would have to borrow, if it started them in their order. */
static u32 beyond_minimum(const struct khv_guest *guest)
{
	u32 harts = -1u;

	khv_for_each_hart(hart)
		harts <<= hart->reserved_for == guest;
	return harts;
}

u64 khv_guest_start(struct khv_guest *guest, u64 entry, u64 argument)
{
	u32 state = guest->state, stop_reason = guest->stop_reason;

	if (state != KHV_STATE_CREATED && state != KHV_STATE_STOPPED)
		return KHV_REFUSED_STATE;
	if (!khv_partition_contains(guest->partition, entry, 2))
		return KHV_REFUSED_RANGE;

	/*
	 * Injection is ignored until the state changes, so nothing from the
	 * last run survives.
	 */
	guest->plic	 = (struct khv_plic){ 0 };
	guest->aplic	 = (struct khv_aplic){ 0 };
	guest->witness	 = 0;
	guest->traits	 = khv_peek(&guest->page->traits);
	guest->held_back = guest->traits & KHV_TRAIT_BOOT_ON_MINIMUM
				   ? beyond_minimum(guest)
				   : 0;
	guest->hold = guest->traits & KHV_TRAIT_PAUSED && !guest->private_size
			      ? -1u
			      : 0;
	guest->catch_breaks = false;
	guest->acknowledged = 0;
	khv_release(&guest->posted, 0);
	/* As QEMU's firmware leaves it: 8 data bits, at 115200 baud. */
	guest->serial = (struct khv_serial){ .lcr     = 3,
					     .divisor = { 1 },
					     .slot    = KHV_MAX_SLOTS };
	khv_clock_start(guest);
	khv_watchdog_start(guest);
	for (u32 slot = 0; slot < KHV_MAX_SLOTS; slot++) {
		/* Go on from the last tag that the daemon can have seen. */
		u64 request = khv_peek(&khv_slot_page(guest, slot)->request);

		guest->slots[slot] =
			(struct khv_slot){ .tag = request >>
						  KHV_ACCESS_TAG_SHIFT };
	}
	set_state(guest, KHV_STATE_RUNNING, KHV_STOP_NONE);
	khv_serial_start(guest);
	if (!khv_hart_start(guest, 0, entry, argument)) {
		set_state(guest, state, stop_reason);
		return KHV_REFUSED_NO_HARTS;
	}
	/* The hart does nothing until it has had the lock that we hold. */
	if (guest->private_size)
		khv_set_shut(guest, true);
	khv_channels_follow(guest);
	return 0;
}

/*
 * Asks every hart to leave. Each does so on its way out of the firmware,
 * holding no lock and owing no fence. The first reason given stands.
 */
void khv_guest_stop(struct khv_guest *guest, u32 reason)
{
	if (guest->state != KHV_STATE_RUNNING)
		return;
	set_state(guest, KHV_STATE_STOPPING, reason);
	khv_signal(NULL, guest, -1u, KHV_EVENT_LEAVE);
}

/* A guest's own hart stops it. */
void khv_guest_end(struct khv_hart *self, u32 reason)
{
	khv_lock(&khv.lock);
	if (self->runs->state == KHV_STATE_RUNNING)
		self->runs->witness = self->index;
	khv_guest_stop(self->runs, reason);
	khv_unlock(&khv.lock);
}

void khv_guest_stopped(struct khv_guest *guest)
{
	for (u32 slot = 0; slot < KHV_MAX_SLOTS; slot++) {
		struct khv_slot_page *page = khv_slot_page(guest, slot);

		if (khv_peek(&page->kind) == KHV_SLOT_EMPTY)
			continue;
		/* Whoever sees the reset sees this too. */
		khv_count(&page->stops);
		khv_fence_memory();
		khv_slot_reset(guest, slot);
	}
	/* Without a reason, the guest has stopped its last hart. */
	set_state(guest, KHV_STATE_STOPPED,
		  guest->stop_reason ? guest->stop_reason : KHV_STOP_POWER_OFF);
	khv_channels_follow(guest);
	khv_ring(guest, KHV_PENDING_STATE);
}

void khv_guest_destroy(struct khv_guest *guest)
{
	khv_for_each_hart(hart) {
		if (hart->reserved_for == guest)
			hart->reserved_for = NULL;
	}
	khv_release_devices(guest);
	set_state(guest, KHV_STATE_NONE, KHV_STOP_NONE);
	khv_channels_follow(guest);
	guest->files	    = (struct khv_files){ 0 };
	guest->private_size = 0;
	guest->measured	    = false;
	guest->partition    = NULL;
}
