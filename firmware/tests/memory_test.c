/* SPDX-License-Identifier: BSD-2-Clause */
/* Partitions, PMP plans and the page walk. */

#include "test.h"

TEST(a_pmp_plan_allows_exactly_the_partition)
{
	for (int round = 0; round < 2000; round++) {
		struct khv_partition partition = {
			.count = 1 + roll() % KHV_MAX_RANGES
		};
		struct khv_pmp plan = { 0 };

		for (u32 i = 0; i < partition.count; i++)
			partition.ranges[i] = (struct khv_range){
				(i * 4096ULL + roll() % 16) * KHV_MEMORY_GRAIN,
				(1 + roll() % 8) * KHV_MEMORY_GRAIN,
			};
		khv_pmp_add(&plan, &partition, KHV_PMP_RWX);
		for (u32 i = 0; i < partition.count; i++) {
			struct khv_range range = partition.ranges[i];

			CHECK(pmp_allows(&plan, range.base));
			CHECK(pmp_allows(&plan, range.base + range.size - 1));
			CHECK(!pmp_allows(&plan, range.base - 1));
			CHECK(!pmp_allows(&plan, range.base + range.size));
		}
	}
}

TEST(a_range_outside_the_pool_unaligned_wrapping_or_in_use_is_refused)
{
	u64 pool = mock.pool, ranges[][2] = {
		{ pool - 2 * MIB, 4 * MIB },
		{ pool + POOL_SIZE - 2 * MIB, 4 * MIB },
		{ pool + 8 * MIB, 0 },
		{ pool + 9 * MIB, 2 * MIB },
		{ pool + 8 * MIB, 3 * MIB },
		{ pool + 8 * MIB, -2 * MIB },
		{ pool + 2 * MIB, 4 * MIB },
		{ pool + 6 * MIB, 2 * MIB },
		{ pool, 16 * MIB },
		{ khv.control, 2 * MIB },
	};

	create(2, 1);
	for (u32 i = 0; i < COUNT(ranges); i++)
		EQUAL(root(KHV_SBI_PARTITION_ADD, 1, ranges[i][0],
			   ranges[i][1]),
		      KHV_REFUSED_RANGE);
	EQUAL(khv.partitions[0].count, 0);
	EQUAL(root(KHV_SBI_PARTITION_ADD, 2, pool, 2 * MIB), KHV_REFUSED_STATE);
	EQUAL(root(KHV_SBI_PARTITION_CLEAR, 2, 0, 0), KHV_REFUSED_STATE);
}

TEST(a_bare_metal_guests_partition_is_its_own)
{
	create(2, 1);
	EQUAL(root(KHV_SBI_PARTITION_ADD, 3, memory_of(3), 2 * MIB), 0);
	/*
	 * None, its own empty one, another guest's, one kept for another, an
	 * empty cluster, and no such one.
	 */
	for (u64 partition = 0; partition <= KHV_MAX_PARTITIONS + 1;
	     partition++)
		EQUAL(root(KHV_SBI_GUEST_CREATE, 1, partition, 0),
		      KHV_REFUSED_ARGUMENT);
	EQUAL(root(KHV_SBI_GUEST_CREATE, 3, 3, 0), 0);
}

TEST(a_range_for_which_no_pmp_entry_is_left_is_refused_not_dropped)
{
	for (u64 i = 0; i < 4; i++)
		EQUAL(root(KHV_SBI_PARTITION_ADD, 1, mock.pool + i * 8 * MIB,
			   6 * MIB),
		      0);
	EQUAL(root(KHV_SBI_PARTITION_ADD, 1, mock.pool + 32 * MIB, 2 * MIB),
	      KHV_REFUSED_PMP_ENTRIES);
	EQUAL(khv.partitions[0].count, 4);
}

/*
 * Builds tables in guest 1's memory that map virt by a leaf at this level, and
 * returns satp.
 */
static u64 map_page(u32 levels, u32 leaf_level, u64 virt, u64 leaf)
{
	u64 table = memory_of(1);

	for (u32 level = levels - 1;; level--, table += 4096) {
		u64 *entry = (u64 *)table + (virt >> (12 + 9 * level) & 511);

		*entry = level == leaf_level ? leaf : (table + 4096) >> 2 | 1;
		if (level == leaf_level)
			return (5ULL + levels) << 60 | memory_of(1) >> 12;
	}
}

TEST(the_walk_follows_every_mode_and_page_size)
{
	const struct khv_partition *partition = create(1, 1)->partition;
	u64 phys;

	CHECK(khv_translate(partition, 0, 0x1234, &phys) && phys == 0x1234);
	for (u32 levels = 3; levels <= 5; levels++) {
		for (u32 level = 0; level < levels; level++) {
			u64 virt = roll(), span = KHV_BIT(12 + 9 * level),
			    frame = (roll() >> 8) & -span;

			CHECK(khv_translate(
				partition,
				map_page(levels, level, virt, frame >> 2 | 7),
				virt, &phys));
			EQUAL(phys, frame | virt % span);
		}
	}
}

TEST(the_walk_knows_svnapot_and_ignores_memory_types)
{
	const struct khv_partition *partition = create(1, 1)->partition;
	u64 leaf = KHV_BIT(63) | KHV_BIT(62) | 0x12348000 >> 2 | 7, phys;

	CHECK(khv_translate(partition, map_page(3, 0, 0x7777abcd, leaf),
			    0x7777abcd, &phys));
	EQUAL(phys, 0x1234abcd);
}

TEST(the_walk_reads_no_table_outside_the_guest)
{
	const struct khv_partition *partition = create(1, 1)->partition;
	u64 satp = map_page(3, 2, 0, memory_of(2) >> 2 | 1), phys;

	/* A neighbour's memory holds what would be a good leaf. */
	*(u64 *)memory_of(2) = 7;
	CHECK(!khv_translate(partition, satp, 0, &phys));
	CHECK(!khv_translate(partition, 8ULL << 60 | memory_of(2) >> 12, 0,
			     &phys));
	CHECK(!khv_translate(partition, map_page(3, 0, 0, 6), 0, &phys));
	CHECK(!khv_translate(
		partition, map_page(3, 0, 0, memory_of(1) >> 2 | 1), 0, &phys));
	CHECK(!khv_translate(partition, 11ULL << 60 | memory_of(1) >> 12, 0,
			     &phys));
}
