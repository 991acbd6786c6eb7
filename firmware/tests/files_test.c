/* SPDX-License-Identifier: BSD-2-Clause */
/* Guests that own their harts' interrupt files, and their APLIC. */

#include "aplic.h"
#include "test.h"

#define SLOT_SOURCE KHV_SOURCE_SLOTS
#define IRQ	    11

static void put(struct khv_hart *self, u32 offset, u32 value)
{
	CHECK(khv_window_access(self, offset, 4, true, &value));
}

/* Guest 1, with harts 1 and 3. */
static struct khv_guest *with_files(void)
{
	struct khv_guest *guest = create(1, 2);

	EQUAL(root(KHV_SBI_HART_MOVE, 3, KHV_KEEPER_ROOT, 1), 0);
	EQUAL(root(KHV_SBI_GUEST_FILES, 1, KHV_FILES_GIVE, 0), 0);
	guest->page->traits = KHV_TRAIT_IMSIC;
	return guest;
}

/* Starts it, and has a source go to its hart 0 as identity 9. */
static struct khv_hart *listen_to(u32 source, u32 mode)
{
	struct khv_hart *self = &khv.harts[1];

	EQUAL(root(KHV_SBI_GUEST_START, 1, memory_of(1), 0), 0);
	put(self, APLIC_DOMAINCFG, APLIC_ENABLED);
	put(self, APLIC_SOURCECFG(source), mode);
	put(self, APLIC_TARGET(source), 1 << APLIC_HART_SHIFT | 9);
	put(self, APLIC_SETIE + APLIC_BY_NUMBER, source);
	return self;
}

/* How many messages the root's interrupt brings. */
static u64 inject(struct khv_hart *self, u32 source)
{
	mock.messages = 0;
	EQUAL(root(KHV_SBI_GUEST_INJECT, 1, source, 1), 0);
	khv_serve(self);
	return mock.messages;
}

static u64 messages_after(struct khv_hart *self, u32 offset, u32 value)
{
	mock.messages = 0;
	put(self, offset, value);
	return mock.messages;
}

TEST(a_guests_pmp_opens_the_files_of_its_own_harts_and_no_others)
{
	struct khv_pmp plan;

	khv_guest_plan(with_files(), &plan);
	for (u32 id = 0; id < HARTS; id++) {
		EQUAL(pmp_allows(&plan, FILE_OF(id)), id == 1 || id == 3);
		EQUAL(pmp_allows(&plan, FILE_OF(id + 1) - 1),
		      id == 1 || id == 3);
	}
}

TEST(each_hart_of_a_guest_with_files_runs_on_the_hart_that_has_its_file)
{
	struct khv_guest *guest = with_files();
	struct khv_hart *first	= listen_to(1, 0);

	EQUAL(root(KHV_SBI_HART_MOVE, 2, KHV_KEEPER_ROOT, KHV_KEEPER_POOL), 0);
	EQUAL(root(KHV_SBI_GUEST_LIMIT, 1, 3, 0), 0);
	EQUAL(call(first, HSM, 0, 2, memory_of(1), 0).error, KHV_FAILED);
	EQUAL(call(first, HSM, 0, 1, memory_of(1), 0).error, 0);
	khv_hart_leave(first);
	EQUAL(call(guest->harts[1], HSM, 0, 0, memory_of(1), 0).error, 0);
	CHECK(guest->harts[0] == &khv.harts[1] &&
	      guest->harts[1] == &khv.harts[3]);
	check_harts_and_locks();
}

TEST(a_hart_leaves_only_a_guest_that_does_not_run_and_takes_all_files_along)
{
	struct khv_guest *guest = with_files();
	struct khv_hart *self	= listen_to(1, 0);
	struct khv_pmp plan;

	EQUAL(root(KHV_SBI_HART_MOVE, 3, 1, KHV_KEEPER_ROOT),
	      KHV_REFUSED_HAS_FILES);
	khv_hart_leave(self);
	EQUAL(root(KHV_SBI_HART_MOVE, 3, 1, KHV_KEEPER_ROOT), 0);
	khv_guest_plan(guest, &plan);
	CHECK(!pmp_allows(&plan, FILE_OF(3)) && !khv_file(guest, 0));
}

TEST(no_guest_has_files_that_is_sealed_or_can_borrow_harts_or_lacks_pmp_entries)
{
	create(2, 2);
	EQUAL(root(KHV_SBI_GUEST_FILES, 2, KHV_FILES_GIVE, 0),
	      KHV_REFUSED_NO_FILES);
	EQUAL(root(KHV_SBI_GUEST_LIMIT, 2, 1, 0), 0);
	khv.pmp_entries = 1;
	EQUAL(root(KHV_SBI_GUEST_FILES, 2, KHV_FILES_GIVE, 0),
	      KHV_REFUSED_PMP_ENTRIES);
	khv.pmp_entries = 8;
	EQUAL(root(KHV_SBI_GUEST_SEAL, 2, 0, 0), 0);
	EQUAL(root(KHV_SBI_GUEST_FILES, 2, KHV_FILES_GIVE, 0),
	      KHV_REFUSED_SEALED);
	with_files();
	EQUAL(root(KHV_SBI_GUEST_SEAL, 1, 0, 0), KHV_REFUSED_STATE);
}

TEST(a_level_sends_a_message_as_it_rises_and_again_if_it_is_retriggered_while_high)
{
	struct khv_hart *self;

	khv_slot_page(with_files(), 0)->kind = KHV_SLOT_VIRTIO;
	self = listen_to(SLOT_SOURCE, APLIC_LEVEL_HIGH);
	EQUAL(inject(self, SLOT_SOURCE), 1);
	CHECK(mock.file == FILE_OF(1) && mock.identity == 9 &&
	      !self->plic_line);
	EQUAL(inject(self, SLOT_SOURCE), 0);
	EQUAL(messages_after(self, APLIC_SETIPNUM_LE, SLOT_SOURCE), 1);
	put(self, KHV_WINDOW_SLOTS + 0x64, 1);
	EQUAL(messages_after(self, APLIC_SETIPNUM_LE, SLOT_SOURCE), 0);
	EQUAL(inject(self, SLOT_SOURCE), 1);
}

TEST(an_edge_waits_while_its_source_or_the_domain_is_disabled)
{
	const u32 source = KHV_SOURCE_POWER_BUTTON;
	struct khv_hart *self;

	with_files();
	self = listen_to(source, APLIC_EDGE_RISING);
	put(self, APLIC_CLRIE, 1 << source);
	EQUAL(inject(self, source), 0);
	put(self, APLIC_DOMAINCFG, 0);
	EQUAL(messages_after(self, APLIC_SETIE, 1 << source), 0);
	EQUAL(messages_after(self, APLIC_DOMAINCFG, APLIC_ENABLED), 1);
	EQUAL(inject(self, source), 1);
}

TEST(an_edge_that_is_posted_while_the_last_is_being_passed_on_is_not_left_behind)
{
	const u32 source	= KHV_SOURCE_POWER_BUTTON;
	struct khv_guest *guest = with_files();
	struct khv_hart *self	= listen_to(source, APLIC_EDGE_RISING);

	khv_plic_edge(&guest->plic, source);
	root(KHV_SBI_GUEST_INJECT, 1, source, 0);
	khv_aplic_forward(guest);
	khv_serve(self);
	EQUAL(mock.messages, 2);
}

TEST(a_source_can_be_aimed_only_at_the_guests_own_harts)
{
	const u32 source = KHV_SOURCE_POWER_BUTTON;
	struct khv_hart *self;

	with_files();
	self = listen_to(source, APLIC_EDGE_RISING);
	for (u32 index = 0; index < 1 << 14; index++) {
		put(self, APLIC_TARGET(source),
		    index << APLIC_HART_SHIFT | 0x3ffff);
		EQUAL(messages_after(self, APLIC_SETIPNUM_LE, source),
		      index == 1 || index == 3);
		CHECK(!mock.messages || mock.file == FILE_OF(index));
	}
}

TEST(an_owned_devices_level_stays_masked_until_the_guest_retriggers_it)
{
	struct khv_hart *self;

	with_files();
	EQUAL(root(KHV_SBI_GUEST_ADD_INTERRUPT, 1, IRQ, 4), 0);
	self = listen_to(KHV_SOURCE_DEVICES, APLIC_LEVEL_HIGH);
	CHECK(khv_device_interrupt(self, IRQ));
	CHECK(mock.messages == 1 && mock.irqs[IRQ].masked);
	EQUAL(messages_after(self, APLIC_SETIPNUM_LE, KHV_SOURCE_DEVICES), 0);
	CHECK(!mock.irqs[IRQ].masked);

	/* Or a line that nobody listens to would keep the hart in the firmware. */
	put(self, APLIC_SOURCECFG(KHV_SOURCE_DEVICES), 0);
	CHECK(khv_device_interrupt(self, IRQ));
	CHECK(!mock.messages && mock.irqs[IRQ].masked);
}
