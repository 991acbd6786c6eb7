/* SPDX-License-Identifier: BSD-2-Clause */
/*
 * How the harts of one guest, and the root, make a guest's hart act.
 *
 * OpenSBI's own IPIs and fences are not used: they go by domain, and a hart
 * that stops can leave another waiting for ever. Here every loop that a lent
 * hart can be in serves fences.
 */

#include "machine.h"

/*
 * Needs the guest's lock, and returns whom to kick. The caller serves its own
 * events on its way out. The root has none, and passes no self.
 */
static u64 post(struct khv_hart *self, struct khv_hart *hart, u32 event)
{
	/* Pairs with the exchange in khv_serve. */
	khv_set_bits(&hart->events, event);
	return (u64)(hart != self) << khv_hart_id(hart);
}

/*
 * In this order, as a hart soon wants the lock. A kick that finds it gone does
 * no harm.
 */
static void unlock_and_kick(struct khv_guest *guest, u64 kicks)
{
	khv_unlock(&guest->lock);
	for (struct khv_hart *hart = khv.harts; kicks; hart++, kicks >>= 1) {
		if (kicks & 1)
			khv_machine_kick(hart);
	}
}

/*
 * Brings the harts' lines up to date with the PLIC, and lets go of the guest's
 * lock.
 */
void khv_plic_unlock(struct khv_hart *self, struct khv_guest *guest)
{
	u64 kicks = 0;

	khv_take_posts(guest);
	if (guest->traits & KHV_TRAIT_IMSIC) {
		khv_aplic_forward(guest);
		khv_unlock(&guest->lock);
		return;
	}
	khv_for_each_bit(index, guest->running) {
		struct khv_hart *hart = guest->harts[index];
		u32 line	      = khv_plic_raised(&guest->plic, index);

		if (guest->plic.mirrored)
			khv_mirror_show(guest, index);
		if (line == hart->plic_line)
			continue;
		/* Pairs with the acquire in khv_serve, which takes no lock. */
		khv_release(&hart->plic_line, line);
		/* A hart that has yet to enter would scrub the line away. */
		if (hart == self && self->entered)
			khv_machine_set_plic_line(line);
		else
			kicks |= post(self, hart, KHV_EVENT_PLIC);
	}
	unlock_and_kick(guest, kicks);
}

void khv_serve_fences(struct khv_hart *self)
{
	/*
	 * Pairs with khv_set_bits in khv_remote_fence: the request and the page
	 * tables are visible.
	 */
	u64 asked = khv_acquire(&self->fences_asked);

	for (u32 id = 0; asked; id++, asked >>= 1) {
		if (asked & 1) {
			khv_machine_fence(&khv.harts[id].fence);
			__atomic_fetch_and(&self->fences_asked, ~KHV_BIT(id),
					   __ATOMIC_RELEASE);
		}
	}
}

/* Returns false when the hart has to leave its guest. */
bool khv_serve(struct khv_hart *self)
{
	u32 events;

	/* An event that this misses has its kick still to come. */
	if (!khv_peek(&self->events))
		return true;
	events = __atomic_fetch_and(&self->events,
				    KHV_EVENT_LEAVE | KHV_EVENT_HOLD,
				    __ATOMIC_SEQ_CST);
	if (events & KHV_EVENT_FENCE)
		khv_serve_fences(self);
	if (events & KHV_EVENT_PLIC) {
		if (khv_peek(&self->runs->posted)) {
			khv_lock(&self->runs->lock);
			khv_plic_unlock(self, self->runs);
		}
		khv_machine_set_plic_line(khv_acquire(&self->plic_line));
	}
	if (events & KHV_EVENT_IPI)
		khv_machine_raise_ipi();
	if (events & KHV_EVENT_ALARM)
		self->retime = self->minds_alarm = true;
	if (events & KHV_EVENT_WATCHDOG)
		self->retime = self->minds_watchdog = true;
	return !(events & KHV_EVENT_LEAVE);
}

/* Serves the alarm and the watchdog, and has the hart trap for the next. */
void khv_set_timer(struct khv_hart *self)
{
	u64 alarm    = self->minds_alarm ? khv_clock_tick(self) : -1ULL;
	u64 watchdog = khv_watchdog_tick(self);

	self->retime = false;
	khv_machine_set_timers(self->timer,
			       alarm < watchdog ? alarm : watchdog);
}

/*
 * Targets are the guest's own hart numbers. Those that do not run are passed
 * over.
 */
void khv_signal(struct khv_hart *self, struct khv_guest *guest, u32 targets,
		u32 event)
{
	u64 kicks = 0;

	khv_lock(&guest->lock);
	khv_for_each_bit(index, targets & guest->running)
		kicks |= post(self, guest->harts[index], event);
	unlock_and_kick(guest, kicks);
}

void khv_remote_fence(struct khv_hart *self, u32 targets,
		      const struct khv_fence *fence)
{
	struct khv_guest *guest = self->runs;
	struct khv_hart *asked[KHV_MAX_GUEST_HARTS];
	u64 me = KHV_BIT(khv_hart_id(self)), kicks = 0;
	u32 count = 0;

	self->fence = *fence;
	khv_lock(&guest->lock);
	khv_for_each_bit(index, targets & guest->running) {
		asked[count] = guest->harts[index];
		khv_set_bits(&asked[count]->fences_asked, me);
		kicks |= post(self, asked[count++], KHV_EVENT_FENCE);
	}
	unlock_and_kick(guest, kicks);

	while (count--) {
		/* Pairs with the release in khv_serve_fences. */
		while (khv_acquire(&asked[count]->fences_asked) & me)
			khv_serve(self);
	}
}
