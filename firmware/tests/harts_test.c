/* SPDX-License-Identifier: BSD-2-Clause */
/* The hart pool and guests' lives. */

#include <pthread.h>
#include <sched.h>

#include "test.h"

static long start(struct khv_hart *self, u64 index)
{
	return call(self, HSM, 0, index,
		    memory_of(khv_guest_number(self->runs)), 0)
		.error;
}

static void make_spare(u32 hart)
{
	EQUAL(root(KHV_SBI_HART_MOVE, hart, KHV_KEEPER_ROOT, KHV_KEEPER_POOL),
	      0);
}

TEST(a_minimum_is_a_reservation_and_a_maximum_a_limit)
{
	struct khv_hart *one = run(1, 2), *two = run(2, 4);

	EQUAL(root(KHV_SBI_HART_MOVE, 3, KHV_KEEPER_ROOT, 1), 0);
	EQUAL(start(two, 1), KHV_FAILED);
	make_spare(4);
	make_spare(5);
	EQUAL(khv_harts_available(one->runs), 1);
	EQUAL(start(one, 1), 0);
	EQUAL(start(one, 2), KHV_FAILED);
	CHECK(one->runs->harts[1] == &khv.harts[3]);
	EQUAL(root(KHV_SBI_GUEST_LIMIT, 1, 1, 0), KHV_REFUSED_HARTS_RUNNING);
}

TEST(giving_up_any_hart_returns_a_borrowed_one_unless_the_harts_are_pinned)
{
	for (u32 pinned = 0; pinned <= 1; pinned++) {
		struct khv_hart *own	  = run(1 + pinned, 2),
				*borrowed = &khv.harts[3 + pinned];
		struct khv_guest *guest	  = own->runs;

		root(KHV_SBI_GUEST_LIMIT, 1 + pinned, 2, pinned);
		make_spare(3 + pinned);
		EQUAL(start(own, 1), 0);
		khv_hart_leave(own);
		CHECK(own->reserved_for == (pinned ? guest : NULL));
		CHECK(borrowed->reserved_for == (pinned ? NULL : guest));
		root(KHV_SBI_HART_MOVE, khv_hart_id(own), KHV_KEEPER_POOL,
		     KHV_KEEPER_ROOT);
	}
}

TEST(a_hart_that_is_absent_running_or_anothers_does_not_move)
{
	run(1, 1);
	create(2, 1);
	EQUAL(root(KHV_SBI_HART_MOVE, HARTS, KHV_KEEPER_ROOT, 1),
	      KHV_REFUSED_HART_UNUSABLE);
	EQUAL(root(KHV_SBI_HART_MOVE, 0, KHV_KEEPER_ROOT, 1),
	      KHV_REFUSED_HART_IN_USE);
	EQUAL(root(KHV_SBI_HART_MOVE, 1, 1, KHV_KEEPER_ROOT),
	      KHV_REFUSED_HART_IN_USE);
	EQUAL(root(KHV_SBI_HART_MOVE, 1, 1, 2), KHV_REFUSED_HART_IN_USE);
	EQUAL(root(KHV_SBI_HART_MOVE, 2, KHV_KEEPER_POOL, 1),
	      KHV_REFUSED_HART_IN_USE);
	EQUAL(root(KHV_SBI_HART_MOVE, 2, 2, 3), KHV_REFUSED_NO_GUEST);
	EQUAL(root(KHV_SBI_GUEST_DESTROY, 1, 0, 0), KHV_REFUSED_STATE);
}

TEST(a_stopping_guest_starts_no_hart_and_keeps_its_first_reason)
{
	struct khv_hart *self	= run(1, 2);
	struct khv_guest *guest = self->runs;

	make_spare(2);
	call(self, RESET, 0, 1, 0, 0);
	root(KHV_SBI_GUEST_STOP, 1, 0, 0);
	EQUAL(start(self, 1), KHV_FAILED);
	CHECK(!khv_serve(self) && !khv_serve(self));
	khv_hart_leave(self);
	EQUAL(guest->state, KHV_STATE_STOPPED);
	EQUAL(guest->stop_reason, KHV_STOP_REBOOT);
	EQUAL(guest->page->pending, KHV_PENDING_STATE);
}

TEST(no_event_of_one_guest_reaches_a_harts_next_owner)
{
	struct khv_hart *one = run(1, 2), *two = run(2, 2),
			*spare = &khv.harts[3];

	make_spare(3);
	EQUAL(start(one, 1), 0);
	call(one, IPI, 0, 2, 0, 0);
	khv_hart_leave(spare);
	EQUAL(start(two, 1), 0);
	call(one, IPI, 0, -2, 0, 0);
	CHECK(khv_serve(spare) && khv_serve(two));
	EQUAL(mock.ipis, 0);
}

#define ROUNDS 30

static bool finished;

/*
 * As in park.c. The guest's part: it checks its entry, fences all its harts,
 * and stops.
 */
static void *spare_hart(void *argument)
{
	struct khv_hart *self = argument;

	while (!khv_acquire(&finished)) {
		khv_lock(&khv.lock);
		u32 place = self->place;
		khv_unlock(&khv.lock);

		if (place == KHV_HART_GUEST) {
			EQUAL(self->entry,
			      memory_of(khv_guest_number(self->runs)));
			EQUAL(self->argument, khv_guest_number(self->runs));
			call(self, RFENCE, 1, 0, -1, 0);
			khv_hart_leave(self);
		}
		sched_yield();
	}
	return NULL;
}

static void *contender(void *argument)
{
	struct khv_hart *self = argument;
	u32 number	      = khv_guest_number(self->runs);

	for (int won = 0; won < ROUNDS || self->runs->harts[1]; sched_yield()) {
		if (won < ROUNDS)
			won += !call(self, HSM, 0, 1, memory_of(number), number)
					.error;
		call(self, RFENCE, 1, 0, -1, 0);
		khv_serve(self);
	}
	return NULL;
}

TEST(two_guests_share_a_hart_while_fences_cross_without_deadlock_or_mixed_entries)
{
	struct khv_hart *one = run(1, 2), *two = run(2, 2);
	pthread_t threads[3];

	make_spare(3);
	pthread_create(&threads[0], NULL, contender, one);
	pthread_create(&threads[1], NULL, contender, two);
	pthread_create(&threads[2], NULL, spare_hart, &khv.harts[3]);
	pthread_join(threads[0], NULL);
	pthread_join(threads[1], NULL);
	khv_release(&finished, true);
	pthread_join(threads[2], NULL);
	CHECK(mock.fences >= ROUNDS * 4);
}

TEST(a_legacy_mask_is_read_through_the_page_table_and_only_in_own_memory)
{
	struct khv_hart *self = run(1, 2), *other = run(2, 1);
	u64 *table = (u64 *)memory_of(1), *theirs = (u64 *)memory_of(2);
	u64 mask = (u64)&table[600], gigapage = mask >> 30 << 30;

	table[600] = *theirs = -1ULL;
	other->events	     = 0;
	EQUAL(call(self, LEGACY_IPI, 0, (u64)theirs, 0, 0).error,
	      KHV_INVALID_ADDRESS);
	EQUAL(call(self, LEGACY_IPI, 0, mask + 1, 0, 0).error,
	      KHV_INVALID_ADDRESS);

	mock.satp = 8ULL << 60 | (u64)table >> 12;
	table[1]  = gigapage >> 2 | 0xf;
	EQUAL(call(self, LEGACY_IPI, 0, 4096, 0, 0).error, KHV_INVALID_ADDRESS);
	khv_serve(self);
	EQUAL(mock.ipis, 0);
	EQUAL(call(self, LEGACY_IPI, 0, KHV_BIT(30) + mask - gigapage, 0, 0)
		      .error,
	      0);
	khv_serve(self);
	EQUAL(mock.ipis, 1);
	EQUAL(other->events, 0);
}
