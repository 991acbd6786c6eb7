/* SPDX-License-Identifier: BSD-2-Clause */
/* The watchdog, and holding harts. */

#include "test.h"

#define MODE   (KHV_WINDOW_WATCHDOG + 4)
#define RELOAD 0x14af

static struct khv_guest *guest;
static struct khv_hart *self;

static void start(u32 milliseconds)
{
	guest		      = create(1, 2);
	guest->page->watchdog = milliseconds;
	EQUAL(root(KHV_SBI_GUEST_START, 1, memory_of(1), 0), 0);
	self = guest->harts[0];
}

static void put(u32 offset, u32 value)
{
	CHECK(khv_window_access(self, offset, 4, true, &value));
}

static long pet(void)
{
	return call(self, KHV_SBI_EXTENSION, KHV_SBI_PET, 0, 0, 0).error;
}

/* Lets time pass, and does what the end of a trap does. */
static bool runs_after(u64 milliseconds)
{
	mock.ticks += milliseconds * TICK_RATE / 1000;
	khv_serve(self);
	if (self->minds_watchdog)
		khv_set_timer(self);
	return guest->state == KHV_STATE_RUNNING;
}

TEST(a_watchdog_starts_with_the_first_pet_and_bites_when_the_next_is_late)
{
	start(100);
	CHECK(runs_after(5000));
	for (u32 i = 0; i < 3; i++)
		CHECK(!pet() && runs_after(99));
	EQUAL(mock.own_timer, mock.ticks + TICK_RATE / 1000);
	CHECK(!runs_after(1) && guest->page->bitten);
	EQUAL(guest->stop_reason, KHV_STOP_CRASH);
}

TEST(a_guest_that_was_given_no_watchdog_has_none)
{
	u32 value = 3;

	start(0);
	guest->page->watchdog = 1;
	EQUAL(pet(), KHV_NOT_SUPPORTED);
	CHECK(!khv_window_access(self, MODE, 4, true, &value));
}

TEST(linux_sets_the_time_and_its_longest_stands_for_a_longer_one)
{
	start(60000);
	put(MODE, 2 << 3);
	put(KHV_WINDOW_WATCHDOG, RELOAD);
	CHECK(runs_after(100000));
	put(MODE, 2 << 3 | 3);
	CHECK(runs_after(1999));
	put(KHV_WINDOW_WATCHDOG, RELOAD);
	CHECK(runs_after(1999));
	put(MODE, 0);
	CHECK(runs_after(100000));
	put(MODE, 11 << 3 | 3);
	CHECK(runs_after(59999) && !runs_after(1));
}

TEST(a_watchdog_outlives_the_hart_that_started_it)
{
	start(100);
	EQUAL(root(KHV_SBI_HART_MOVE, 2, KHV_KEEPER_ROOT, KHV_KEEPER_POOL), 0);
	EQUAL(call(self, HSM, 0, 1, memory_of(1), 0).error, 0);
	pet();
	khv_hart_leave(self);
	self = guest->harts[1];
	CHECK(runs_after(99) && !runs_after(1));
}

TEST(a_held_guests_watchdog_waits)
{
	start(100);
	pet();
	EQUAL(root(KHV_SBI_GUEST_HOLD, 1, -1, 0), 0);
	CHECK(khv_stays(self) && guest->held == 1);
	CHECK(runs_after(5000));
	mock.ticks += 5 * TICK_RATE;
	EQUAL(root(KHV_SBI_GUEST_HOLD, 1, 0, 0), 0);
	CHECK(!guest->held && !khv_stays(self) &&
	      !(self->events & KHV_EVENT_HOLD));
	CHECK(runs_after(99) && !runs_after(1));
}

static void a_second_passes(void)
{
	mock.ticks += TICK_RATE;
}

TEST(the_root_cannot_end_a_sealed_guest_by_keeping_it_waiting)
{
	guest		      = create(1, 1);
	guest->page->watchdog = 100;
	EQUAL(root(KHV_SBI_GUEST_SEAL, 1, 0, 0), 0);
	EQUAL(root(KHV_SBI_GUEST_START, 1, memory_of(1), 0), 0);
	self			      = guest->harts[0];
	khv_slot_page(guest, 0)->kind = KHV_SLOT_VIRTIO;
	CHECK(!pet() && runs_after(60));
	mock.meanwhile = a_second_passes;
	put(KHV_WINDOW_SLOTS + 0x70, 1);
	EQUAL(guest->page->sync_timeouts, 1);
	CHECK(runs_after(39) && !runs_after(1));
}

TEST(no_call_or_trait_holds_a_sealed_guest)
{
	guest = create(1, 1);
	EQUAL(root(KHV_SBI_GUEST_HOLD, 1, -1, 1), KHV_REFUSED_STATE);
	EQUAL(root(KHV_SBI_GUEST_SEAL, 1, 0, 0), 0);
	guest->page->traits = KHV_TRAIT_PAUSED;
	EQUAL(root(KHV_SBI_GUEST_START, 1, memory_of(1), 0), 0);
	EQUAL(root(KHV_SBI_GUEST_HOLD, 1, -1, 1), KHV_REFUSED_SEALED);
	self = guest->harts[0];
	CHECK(!(self->events & KHV_EVENT_HOLD));
	CHECK(!khv_hold_for_break(self) && !khv_stays(self));
}
