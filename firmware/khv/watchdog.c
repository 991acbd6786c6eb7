/* SPDX-License-Identifier: BSD-2-Clause */
/*
 * A guest's watchdog. It runs on the machine timers of the guest's own harts,
 * which the guest cannot mask and which need no root.
 *
 * Its registers are those of Allwinner's A10, the one watchdog that Debian's
 * kernel drives without a clock or a reset line. Each hart that has touched it
 * minds it, and if one of those leaves the guest, all others take over.
 */

#include "machine.h"

enum { CONTROL = 0, MODE = 4 };

#define CONTROL_RELOAD (0xa57 << 1 | 1)
#define MODE_ENABLED   1
#define MODE_BITS      0x7b
#define INTERVAL_SHIFT 3

static u64 ticks_of(u64 milliseconds)
{
	return milliseconds * khv_machine_tick_rate() / 1000;
}

void khv_watchdog_start(struct khv_guest *guest)
{
	guest->watchdog = (struct khv_watchdog){
		.milliseconds = (u32)khv_peek(&guest->page->watchdog)
	};
	khv_release(&guest->page->bitten, 0);
}

/* Needs the guest's lock. */
static void wind_up(struct khv_watchdog *watchdog, bool runs)
{
	watchdog->waiting_since = khv_machine_ticks();
	khv_release(&watchdog->due,
		    runs ? watchdog->waiting_since + watchdog->period : 0);
}

/* The hart sets its timer anew at the end of this trap. */
static void unlock_and_mind(struct khv_hart *self)
{
	khv_unlock(&self->runs->lock);
	self->retime = self->minds_watchdog = true;
}

bool khv_watchdog_pet(struct khv_hart *self)
{
	struct khv_watchdog *watchdog = &self->runs->watchdog;

	if (!watchdog->milliseconds)
		return false;
	khv_lock(&self->runs->lock);
	watchdog->period = ticks_of(watchdog->milliseconds);
	wind_up(watchdog, true);
	unlock_and_mind(self);
	return true;
}

/* The longest interval also stands for a time that the register cannot hold. */
static u64 interval(const struct khv_watchdog *watchdog)
{
	static const u16 milliseconds[] = { 500,   1000,  2000, 3000,
					    4000,  5000,  6000, 8000,
					    10000, 12000, 14000 };
	u32 code			= watchdog->mode >> INTERVAL_SHIFT;

	if (code < sizeof(milliseconds) / sizeof(*milliseconds))
		return milliseconds[code];
	return watchdog->milliseconds > 16000 ? watchdog->milliseconds : 16000;
}

u32 khv_watchdog_access(struct khv_hart *self, u32 offset, bool write,
			u32 value)
{
	struct khv_watchdog *watchdog = &self->runs->watchdog;

	if (!write)
		return offset == MODE ? khv_peek(&watchdog->mode) : 0;
	khv_lock(&self->runs->lock);
	if (offset == MODE) {
		watchdog->mode	 = value & MODE_BITS;
		watchdog->period = ticks_of(interval(watchdog));
		wind_up(watchdog, value & MODE_ENABLED);
	} else if (offset == CONTROL && value == CONTROL_RELOAD) {
		wind_up(watchdog, watchdog->due);
	}
	unlock_and_mind(self);
	return 0;
}

/*
 * The time that a sealed guest waits for a daemon does not count, or the root
 * could end it by not answering.
 */
void khv_watchdog_excuse(struct khv_guest *guest, bool waits)
{
	struct khv_watchdog *watchdog = &guest->watchdog;
	u64 now;

	if (!guest->private_size || !watchdog->milliseconds)
		return;
	khv_lock(&guest->lock);
	now = khv_machine_ticks();
	if (waits && !watchdog->waiters)
		watchdog->waiting_since = now;
	/* Before the count, which khv_watchdog_tick reads first. */
	if (!waits && watchdog->waiters == 1 && watchdog->due)
		khv_release(&watchdog->due,
			    watchdog->due + now - watchdog->waiting_since);
	khv_release(&watchdog->waiters, watchdog->waiters + (waits ? 1 : -1));
	khv_unlock(&guest->lock);
}

/* Gives a watchdog that runs the whole of its time again. */
void khv_watchdog_reload(struct khv_guest *guest)
{
	khv_lock(&guest->lock);
	wind_up(&guest->watchdog, guest->watchdog.due);
	khv_unlock(&guest->lock);
}

/* Ends the guest if it is due, and returns when to look again. */
u64 khv_watchdog_tick(struct khv_hart *self)
{
	static const char bite[] =
		"\nkhv: the watchdog was not petted in time\n";
	struct khv_guest *guest = self->runs;
	u32 waiters		= khv_acquire(&guest->watchdog.waiters);
	u64 due;

	/* While a debugger steps one hart, the one that pets may be held. */
	if (khv_peek(&guest->hold))
		khv_watchdog_reload(guest);
	due		     = khv_peek(&guest->watchdog.due);
	self->minds_watchdog = due;
	if (!due)
		return -1ULL;
	if (khv_machine_ticks() < due)
		return due;
	if (waiters)
		return khv_machine_ticks() + khv_peek(&guest->watchdog.period);
	/* Of several harts that find it due, one reports that. */
	if (!__atomic_compare_exchange_n(&guest->watchdog.due, &due, 0, false,
					 __ATOMIC_RELAXED, __ATOMIC_RELAXED))
		return due;
	khv_release(&guest->page->bitten, 1);
	khv_log(guest, bite, sizeof(bite) - 1);
	khv_guest_end(self, KHV_STOP_CRASH);
	return -1ULL;
}
