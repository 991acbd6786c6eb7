/* SPDX-License-Identifier: BSD-2-Clause */
/*
 * Which of a guest's harts wait in the firmware, for a pause or a debugger.
 * halt.c has the waiting itself. The root's calls never lead here for a sealed
 * guest.
 */

#include "khv.h"

/*
 * A hart that is let go counts as running at once, so the root never takes its
 * old registers for new ones.
 */
void khv_hold(struct khv_guest *guest, u32 harts, bool catch_breaks)
{
	/* The time of a pause does not count. */
	if (khv_peek(&guest->hold))
		khv_watchdog_reload(guest);
	khv_lock(&guest->lock);
	guest->hold	    = harts;
	guest->catch_breaks = catch_breaks;
	/* Pairs with the acquire in khv_halt, which then loads the registers. */
	khv_release(&guest->held, guest->held & harts);
	khv_unlock(&guest->lock);
	khv_signal(NULL, guest, -1u, KHV_EVENT_HOLD);
}

/* Holds every hart for an ebreak. False if the debugger has gone meanwhile. */
bool khv_hold_for_break(struct khv_hart *self)
{
	struct khv_guest *guest = self->runs;
	bool caught;

	khv_lock(&guest->lock);
	caught = guest->catch_breaks;
	if (caught)
		guest->hold = -1u;
	khv_unlock(&guest->lock);
	if (caught)
		khv_signal(self, guest, -1u, KHV_EVENT_HOLD);
	return caught;
}

/* Whether the hart has to wait. If so it counts as held, and the root is told. */
bool khv_stays(struct khv_hart *self)
{
	struct khv_guest *guest = self->runs;
	u32 own;

	khv_lock(&guest->lock);
	own = guest->hold & KHV_BIT(self->index);
	/* Pairs with the acquire in root_calls.c: the registers are stored. */
	khv_release(&guest->held, guest->held | own);
	if (!own)
		__atomic_fetch_and(&self->events, ~KHV_EVENT_HOLD,
				   __ATOMIC_SEQ_CST);
	khv_unlock(&guest->lock);
	if (own)
		khv_ring(guest, KHV_PENDING_STATE);
	return own;
}
