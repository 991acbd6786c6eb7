/* SPDX-License-Identifier: BSD-2-Clause */
/* The hart pool: whom each hart is kept for, and which guest it runs. */

#include "machine.h"

static u64 keeper(const struct khv_hart *hart)
{
	return hart->place == KHV_HART_ROOT
		       ? KHV_KEEPER_ROOT
		       : khv_guest_number(hart->reserved_for);
}

u64 khv_hart_move(struct khv_hart *hart, u64 from, u64 to)
{
	struct khv_guest *guest = NULL;
	u64 refusal;

	if (to != KHV_KEEPER_ROOT && to != KHV_KEEPER_POOL) {
		if (to > KHV_MAX_GUESTS ||
		    khv.guests[to - 1].state == KHV_STATE_NONE)
			return KHV_REFUSED_NO_GUEST;
		guest = &khv.guests[to - 1];
	}
	if (hart->place < KHV_HART_ROOT)
		return KHV_REFUSED_HART_UNUSABLE;
	if (hart->reserved_for && hart->reserved_for->shut)
		return KHV_REFUSED_SEALED;
	if (keeper(hart) != from ||
	    (hart->runs && to != KHV_KEEPER_POOL && hart->runs != guest))
		return KHV_REFUSED_HART_IN_USE;
	if (from == to)
		return 0;
	/* A guest's files go with the first hart that it loses. */
	if (hart->reserved_for && hart->reserved_for->files.count) {
		if (hart->reserved_for->running)
			return KHV_REFUSED_HAS_FILES;
		hart->reserved_for->files = (struct khv_files){ 0 };
	}

	if (from == KHV_KEEPER_ROOT) {
		refusal = khv_machine_lend(hart);
		if (refusal)
			return refusal;
		hart->place = KHV_HART_PARKED;
	} else if (to == KHV_KEEPER_ROOT) {
		hart->place = KHV_HART_ROOT;
		khv_machine_kick(hart);
	}
	hart->reserved_for = guest;
	return 0;
}

u32 khv_harts_running(const struct khv_guest *guest)
{
	u32 count = 0;

	for (u32 rest = khv_peek(&guest->running); rest; rest &= rest - 1)
		count++;
	return count;
}

/* Only a hint, so it takes no lock for which a guest could have to wait. */
u32 khv_harts_available(const struct khv_guest *guest)
{
	u32 count = 0,
	    room  = khv_peek(&guest->max_harts) - khv_harts_running(guest);

	khv_for_each_hart(hart) {
		const struct khv_guest *kept_for =
			khv_peek(&hart->reserved_for);

		if (khv_peek(&hart->place) == KHV_HART_PARKED &&
		    (!kept_for || kept_for == guest))
			count++;
	}
	return count < room ? count : room;
}

static struct khv_hart *find_parked(const struct khv_guest *reserved_for)
{
	khv_for_each_hart(hart) {
		if (hart->place == KHV_HART_PARKED &&
		    hart->reserved_for == reserved_for)
			return hart;
	}
	return NULL;
}

/* The hart with its file, or one of the guest's reserved harts, or a spare one. */
static struct khv_hart *find_for(const struct khv_guest *guest, u32 index)
{
	struct khv_hart *hart;

	if (!guest->files.count)
		return find_parked(guest) ?: find_parked(NULL);
	hart = &khv.harts[guest->files.harts[index]];
	return index < guest->files.count && hart->place == KHV_HART_PARKED
		       ? hart
		       : NULL;
}

bool khv_hart_start(struct khv_guest *guest, u32 index, u64 entry, u64 argument)
{
	struct khv_hart *hart = find_for(guest, index);

	if (!hart || khv_harts_running(guest) >= guest->max_harts)
		return false;

	khv_lock(&guest->lock);
	hart->place	    = KHV_HART_GUEST;
	hart->runs	    = guest;
	hart->index	    = index;
	hart->entry	    = entry;
	hart->argument	    = argument;
	hart->timer	    = -1ULL;
	hart->muted	    = 0;
	guest->harts[index] = hart;
	guest->running |= KHV_BIT(index);
	if (guest->hold || guest->catch_breaks)
		khv_set_bits(&hart->events, KHV_EVENT_HOLD);
	khv_routes_follow(guest);
	khv_plic_unlock(NULL, guest);

	khv_machine_kick(hart);
	return true;
}

/*
 * A guest that gives up any hart while it borrows one has given the borrowed
 * one back.
 */
static void pass_reservation_on(struct khv_hart *self, struct khv_guest *guest)
{
	khv_for_each_bit(index, guest->running) {
		if (self->reserved_for && !guest->harts[index]->reserved_for) {
			guest->harts[index]->reserved_for = guest;
			self->reserved_for		  = NULL;
		}
	}
}

/* Takes the calling hart out of its guest. The last one out stops the guest. */
void khv_hart_leave(struct khv_hart *self)
{
	struct khv_guest *guest = self->runs;

	khv_lock(&khv.lock);
	/*
	 * A hart may have been asked to mind the alarm or the watchdog, and not know it yet.
	 * Those that leave meanwhile do the same after us.
	 */
	if (khv_peek(&guest->clock.armed))
		khv_signal(self, guest, -1u, KHV_EVENT_ALARM);
	if (khv_peek(&guest->watchdog.due))
		khv_signal(self, guest, -1u, KHV_EVENT_WATCHDOG);
	if (guest->shut && khv_harts_running(guest) == 1)
		khv_unseal(guest);
	khv_lock(&guest->lock);
	guest->harts[self->index] = NULL;
	guest->running &= ~KHV_BIT(self->index);
	guest->held &= ~KHV_BIT(self->index);
	khv_routes_follow(guest);
	/*
	 * Events are posted under the guest's lock, so none of this guest's
	 * reaches the next. The exception, in khv_post, does no harm.
	 */
	khv_release(&self->events, 0);
	self->plic_line	  = false;
	self->minds_alarm = self->minds_watchdog = self->retime = false;
	self->runs						= NULL;
	self->place = KHV_HART_PARKED;
	/* A post that was left to this hart goes to the others. */
	khv_plic_unlock(NULL, guest);

	/*
	 * Before the root can have the hart back: a sibling may be waiting for
	 * a fence.
	 */
	khv_serve_fences(self);
	if (!guest->pinned)
		pass_reservation_on(self, guest);
	if (!guest->running)
		khv_guest_stopped(guest);
	khv_unlock(&khv.lock);
}
