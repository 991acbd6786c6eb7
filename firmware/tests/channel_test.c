/* SPDX-License-Identifier: BSD-2-Clause */
/* Channels: who reaches their memory, and their doorbells. */

#include "test.h"

#define REGISTERS KHV_WINDOW_CHANNELS
#define CLAIM	  0x200004
#define BASE	  (mock.pool + 32 * MIB)

static u32 get(struct khv_hart *self, u32 offset)
{
	u32 value = 0;

	CHECK(khv_window_access(self, offset, 4, false, &value));
	return value;
}

static void put(struct khv_hart *self, u32 offset, u32 value)
{
	CHECK(khv_window_access(self, offset, 4, true, &value));
}

/* Starts a member of channel 0 that listens to it. */
static struct khv_hart *member(u32 number, bool read_only)
{
	struct khv_guest *guest = create(number, 1);

	root(KHV_SBI_CHANNEL_CREATE, 0, BASE, MIB);
	EQUAL(root(KHV_SBI_CHANNEL_JOIN, 0, number, read_only), 0);
	EQUAL(root(KHV_SBI_GUEST_START, number, memory_of(number), 0), 0);
	put(guest->harts[0], 4 * KHV_SOURCE_CHANNELS, 1);
	put(guest->harts[0], 0x2004, 1 << (KHV_SOURCE_CHANNELS - 32));
	return guest->harts[0];
}

/* What a handler would find, or 0 if there is no interrupt. */
static u32 handle(struct khv_hart *self)
{
	u32 rung;

	khv_serve(self);
	if (!self->plic_line)
		return 0;
	EQUAL(get(self, CLAIM), KHV_SOURCE_CHANNELS);
	rung = get(self, REGISTERS + KHV_CHANNEL_TAKE);
	put(self, CLAIM, KHV_SOURCE_CHANNELS);
	return rung;
}

static bool may_write(const struct khv_guest *guest, u64 address)
{
	struct khv_pmp plan;

	khv_guest_plan(guest, &plan);
	return pmp_allows(&plan, address);
}

TEST(only_a_member_that_is_not_read_only_writes_a_channel_and_only_to_its_end)
{
	struct khv_guest *writer  = member(1, false)->runs,
			 *reader  = member(2, true)->runs;
	struct khv_hart *outsider = run(3, 1);
	u32 value		  = -1;

	CHECK(may_write(writer, BASE) && may_write(writer, BASE + MIB - 4));
	CHECK(!may_write(writer, BASE - 4) && !may_write(writer, BASE + MIB));
	CHECK(!may_write(reader, BASE) && !may_write(outsider->runs, BASE));
	CHECK(!khv_window_access(outsider, REGISTERS + KHV_CHANNEL_RING, 4,
				 true, &value));
	CHECK(!khv_window_access(writer->harts[0], REGISTERS + 0x1000, 4, false,
				 &value));
}

TEST(a_channel_shares_no_memory_with_a_guest_or_another_channel)
{
	member(1, false);
	EQUAL(root(KHV_SBI_CHANNEL_CREATE, 1, memory_of(1), 4096),
	      KHV_REFUSED_RANGE);
	EQUAL(root(KHV_SBI_CHANNEL_CREATE, 1, BASE - 2 * MIB, 2 * MIB + 4096),
	      KHV_REFUSED_RANGE);
	EQUAL(root(KHV_SBI_CHANNEL_CREATE, 1, FIRMWARE, 4096),
	      KHV_REFUSED_RANGE);
	EQUAL(root(KHV_SBI_CHANNEL_CREATE, 1, BASE + 2 * MIB, -BASE),
	      KHV_REFUSED_RANGE);
	EQUAL(root(KHV_SBI_PARTITION_ADD, 2, BASE, 2 * MIB), KHV_REFUSED_RANGE);
	EQUAL(root(KHV_SBI_CHANNEL_CREATE, 0, BASE + 2 * MIB, 4096),
	      KHV_REFUSED_CHANNEL_EXISTS);
	EQUAL(root(KHV_SBI_CHANNEL_DESTROY, 0, 0, 0),
	      KHV_REFUSED_CHANNEL_IN_USE);
}

TEST(a_channel_that_does_not_fit_the_pmp_is_refused_with_the_count)
{
	struct khv_guest *guest = create(1, 1);

	for (u32 i = 0; i < 4; i++) {
		EQUAL(root(KHV_SBI_CHANNEL_CREATE, i, BASE + i * 2 * MIB,
			   3 * 4096),
		      0);
		EQUAL(root(KHV_SBI_CHANNEL_JOIN, i, 1, false) >> 32,
		      i < 3 ? 0 : 9 + !!(memory_of(1) % (4 * MIB)));
	}
	EQUAL(guest->channel_count, 3);
	EQUAL(khv.channels[3].members, 1);
}

TEST(a_peer_that_rings_without_end_kicks_once_and_not_at_all_when_masked)
{
	struct khv_hart *self = member(1, false), *peer = member(2, true);

	EQUAL(handle(self), KHV_CHANNEL_CHANGED);
	mock.kicks[1] = 0;
	for (u32 i = 0; i < 100; i++)
		put(peer, REGISTERS + KHV_CHANNEL_RING, -1);
	EQUAL(mock.kicks[1], 1);
	EQUAL(handle(self), 1 << 2);

	put(self, REGISTERS + KHV_CHANNEL_MASK, 1 << 2);
	for (u32 i = 0; i < 100; i++) {
		put(peer, REGISTERS + KHV_CHANNEL_RING, -1);
		EQUAL(get(self, REGISTERS + KHV_CHANNEL_TAKE), 0);
	}
	EQUAL(mock.kicks[1], 1);
	EQUAL(root(KHV_SBI_CHANNEL_ACCESS, 0, KHV_CHANNEL_RING, 2), 0);
	EQUAL(handle(self), 1);
	put(self, REGISTERS + KHV_CHANNEL_MASK, 0);
	EQUAL(handle(self), 1 << 2);
	EQUAL(handle(peer), 0);
}

TEST(a_take_withdraws_the_interrupt_unless_it_may_have_been_claimed_unseen)
{
	struct khv_hart *self = member(1, false);

	for (u32 mirrored = 0; mirrored < 2; mirrored++) {
		self->runs->plic.mirrored = mirrored;
		EQUAL(root(KHV_SBI_CHANNEL_ACCESS, 0, KHV_CHANNEL_RING, 2), 0);
		CHECK(khv_serve(self) && self->plic_line);
		EQUAL(get(self, REGISTERS + KHV_CHANNEL_TAKE), 1);
		EQUAL(self->plic_line, mirrored);
	}
}

TEST(a_member_is_told_of_a_peers_start_crash_and_end)
{
	const u32 peer_2      = REGISTERS + KHV_CHANNEL_PEERS + 4 * 2,
		  once	      = 1 << KHV_PEER_STARTS_SHIFT;
	struct khv_hart *self = member(1, false), *peer = member(2, false);

	EQUAL(handle(self), KHV_CHANNEL_CHANGED);
	EQUAL(get(self, peer_2), once | KHV_PEER_MEMBER | KHV_PEER_RUNNING);
	khv_guest_end(peer, KHV_STOP_CRASH);
	khv_hart_leave(peer);
	EQUAL(handle(self), KHV_CHANNEL_CHANGED);
	EQUAL(get(self, peer_2), once | KHV_PEER_MEMBER | KHV_PEER_CRASHED);
	EQUAL(root(KHV_SBI_GUEST_DESTROY, 2, 0, 0), 0);
	EQUAL(handle(self), KHV_CHANNEL_CHANGED);
	EQUAL(get(self, peer_2), once | KHV_PEER_CRASHED);

	/* The next guest with that number is no member. */
	EQUAL(root(KHV_SBI_GUEST_CREATE, 2, 2, 0), 0);
	CHECK(!may_write(&khv.guests[1], BASE));
}

TEST(neither_the_root_nor_a_peer_takes_a_running_guests_lock_or_kicks_it_in_vain)
{
	struct khv_hart *self = member(1, false), *peer = member(2, false);
	u32 taken;

	handle(self);
	put(self, REGISTERS + KHV_CHANNEL_MASK, -1);
	taken	      = self->runs->lock.next;
	mock.kicks[1] = 0;
	for (u32 i = 0; i < 2000; i++) {
		khv_slot_page(self->runs, i % KHV_MAX_SLOTS)->kind = roll() % 4;
		root(KHV_SBI_GUEST_INJECT, 1, roll() % 20, roll());
		root(KHV_SBI_GUEST_STATE, 1, 0, 0);
		root(KHV_SBI_CHANNEL_ACCESS, 0, KHV_CHANNEL_RING, -1);
		put(peer, REGISTERS + KHV_CHANNEL_RING, -1);
	}
	khv_guest_end(peer, KHV_STOP_POWER_OFF);
	khv_hart_leave(peer);
	EQUAL(self->runs->lock.next, taken);
	EQUAL(mock.kicks[1], 0);

	/* Nor does the guest take the lock that all share, or wait for a notify. */
	taken				   = khv.lock.next;
	khv_slot_page(self->runs, 0)->kind = KHV_SLOT_UART;
	get(self, KHV_WINDOW_SPARE_HARTS);
	put(self, KHV_WINDOW_SLOTS + 0x50, 0);
	EQUAL(khv.lock.next, taken);
	EQUAL(self->runs->page->sync_accesses, 0);
}

TEST(an_interrupt_that_was_left_to_a_hart_that_stops_reaches_another)
{
	struct khv_hart *self = run(1, 2), *other;

	EQUAL(root(KHV_SBI_HART_MOVE, 2, KHV_KEEPER_ROOT, KHV_KEEPER_POOL), 0);
	EQUAL(call(self, HSM, 0, 1, memory_of(1), 0).error, 0);
	other = self->runs->harts[1];
	put(self, 4 * KHV_SOURCE_POWER_BUTTON, 1);
	put(self, 0x2000, 1 << KHV_SOURCE_POWER_BUTTON);
	put(self, 0x2080, 1 << KHV_SOURCE_POWER_BUTTON);
	EQUAL(root(KHV_SBI_GUEST_INJECT, 1, KHV_SOURCE_POWER_BUTTON, 0), 0);
	khv_hart_leave(self);
	CHECK(other->plic_line && other->events & KHV_EVENT_PLIC);
}
