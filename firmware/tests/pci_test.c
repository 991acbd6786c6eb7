/* SPDX-License-Identifier: BSD-2-Clause */
/* The firmware's part of a guest's PCI bus. */

#include "test.h"

#define SLOT   3
#define CONFIG (KHV_WINDOW_PCI + (SLOT << 15))
#define BAR    (KHV_WINDOW_BARS + 7 * KHV_WINDOW_SLOT_SIZE)

static struct khv_slot_page *page;
static u32 asked;

static void daemon_answers(void)
{
	asked	    = page->request >> KHV_ACCESS_OFFSET_SHIFT & 0xfff;
	page->reply = (page->request & -KHV_BIT(KHV_ACCESS_TAG_SHIFT)) | 42;
}

/* A guest with a function in SLOT, whose BAR it has moved. */
static struct khv_hart *with_function(u32 traits)
{
	struct khv_guest *guest = create(1, 1);

	guest->page->traits = traits;
	page		    = khv_slot_page(guest, SLOT);
	page->kind	    = KHV_SLOT_PCI;
	page->bar	    = 8;
	mock.meanwhile	    = daemon_answers;
	EQUAL(root(KHV_SBI_GUEST_START, 1, memory_of(1), 0), 0);
	return guest->harts[0];
}

static u32 get(struct khv_hart *self, u32 offset, u32 width)
{
	u32 value = 0;

	CHECK(khv_window_access(self, offset, width, false, &value));
	return value;
}

static void put(struct khv_hart *self, u32 offset, u32 width, u32 value)
{
	CHECK(khv_window_access(self, offset, width, true, &value));
}

TEST(a_guest_without_the_trait_has_no_bus)
{
	struct khv_hart *self = with_function(0);
	u32 value;

	CHECK(!khv_window_access(self, CONFIG, 4, false, &value));
	CHECK(!khv_window_access(self, BAR, 4, false, &value));
}

TEST(a_slots_daemon_answers_for_the_first_256_bytes_of_function_0_and_for_its_bar)
{
	struct khv_hart *self = with_function(KHV_TRAIT_PCI);

	EQUAL(get(self, CONFIG + 0xfc, 4), 42);
	EQUAL(asked, KHV_SLOT_PCI_CONFIG + 0xfc);
	EQUAL(get(self, BAR + 0x102, 2), 42);
	EQUAL(asked, 0x102);
	EQUAL(get(self, CONFIG + 0x100, 4), -1u);
	EQUAL(get(self, CONFIG + 0x1000, 2), 0xffff);
	EQUAL(get(self, CONFIG + (1 << 15), 4), -1u);
	EQUAL(get(self, CONFIG + (KHV_MAX_SLOTS << 15), 4), -1u);
	EQUAL(get(self, KHV_WINDOW_BARS + SLOT * KHV_WINDOW_SLOT_SIZE, 4), 0);
	EQUAL(get(self, BAR + KHV_SLOT_PCI_CONFIG, 4), 0);
	EQUAL(self->runs->page->sync_accesses, 2);
}

TEST(a_notify_and_the_isr_status_of_a_function_wait_for_no_daemon)
{
	struct khv_hart *self = with_function(KHV_TRAIT_PCI);

	put(self, BAR + KHV_QUEUE_NOTIFY, 2, 5);
	EQUAL(page->fifo, KHV_BIT(5));
	root(KHV_SBI_GUEST_INJECT, 1, KHV_SOURCE_SLOTS + SLOT, 3);
	/* Linux tries the slot's virtio-mmio registers too. */
	put(self, KHV_WINDOW_SLOTS + SLOT * KHV_WINDOW_SLOT_SIZE, 4, 0);
	EQUAL(get(self, BAR + KHV_INTERRUPT_STATUS, 1), 3);
	EQUAL(get(self, BAR + KHV_INTERRUPT_STATUS, 1), 0);
	EQUAL(self->runs->page->sync_accesses, 0);
}

static bool intx(struct khv_hart *self)
{
	/* Any access to the PLIC takes the posts in. */
	get(self, KHV_WINDOW_PLIC, 4);
	return self->runs->plic.level & KHV_BIT(KHV_SOURCE_SLOTS + SLOT);
}

static void disable_intx(struct khv_hart *self, bool disabled)
{
	put(self, CONFIG + 4, 2, disabled << 10);
}

TEST(the_status_register_shows_an_interrupt_and_the_line_does_unless_intx_is_disabled)
{
	struct khv_hart *self = with_function(KHV_TRAIT_PCI);

	EQUAL(get(self, CONFIG + 4, 4), 42);
	root(KHV_SBI_GUEST_INJECT, 1, KHV_SOURCE_SLOTS + SLOT, 1);
	CHECK(intx(self));
	disable_intx(self, true);
	CHECK(!intx(self));
	EQUAL(get(self, CONFIG + 4, 4), 8 << 16 | 42);
	EQUAL(get(self, CONFIG + 4, 2), 42);
	EQUAL(get(self, CONFIG + 8, 4), 42);

	/* A driver can poll. */
	EQUAL(get(self, BAR + KHV_INTERRUPT_STATUS, 1), 1);
	EQUAL(get(self, CONFIG + 4, 4), 42);
	root(KHV_SBI_GUEST_INJECT, 1, KHV_SOURCE_SLOTS + SLOT, 2);
	CHECK(!intx(self));
	disable_intx(self, false);
	CHECK(intx(self));
	EQUAL(get(self, BAR + KHV_INTERRUPT_STATUS, 1), 2);
	CHECK(!intx(self));
}

TEST(a_disabled_intx_costs_no_trap_needs_no_daemon_and_ends_with_the_guests_run)
{
	struct khv_hart *self = with_function(KHV_TRAIT_PCI);

	self->runs->plic.enabled[0] = KHV_BIT(KHV_SOURCE_SLOTS + SLOT);
	disable_intx(self, true);
	mock.kicks[1] = 0;
	root(KHV_SBI_GUEST_INJECT, 1, KHV_SOURCE_SLOTS + SLOT, 1);
	EQUAL(mock.kicks[1], 0);

	mock.meanwhile = NULL;
	put(self, CONFIG + 5, 1, 0);
	CHECK(intx(self));

	disable_intx(self, true);
	khv_guest_end(self, KHV_STOP_POWER_OFF);
	khv_hart_leave(self);
	EQUAL(root(KHV_SBI_GUEST_START, 1, memory_of(1), 0), 0);
	root(KHV_SBI_GUEST_INJECT, 1, KHV_SOURCE_SLOTS + SLOT, 1);
	CHECK(intx(khv.guests[0].harts[0]));
}

TEST(a_configuration_write_that_no_daemon_takes_resets_nothing)
{
	struct khv_hart *self = with_function(KHV_TRAIT_PCI);

	mock.meanwhile = NULL;
	EQUAL(get(self, CONFIG, 4), -1u);
	put(self, CONFIG + 4, 2, 6);
	EQUAL(page->resets, 0);
	put(self, BAR + 0x16, 2, 1);
	CHECK(page->resets == 1 && !page->stops);
	khv_hart_leave(self);
	CHECK(page->resets == 2 && page->stops == 1);
}
