/* SPDX-License-Identifier: BSD-2-Clause */
/* What differs between boards: room for the pool, PMP entries, and fences. */

#include <stdlib.h>

#include "socs.h"
#include "test.h"

#define GIB    (1ULL << 30)
#define RFENCE 0x52464e43

static struct khv_range carve(const char *chip, struct khv_partition memory,
			      struct khv_range taken, u64 size)
{
	const struct khv_soc *soc = khv_socs;

	while (soc->compatible && strcmp(soc->compatible, chip))
		soc++;
	return khv_carve(soc, &memory, &taken, 1, size);
}

static bool touches(struct khv_range range, u64 start, u64 end)
{
	return range.base < end && start < range.base + range.size;
}

TEST(no_pool_on_a_visionfive_2_is_where_u_boot_loads_files_or_moves_itself)
{
	for (u64 size = 2 * GIB; size <= 8 * GIB; size *= 2) {
		struct khv_partition memory = { 1, { { GIB, size } } };
		u64 top = size == 2 * GIB ? 3 * GIB : 4 * GIB;

		for (u64 wish = KHV_POOL_BY_DEFAULT; wish <= 16 * GIB;
		     wish <<= 17) {
			struct khv_range both =
				carve("starfive,jh7110", memory,
				      (struct khv_range){ GIB, MIB }, wish);

			if (wish == KHV_POOL_BY_DEFAULT)
				EQUAL(both.size, size / 4 + KHV_CONTROL_SIZE);
			CHECK(!touches(both, 0, 0x8c000000));
			CHECK(!touches(both, top - 64 * MIB, top));
			CHECK(!touches(both, GIB + size, -1ULL));
		}
	}
}

TEST(a_pool_avoids_what_is_reserved_and_shrinks_to_the_largest_room)
{
	struct khv_partition memory = { 2,
					{ { 0, 2 * GIB }, { 4 * GIB, GIB } } };
	struct khv_range both =
		carve("other", memory, (struct khv_range){ GIB + 4096, 4096 },
		      8 * GIB);

	EQUAL(both.base, 4 * GIB);
	EQUAL(both.size, GIB - 128 * MIB);
	memory.count = 1;
	both = carve("other", memory, (struct khv_range){ GIB + 4096, 4096 },
		     8 * GIB);
	EQUAL(both.base, GIB + 2 * MIB);
	memory.ranges[0].size = 256 * MIB;
	EQUAL(carve("other", memory, both, GIB).size, 0);
}

TEST(merging_entries_opens_and_closes_nothing_more)
{
	u32 saved = 0;

	srand(1);
	for (u32 round = 0; round < 3000; round++) {
		struct khv_pmp plan = { 0 }, merged;

		for (u32 i = 0; i < 6; i++) {
			u64 size		 = 4096 * (1 + rand() % 4);
			struct khv_partition one = {
				1, { { rand() % 8 * size, size } }
			};

			khv_pmp_add(&plan, &one, rand() % 6 ? 0 : KHV_PMP_RWX);
		}
		khv_pmp_entry(&plan, 0x18 | KHV_PMP_RWX, -1ULL >> 10);
		merged = plan;
		khv_pmp_merge(&merged);
		saved += plan.count - merged.count;
		for (u64 at = 0; at < 40 * 4096; at += 4096)
			EQUAL(pmp_allows(&merged, at), pmp_allows(&plan, at));
	}
	CHECK(saved > 1000);
}

TEST(some_sealed_guests_never_need_more_entries_than_all)
{
	struct khv_pmp all, some;

	for (u32 i = 0; i < 4; i++) {
		khv.partitions[i] =
			(struct khv_partition){ 1, { { i * GIB, GIB } } };
		khv.guests[i].partition	   = &khv.partitions[i];
		khv.guests[i].private_size = GIB;
		khv.guests[i].shut	   = i % 2;
	}
	khv_root_plan(&all, true);
	khv_root_plan(&some, false);
	CHECK(some.count <= all.count);
}

TEST(a_guarded_register_can_be_read_and_a_guarded_alias_cannot)
{
	struct khv_pmp plan;

	khv.guarded = (struct khv_partition){
		2, { { 0x100000, 4096 }, { 16 * GIB, GIB } }
	};
	create(1, 1);
	EQUAL(root(KHV_SBI_GUEST_SEAL, 1, 2 * MIB, 0), 0);
	khv_root_plan(&plan, true);
	EQUAL(plan.config[plan.count - 2] & KHV_PMP_RWX, KHV_PMP_R);
	EQUAL(plan.config[plan.count - 1] & KHV_PMP_RWX, 0);
}

TEST(a_root_that_has_not_asked_where_a_carved_pool_is_gets_none_of_it)
{
	khv.is_news = true;
	EQUAL(root(KHV_SBI_PARTITION_ADD, 1, mock.pool, 2 * MIB),
	      KHV_REFUSED_NO_POOL);
	root(KHV_SBI_LAYOUT, KHV_LIST_POOL, 0, 0);
	EQUAL(root(KHV_SBI_PARTITION_ADD, 1, mock.pool, 2 * MIB), 0);
}

TEST(an_alias_is_closed_to_the_root_to_its_calls_and_to_guests)
{
	struct khv_pmp plan;

	khv.aliases = (struct khv_partition){ 1, { { 16 * GIB, 16 * GIB } } };
	khv_pmp_entry(&khv.root_pmp, 0x18 | KHV_PMP_RWX, -1ULL >> 10);
	khv_root_plan(&plan, false);
	CHECK(!pmp_allows(&plan, 17 * GIB) && pmp_allows(&plan, 32 * GIB));
	CHECK(!khv_root_may_call(CONSOLE, 0, (u64[6]){ 8, 17 * GIB }));
	create(1, 1);
	EQUAL(root(KHV_SBI_GUEST_ADD_REGISTERS, 1, 17 * GIB, 4096),
	      KHV_REFUSED_RANGE);
}

TEST(a_fence_beyond_the_platforms_limit_flushes_everything)
{
	struct khv_guest *guest = create(1, 1);
	struct khv_result result;

	EQUAL(root(KHV_SBI_GUEST_START, 1, memory_of(1), 0), 0);
	for (khv.flush_limit = 0; khv.flush_limit <= 4096;
	     khv.flush_limit += 4096) {
		khv_guest_call(guest->harts[0], RFENCE, 1,
			       (u64[6]){ 1, 0, 8192, 4096 }, &result);
		EQUAL(mock.fenced_size, khv.flush_limit);
	}
}
