/* SPDX-License-Identifier: BSD-2-Clause */
/*
 * Random calls by the root and by guests, with the invariants checked after
 * each.
 */

#include "test.h"

static u64 value(void)
{
	const u64 choices[] = {
		roll() % 4,
		roll() % 4,
		roll() % 8,
		roll() % 70,
		KHV_KEEPER_ROOT,
		-(roll() % 3),
		roll(),
		memory_of(1 + roll() % 4),
		roll() % 4 * 2 * MIB,
		mock.pool + roll() % POOL_SIZE,
		KHV_WINDOW_SLOTS + roll() % 0x80,
		roll() % KHV_WINDOW_SIZE & ~3,
	};

	return choices[roll() % COUNT(choices)];
}

static void root_step(void)
{
	u64 guest = 1 + roll() % 3, function = roll() % 0x40,
	    keepers[]		= { 0, guest, KHV_KEEPER_ROOT };
	struct khv_state before = khv;
	u64 refusal;

	/* Random arguments alone would hardly ever get a guest going. */
	switch (roll() % 12) {
	case 0:
		refusal = root(KHV_SBI_PARTITION_ADD, guest, memory_of(guest),
			       4 * MIB);
		break;
	case 1:
		refusal = root(KHV_SBI_GUEST_CREATE, guest, guest, 0);
		break;
	case 2:
		refusal = root(KHV_SBI_HART_MOVE, roll() % HARTS,
			       keepers[roll() % 3], keepers[roll() % 3]);
		break;
	case 3:
		refusal = root(KHV_SBI_GUEST_START, guest, memory_of(guest), 0);
		break;
	case 4:
		refusal = root(KHV_SBI_GUEST_LIMIT, guest, roll() % 5,
			       roll() % 2);
		break;
	default:
		refusal = root(function, value(), value(), value());
	}
	if (refusal) {
		EQUAL(memcmp(before.harts, khv.harts, sizeof(khv.harts)), 0);
		for (u32 i = 0; i < KHV_MAX_GUESTS; i++)
			CHECK(before.guests[i].state == khv.guests[i].state &&
			      before.partitions[i].count ==
				      khv.partitions[i].count);
	}
}

static void guest_step(struct khv_hart *self)
{
	const u64 extensions[] = {
		HSM, HSM, IPI, RESET, CONSOLE, KHV_SBI_EXTENSION,
		KHV_SBI_EXTENSION, LEGACY_IPI,
		/* A fence would wait for harts that have no thread. */
		value() | 8
	};
	u64 args[6] = { value(), value(), value(), value() }, regs[32] = { 0 },
	    pc = value();
	struct khv_result result;

	/*
	 * The root can write anything to the pages that it shares with the
	 * firmware.
	 */
	((u64 *)khv_slot_page(self->runs, 0))[roll() % 8] = value();
	((u64 *)self->runs->page)[roll() % 8]		  = value();
	((u64 *)self->runs->partition->ranges[0].base)[roll() % 4] =
		roll() % 2 ? value() >> 2 | 1 : roll();

	khv_window_fault(self, regs, &pc,
			 roll() % 2 * ((8 + roll() % 4) << 60 | value() >> 12),
			 khv.control + value(), roll() % 2 * roll());
	EQUAL(regs[0], 0);
	if (khv_guest_call(self, extensions[roll() % 9],
			   roll() % 4 + roll() % 2 * 0x100, args,
			   &result) == KHV_HART_STOPS ||
	    !khv_serve(self))
		khv_hart_leave(self);
}

static void check_partitions(void)
{
	for (u32 i = 0; i < KHV_MAX_PARTITIONS; i++) {
		for (u32 r = 0; r < khv.partitions[i].count; r++) {
			struct khv_range range = khv.partitions[i].ranges[r];

			CHECK(khv_partition_contains(&khv.pool, range.base,
						     range.size));
			for (u32 other = 0; other < i; other++)
				CHECK(!khv_partition_overlaps(
					&khv.partitions[other], range.base,
					range.size));
		}
	}
}

TEST(no_sequence_of_calls_breaks_an_invariant_and_a_refused_one_changes_nothing)
{
	u64 guest_steps = 0, shared = 0;

	for (int step = 0; step < 200000; step++) {
		struct khv_hart *hart = &khv.harts[roll() % HARTS];

		if (hart->runs) {
			shared += khv_harts_running(hart->runs) > 1;
			guest_steps++;
			guest_step(hart);
		} else {
			root_step();
		}
		check_harts_and_locks();
		check_partitions();
	}
	CHECK(guest_steps > 10000 && shared > 100);
}
