/* SPDX-License-Identifier: BSD-2-Clause */
/* Sealed guests, and the devices that guests own. */

#include "sha256.h"
#include "test.h"

#define RTC   0x101000
#define CLAIM 0x200004

/*
 * A root with five closed regions that cannot be merged, and the one that
 * opens the rest.
 */
static void six_root_entries(void)
{
	for (u64 i = 0; i < 5; i++)
		khv_pmp_add(&khv.root_pmp,
			    &(struct khv_partition){
				    1, { { FIRMWARE + i * 8192, 4096 } } },
			    0);
	khv_pmp_entry(&khv.root_pmp, 0x18 | KHV_PMP_RWX, -1ULL >> 10);
}

static bool root_reaches(u64 address)
{
	struct khv_pmp plan;

	khv_root_plan(&plan, false);
	CHECK(plan.count <= khv.pmp_entries);
	return pmp_allows(&plan, address);
}

static struct khv_hart *start(u32 number)
{
	EQUAL(root(KHV_SBI_GUEST_START, number, memory_of(number), 0), 0);
	return khv.guests[number - 1].harts[0];
}

TEST(sha256_agrees_with_another_implementation)
{
	/* Python's hashlib, of the bytes 0 to 127. */
	static const u32 expected[8] = {
		0x471fb943, 0xaa23c511, 0xf6f72f8d, 0x1652d9c8,
		0x80cfa392, 0xad805031, 0x20547703, 0xe56a2be5,
	};
	struct khv_sha256 hash;
	u8 message[128];

	for (u32 i = 0; i < sizeof(message); i++)
		message[i] = i;
	khv_sha256_begin(&hash);
	khv_sha256_add(&hash, message, 2);
	khv_sha256_end(&hash);
	EQUAL(memcmp(hash.state, expected, sizeof(expected)), 0);
}

TEST(a_seal_with_a_device_fits_8_entries_and_one_more_is_refused)
{
	six_root_entries();
	create(1, 1);
	create(2, 1);
	EQUAL(root(KHV_SBI_GUEST_SEAL, 1, 2 * MIB, 0), 0);
	EQUAL(root(KHV_SBI_GUEST_ADD_REGISTERS, 1, RTC, 4096), 0);
	EQUAL(root(KHV_SBI_GUEST_ADD_REGISTERS, 1, RTC + 4096, 4096),
	      KHV_REFUSED_ROOT_PMP);
	EQUAL(root(KHV_SBI_GUEST_SEAL, 2, 2 * MIB, 0), KHV_REFUSED_ROOT_PMP);

	CHECK(root_reaches(memory_of(1)) && root_reaches(RTC));
	start(1);
	CHECK(!root_reaches(memory_of(1)) &&
	      !root_reaches(memory_of(1) + 2 * MIB - 1));
	CHECK(!root_reaches(RTC) && !root_reaches(FIRMWARE));
	CHECK(root_reaches(memory_of(1) + 2 * MIB) && root_reaches(RTC + 4096));
}

TEST(the_root_cannot_act_on_a_shut_guest_and_gets_it_back_zeroed)
{
	u64 *secret = (u64 *)(memory_of(1) + 2 * MIB - 8), pool = mock.pool;
	struct khv_hart *self;

	khv_pmp_entry(&khv.root_pmp, 0x18 | KHV_PMP_RWX, -1ULL >> 10);
	khv.guarded = (struct khv_partition){ 1, { { 0x100000, 4096 } } };
	create(1, 2);
	EQUAL(root(KHV_SBI_HART_MOVE, 2, KHV_KEEPER_ROOT, 1), 0);
	EQUAL(root(KHV_SBI_GUEST_SEAL, 1, 2 * MIB, 0), 0);
	self	  = start(1);
	secret[0] = secret[1] = 1;

	for (u64 function = KHV_SBI_GUEST_LIMIT;
	     function <= KHV_SBI_GUEST_DESTROY; function++)
		EQUAL(root(function, 1, 1, 0), KHV_REFUSED_SEALED);
	EQUAL(root(KHV_SBI_HART_MOVE, 1, 1, KHV_KEEPER_POOL),
	      KHV_REFUSED_SEALED);
	EQUAL(root(KHV_SBI_HART_MOVE, 2, 1, KHV_KEEPER_ROOT),
	      KHV_REFUSED_SEALED);
	CHECK(!root_reaches(0x100000));
	CHECK(!khv_root_may_call(CONSOLE, 0, (u64[6]){ 8, pool - 4 }));
	CHECK(!khv_root_may_call(CONSOLE, 1, (u64[6]){ -1, pool + POOL_SIZE }));
	CHECK(!khv_root_may_call(CONSOLE, 1, (u64[6]){ 4, 0x100000 }));
	CHECK(!khv_root_may_call(0x44425452, 1, (u64[6]){ 0 }));
	CHECK(khv_root_may_call(CONSOLE, 0, (u64[6]){ 8, pool - 8 }));

	khv_hart_leave(self);
	CHECK(!secret[0] && secret[1] && !khv.shut_guests);
	CHECK(root_reaches(memory_of(1)) && root_reaches(0x100000));
	EQUAL(root(KHV_SBI_GUEST_DESTROY, 1, 0, 0), 0);
}

static u64 digest_with(u64 offset)
{
	struct khv_hart *self;
	u64 word;

	*(u8 *)(memory_of(1) + offset) = 1;
	self			       = start(1);
	EQUAL(root(KHV_SBI_GUEST_DIGEST, 1, 0, 0), KHV_REFUSED_STATE);
	khv_measure(self);
	word = call(self, KHV_SBI_EXTENSION, KHV_SBI_OWN_DIGEST, 0, 0, 0).value;
	EQUAL(khv_root_call(KHV_SBI_GUEST_DIGEST, (u64[6]){ 1, 0 }).value,
	      word);
	khv_hart_leave(self);
	return word;
}

TEST(the_digest_tells_what_private_memory_held_and_where)
{
	create(1, 1);
	EQUAL(root(KHV_SBI_GUEST_SEAL, 1, 2 * MIB, 0), 0);
	EQUAL(digest_with(0), digest_with(0));
	CHECK(digest_with(0) != digest_with(4096));
	CHECK(digest_with(2 * MIB - 1) != digest_with(2 * MIB));
	EQUAL(digest_with(2 * MIB), digest_with(3 * MIB));
}

TEST(registers_or_an_interrupt_that_are_not_the_roots_to_give_are_refused)
{
	u64 ranges[][2] = {
		{ FIRMWARE, 4096 },
		{ mock.pool + 32 * MIB, 4096 },
		{ khv.control, 4096 },
		{ RTC + 8, 4096 },
		{ RTC, 0 },
		{ -4096, 8192 },
		{ KHV_BIT(56) + FIRMWARE, 4096 },
	};

	create(1, 1);
	create(2, 1);
	for (u32 i = 0; i < COUNT(ranges); i++)
		EQUAL(root(KHV_SBI_GUEST_ADD_REGISTERS, 1, ranges[i][0],
			   ranges[i][1]),
		      KHV_REFUSED_RANGE);
	EQUAL(root(KHV_SBI_GUEST_ADD_REGISTERS, 1, RTC, 4096), 0);
	EQUAL(root(KHV_SBI_GUEST_ADD_INTERRUPT, 1, 11, 4), 0);
	EQUAL(root(KHV_SBI_GUEST_ADD_REGISTERS, 2, RTC - 4096, 8192),
	      KHV_REFUSED_DEVICE_OWNED);
	EQUAL(root(KHV_SBI_GUEST_ADD_INTERRUPT, 2, 11, 4),
	      KHV_REFUSED_DEVICE_OWNED);
	EQUAL(root(KHV_SBI_GUEST_INJECT, 1, KHV_SOURCE_DEVICES, 0),
	      KHV_REFUSED_ARGUMENT);

	EQUAL(root(KHV_SBI_GUEST_DESTROY, 1, 0, 0), 0);
	CHECK(!mock.irqs[11].taken);
	EQUAL(root(KHV_SBI_GUEST_ADD_REGISTERS, 2, RTC, 4096), 0);
}

TEST(a_devices_interrupt_follows_the_guests_harts_and_is_masked_until_completed)
{
	struct khv_hart *first, *second = &khv.harts[2];
	u32 value = 1;

	create(1, 2);
	root(KHV_SBI_HART_MOVE, 2, KHV_KEEPER_ROOT, 1);
	root(KHV_SBI_GUEST_ADD_INTERRUPT, 1, 11, 4);
	first = start(1);
	call(first, HSM, 0, 1, memory_of(1), 0);
	khv_window_access(second, 4 * KHV_SOURCE_DEVICES, 4, true, &value);
	value = KHV_BIT(KHV_SOURCE_DEVICES);
	khv_window_access(second, 0x2080, 4, true, &value);
	CHECK(mock.irqs[11].target == first);

	khv_hart_leave(first);
	CHECK(mock.irqs[11].target == second &&
	      khv_device_interrupt(first, 11));
	khv_window_access(second, CLAIM + 0x1000, 4, false, &value);
	CHECK(value == KHV_SOURCE_DEVICES && mock.irqs[11].masked);
	khv_window_access(second, CLAIM + 0x1000, 4, true, &value);
	CHECK(!mock.irqs[11].masked);

	CHECK(khv_device_interrupt(second, 11) &&
	      !khv_device_interrupt(second, 12));
	khv_hart_leave(second);
	CHECK(!mock.irqs[11].target && !mock.irqs[11].masked);
}
