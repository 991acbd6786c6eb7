/* SPDX-License-Identifier: BSD-2-Clause */
/* DMA, as the model of an IOPMP judges it. */

#include "iopmp_model.h"

#define ROOT_MEMORY (FIRMWARE + 64 * MIB)

static bool start(void)
{
	khv.root_pmp.count = 0;
	khv_pmp_add(&khv.root_pmp,
		    &(struct khv_partition){ 1, { { FIRMWARE, MIB } } }, 0);
	khv_pmp_entry(&khv.root_pmp, 0x18 | KHV_PMP_RWX, -1ULL >> 10);
	khv.iopmp = (struct khv_partition){
		2, { { IOPMP_BASE, 0x2000 }, { IOPMP_BASE - 0x1000, 0x1000 } }
	};
	return khv_iopmp_start();
}

static u64 give(u64 guest, u64 rrid)
{
	return guest ? root(KHV_SBI_GUEST_ADD_REQUESTER, guest, rrid, 0)
		     : root(KHV_SBI_REQUESTER_RETURN, rrid, 0, 0);
}

static bool reaches(u32 rrid, u64 address)
{
	bool reads = iopmp_allows(rrid, address, 8, false);

	EQUAL(iopmp_allows(rrid, address, 8, true), reads);
	return reads;
}

TEST(a_guests_device_reaches_its_memory_and_nothing_else)
{
	iopmp_reset(40, 128);
	CHECK(start());
	for (u32 number = 1; number <= 3; number++) {
		create(number, 1);
		EQUAL(give(number, number), 0);
	}
	for (u32 round = 0; round < 20000; round++) {
		u32 rrid = roll() % IOPMP_RRIDS;
		u64 address =
			mock.pool + roll() % 9 * 2 * MIB + (roll() % 3 - 1) * 8;

		EQUAL(reaches(rrid, address),
		      rrid - 1 >= 3 || address - memory_of(rrid) < 4 * MIB);
		EQUAL(reaches(rrid, ROOT_MEMORY), rrid - 1 >= 3);
		CHECK(!reaches(rrid, FIRMWARE) && !reaches(rrid, IOPMP_BASE));
	}
	CHECK(!iopmp_allows(1, memory_of(2) - 8, 16, true));
}

TEST(blocked_dma_is_counted_for_the_guest_whose_device_tried_it)
{
	struct khv_guest *guest = create(1, 1), *other = create(2, 1);

	iopmp_reset(8, 32);
	CHECK(start());
	EQUAL(give(1, 4), 0);
	EQUAL(give(2, 5), 0);
	for (u64 count = 1; count <= 2; count++) {
		CHECK(!reaches(0, FIRMWARE));
		EQUAL(root(KHV_SBI_COLLECT_DMA_FAULT, 0, 0, 0), 0);
		CHECK(!reaches(4, memory_of(2) + 8 * count));
		for (u32 again = 0; again < 2; again++)
			EQUAL(root(KHV_SBI_COLLECT_DMA_FAULT, 0, 0, 0), 0);
		EQUAL(guest->page->dma_faults, count);
		EQUAL(guest->page->dma_fault_address, memory_of(2) + 8 * count);
	}
	EQUAL(other->page->dma_faults, 0);
}

TEST(a_destroyed_guests_device_reaches_nothing_until_the_root_takes_it_back)
{
	iopmp_reset(3, 64);
	CHECK(start());
	create(1, 1);
	create(2, 1);
	EQUAL(give(1, 1), 0);
	EQUAL(give(1, 2), 0);
	EQUAL(give(0, 1), KHV_REFUSED_DEVICE_OWNED);
	EQUAL(give(2, 1), KHV_REFUSED_DEVICE_OWNED);
	EQUAL(give(2, 3), KHV_REFUSED_FENCE_FULL);
	EQUAL(give(2, IOPMP_RRIDS), KHV_REFUSED_NO_FENCE);
	CHECK(reaches(3, ROOT_MEMORY));

	EQUAL(root(KHV_SBI_GUEST_DESTROY, 1, 0, 0), 0);
	EQUAL(give(2, 3), 0);
	CHECK(!reaches(1, memory_of(1)) && !reaches(1, memory_of(2)) &&
	      !reaches(1, ROOT_MEMORY));
	EQUAL(give(0, 1), 0);
	CHECK(reaches(1, ROOT_MEMORY) && !reaches(2, ROOT_MEMORY));
}

static void dma_goes_on(void)
{
	CHECK(reaches(0, ROOT_MEMORY) && !reaches(0, FIRMWARE) &&
	      reaches(1, memory_of(1)));
}

TEST(a_seal_shuts_the_roots_devices_out_and_disturbs_no_other_dma)
{
	iopmp_reset(8, 32);
	CHECK(start());
	create(1, 1);
	EQUAL(root(KHV_SBI_GUEST_SEAL, 1, 2 * MIB, 0), 0);
	EQUAL(give(1, 1), 0);
	iopmp.after_write = dma_goes_on;
	CHECK(reaches(0, memory_of(1)));

	EQUAL(root(KHV_SBI_GUEST_START, 1, memory_of(1), 0), 0);
	CHECK(!reaches(0, memory_of(1)) && reaches(0, memory_of(1) + 2 * MIB));
	EQUAL(give(1, 0), KHV_REFUSED_SEALED);
	EQUAL(give(0, 1), KHV_REFUSED_DEVICE_OWNED);

	khv_hart_leave(khv.guests[0].harts[0]);
	CHECK(reaches(0, memory_of(1)));
}

static u64 digest(void)
{
	u64 word;

	EQUAL(root(KHV_SBI_GUEST_START, 1, memory_of(1), 0), 0);
	khv_measure(khv.guests[0].harts[0]);
	EQUAL(khv_digest(&khv.guests[0], 0, &word), 0);
	khv_hart_leave(khv.guests[0].harts[0]);
	return word;
}

TEST(a_device_that_reaches_a_sealed_guest_shows_in_its_digest)
{
	u64 alone;

	iopmp_reset(8, 32);
	CHECK(start());
	create(1, 1);
	create(2, 1);
	EQUAL(root(KHV_SBI_GUEST_SEAL, 1, 2 * MIB, 0), 0);
	alone = digest();
	EQUAL(give(2, 1), 0);
	EQUAL(digest(), alone);
	EQUAL(give(1, IOPMP_RRIDS - 1), 0);
	CHECK(digest() != alone);
}

TEST(an_iopmp_that_cannot_hold_our_rules_is_left_off_and_fences_nothing)
{
	create(1, 1);
	for (u32 flaw = 0; flaw < 9; flaw++) {
		iopmp_reset(flaw == 0 ? 2 : 8, flaw == 1 ? 17 : 32);
		iopmp.hwcfg0 |= 6;
		if (flaw == 2)
			iopmp.hwcfg0 &= ~IOPMP_TOR_EN;
		if (flaw == 3)
			iopmp.hwcfg0 &= ~IOPMP_ADDRH_EN;
		iopmp.hwcfg2   = flaw == 4 ? 1 << 17 : 0;
		iopmp.hwcfg3   = flaw == 5;
		iopmp.entrylck = flaw == 6 ? 1 << 1 : 0;
		iopmp.srcmd[2] |= flaw == 7;
		iopmp.entry_offset = flaw == 8 ? 0x2000 : iopmp.entry_offset;
		CHECK(!start() && !(iopmp.hwcfg0 & 1));
		EQUAL(give(1, 1), KHV_REFUSED_NO_FENCE);
	}
}
