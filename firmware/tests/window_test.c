/* SPDX-License-Identifier: BSD-2-Clause */
/*
 * The PLIC, InterruptStatus, the notify FIFO, synchronous accesses and the log.
 */

#include "test.h"

#define PRIORITY(source) (4 * (source))
#define ENABLE(context)	 (0x2000 + 0x80 * (context))
#define THRESHOLD	 0x200000
#define CLAIM		 0x200004
#define SLOT(n, offset) \
	(KHV_WINDOW_SLOTS + (n) * KHV_WINDOW_SLOT_SIZE + (offset))
#define NOTIFY		 0x50
#define INTERRUPT_STATUS 0x60
#define INTERRUPT_ACK	 0x64
#define STATUS		 0x70

static struct khv_hart *self;
static struct khv_slot_page *page;

static u32 get(u64 offset)
{
	u32 value = 0;

	CHECK(khv_window_access(self, offset, 4, false, &value));
	return value;
}

static void put(u64 offset, u32 value)
{
	CHECK(khv_window_access(self, offset, 4, true, &value));
}

static bool line(void)
{
	khv_serve(self);
	return mock.plic_line;
}

static void inject(u32 source, u32 bits)
{
	EQUAL(root(KHV_SBI_GUEST_INJECT, khv_guest_number(self->runs), source,
		   bits),
	      0);
}

/* A guest with virtio devices in slots 0 and 1, which listens to both. */
static void begin(u32 number)
{
	self	   = run(number, 2);
	page	   = khv_slot_page(self->runs, 0);
	page->kind = khv_slot_page(self->runs, 1)->kind = KHV_SLOT_VIRTIO;
	put(PRIORITY(1), 1);
	put(PRIORITY(2), 1);
	put(ENABLE(0), 6);
}

TEST(reading_interrupt_status_changes_nothing_and_only_the_bits_written_clear)
{
	begin(1);
	inject(1, 3);
	EQUAL(get(CLAIM), 1);
	EQUAL(get(SLOT(0, INTERRUPT_STATUS)), 3);
	EQUAL(get(SLOT(0, INTERRUPT_STATUS)), 3);
	put(SLOT(0, INTERRUPT_ACK), 2);
	EQUAL(get(SLOT(0, INTERRUPT_STATUS)), 1);
	put(CLAIM, 1);
	CHECK(line());
	put(SLOT(0, INTERRUPT_ACK), 1);
	CHECK(!line());
}

TEST(a_completion_between_read_and_acknowledge_or_before_the_plics_is_not_lost)
{
	begin(1);
	inject(1, 2);
	EQUAL(get(CLAIM), 1);
	EQUAL(get(SLOT(0, INTERRUPT_STATUS)), 2);
	inject(1, 1);
	put(SLOT(0, INTERRUPT_ACK), 2);
	put(CLAIM, 1);
	CHECK(line());

	EQUAL(get(CLAIM), 1);
	put(SLOT(0, INTERRUPT_ACK), 1);
	inject(1, 1);
	CHECK(!line());
	put(CLAIM, 1);
	CHECK(line());
}

TEST(of_two_sources_that_fire_together_the_second_is_still_delivered)
{
	begin(1);
	inject(2, 1);
	inject(1, 1);
	for (u32 source = 1; source <= 2; source++) {
		CHECK(line());
		EQUAL(get(CLAIM), source);
		put(SLOT(source - 1, INTERRUPT_ACK), 1);
		put(CLAIM, source);
	}
	CHECK(!line());
	EQUAL(get(CLAIM), 0);
}

TEST(priorities_order_claims_and_the_threshold_masks_only_the_line)
{
	begin(1);
	put(PRIORITY(2), 5);
	inject(1, 1);
	inject(2, 1);
	put(THRESHOLD, 5);
	CHECK(!line());
	EQUAL(get(CLAIM), 2);
	put(PRIORITY(1), 0);
	EQUAL(get(CLAIM), 0);
}

TEST(an_edge_is_delivered_once_and_one_during_its_handling_again)
{
	begin(1);
	page->kind = KHV_SLOT_UART;
	inject(1, 1);
	EQUAL(get(CLAIM), 1);
	inject(1, 1);
	EQUAL(get(CLAIM), 0);
	put(CLAIM, 1);
	EQUAL(get(CLAIM), 1);
	put(CLAIM, 1);
	CHECK(!line());
}

TEST(an_interrupt_kicks_only_the_hart_that_enabled_it_and_waits_for_one_that_starts_later)
{
	begin(1);
	root(KHV_SBI_HART_MOVE, 2, KHV_KEEPER_ROOT, KHV_KEEPER_POOL);
	put(ENABLE(0), 0);
	put(ENABLE(1), 2);
	mock.kicks[1] = 0;
	inject(1, 1);
	EQUAL(call(self, HSM, 0, 1, memory_of(1), 0).error, 0);
	EQUAL(mock.kicks[1], 0);
	self = &khv.harts[2];
	CHECK(line());
}

TEST(a_guest_that_zeroes_every_priority_changes_only_its_own_sources)
{
	begin(2);
	begin(1);
	for (u32 source = 0; source < 1024; source++)
		put(PRIORITY(source), 0);
	EQUAL(get(PRIORITY(1)), 0);
	self = &khv.harts[2];
	inject(1, 1);
	CHECK(line());
}

TEST(a_queued_notify_is_not_queued_again_and_rings_no_doorbell)
{
	begin(1);
	for (int i = 0; i < 100; i++) {
		put(SLOT(0, NOTIFY), 3);
		/* The module has answered, and the daemon is draining. */
		self->runs->page->pending = 0;
	}
	EQUAL(page->fifo, 8);
	EQUAL(mock.doorbells, 1);
	page->fifo = 0;
	put(SLOT(0, NOTIFY), 3);
	EQUAL(mock.doorbells, 2);
	/* A queue that cannot exist does not alias the control bit. */
	put(SLOT(0, NOTIFY), KHV_MAX_QUEUES);
	EQUAL(page->fifo, 8);
}

static u64 fifo_at_request;

static void daemon_answers(void)
{
	if ((page->request ^ page->reply) >> KHV_ACCESS_TAG_SHIFT) {
		fifo_at_request = page->fifo;
		page->reply = (page->request & -KHV_BIT(KHV_ACCESS_TAG_SHIFT)) |
			      0x12345678;
	}
}

TEST(a_synchronous_access_comes_after_earlier_notifies_and_is_masked_to_its_width)
{
	u32 value = 0xabcd;

	begin(1);
	mock.meanwhile = daemon_answers;
	put(SLOT(0, NOTIFY), 0);
	CHECK(khv_window_access(self, SLOT(0, 0x101), 1, true, &value));
	EQUAL(fifo_at_request, 1 | KHV_FIFO_CONTROL);
	EQUAL(page->request, KHV_BIT(48) | KHV_ACCESS_WRITE | KHV_BIT(44) |
				     0x101ULL << 32 | 0xcd);
	CHECK(khv_window_access(self, SLOT(0, 0x102), 2, false, &value));
	EQUAL(value, 0x5678);
	CHECK(!khv_window_access(self, SLOT(0, 0x102), 4, false, &value));
	CHECK(!khv_window_access(self, SLOT(KHV_MAX_SLOTS, 8), 4, false,
				 &value));
}

TEST(a_device_reset_clears_its_interrupt)
{
	begin(1);
	mock.meanwhile = daemon_answers;
	inject(1, 1);
	put(SLOT(0, STATUS), 0);
	CHECK(!line() && !get(SLOT(0, INTERRUPT_STATUS)));
}

TEST(after_the_deadline_a_device_reads_as_failed_and_a_dropped_write_resets_it)
{
	u64 waited;

	begin(1);
	EQUAL(get(SLOT(0, STATUS)), 0x40);
	waited = mock.now;
	CHECK(waited > KHV_ACCESS_DEADLINE_MS);
	EQUAL(page->resets, 0);
	put(SLOT(0, STATUS), 1);
	EQUAL(page->resets, 1);
	CHECK(mock.now - waited < KHV_ACCESS_DEADLINE_MS);

	mock.meanwhile = daemon_answers;
	EQUAL(get(SLOT(0, STATUS)), 0x12345678);
}

static void daemon_takes_it_up(void)
{
	page->reply |= KHV_ACCESS_TAKEN;
}

static void daemon_answers_late(void)
{
	daemon_takes_it_up();
	if (mock.now > 2 * KHV_ACCESS_DEADLINE_MS)
		daemon_answers();
}

TEST(a_write_that_the_daemon_has_taken_up_gets_longer_but_not_for_ever)
{
	begin(1);
	mock.meanwhile = daemon_answers_late;
	put(SLOT(0, STATUS), 0);
	EQUAL(self->runs->page->sync_timeouts, 0);

	mock.now       = 0;
	mock.meanwhile = daemon_takes_it_up;
	put(SLOT(0, STATUS), 0);
	EQUAL(self->runs->page->sync_timeouts, 1);
	CHECK(mock.now < KHV_ACCESS_TAKEN_DEADLINE_MS + KHV_ACCESS_DEADLINE_MS);
}

TEST(a_sealed_guests_daemon_cannot_ask_for_longer)
{
	begin(1);
	self->runs->private_size = 2 * MIB;
	mock.meanwhile		 = daemon_takes_it_up;
	put(SLOT(0, STATUS), 0);
	CHECK(mock.now < 2 * KHV_ACCESS_DEADLINE_MS);
	self->runs->private_size = 0;
}

static void root_stops_the_guest(void)
{
	root(KHV_SBI_GUEST_STOP, 1, 0, 0);
}

TEST(a_waiting_hart_gives_up_at_once_when_its_guest_is_stopped)
{
	begin(1);
	mock.meanwhile = root_stops_the_guest;
	get(SLOT(0, STATUS));
	CHECK(mock.now < KHV_ACCESS_DEADLINE_MS);
	CHECK(!khv_serve(self));
}

TEST(the_log_wraps_inside_its_ring_whatever_the_root_does_to_its_head)
{
	u8 *ring;

	begin(1);
	ring = (u8 *)self->runs->page + KHV_BLOCK_LOG;
	memset((void *)memory_of(1), 'x', 1000);
	for (u64 written = 0; written < KHV_LOG_SIZE;) {
		self->runs->page->log_head = roll();
		written += call(self, CONSOLE, 0, 1000, memory_of(1), 0).value;
	}
	call(self, CONSOLE, 2, 'y', 0, 0);
	EQUAL(self->runs->page->log_head, KHV_LOG_SIZE + 1);
	CHECK(ring[0] == 'y' && ring[KHV_LOG_SIZE - 1] == 'x' && !page->fifo);
}

static u32 shown(u64 offset)
{
	return *(u32 *)(khv.control + KHV_MIRRORS +
			(khv_guest_number(self->runs) - 1) * KHV_MIRROR_STRIDE +
			offset);
}

static void begin_mirrored(u32 number)
{
	u64 offset;

	begin(number);
	CHECK(khv_mirror_find(self->runs,
			      khv.control + KHV_MIRRORS +
				      (number - 1) * KHV_MIRROR_STRIDE + 8,
			      &offset));
	put(offset, 1);
}

TEST(the_mirror_offers_each_source_until_it_is_dealt_with)
{
	begin_mirrored(2);
	put(ENABLE(31), 0x10);
	EQUAL(shown(ENABLE(0)), 6);
	EQUAL(shown(ENABLE(31)), 0x10);
	inject(2, 1);
	inject(1, 1);
	for (u32 source = 1; source <= 2; source++) {
		CHECK(line());
		EQUAL(shown(CLAIM), source);
		put(SLOT(source - 1, INTERRUPT_ACK), 1);
		put(CLAIM, source);
	}
	CHECK(!line() && !shown(CLAIM));
}

TEST(an_edge_between_a_claim_from_the_mirror_and_its_completion_is_not_lost)
{
	begin_mirrored(1);
	put(PRIORITY(KHV_SOURCE_POWER_BUTTON), 1);
	put(ENABLE(0), 1 << KHV_SOURCE_POWER_BUTTON);
	for (u32 edges = 1; edges <= 2; edges++) {
		for (u32 i = 0; i < edges; i++) {
			inject(KHV_SOURCE_POWER_BUTTON, 0);
			CHECK(line());
		}
		for (u32 i = 0; i < edges; i++) {
			EQUAL(shown(CLAIM), KHV_SOURCE_POWER_BUTTON);
			put(CLAIM, KHV_SOURCE_POWER_BUTTON);
		}
		CHECK(!line() && !shown(CLAIM));
	}
}

TEST(a_mirror_is_read_only_and_not_for_a_sealed_guest_or_a_full_pmp)
{
	struct khv_guest *guest = create(2, 1);
	struct khv_pmp plan	= { 0 };

	khv_mirror_plan(guest, &plan);
	EQUAL(plan.count, 2);
	EQUAL((plan.config[0] | plan.config[1]) & KHV_PMP_RWX, KHV_PMP_R);
	plan.count = khv.pmp_entries - 1;
	khv_mirror_plan(guest, &plan);
	EQUAL(plan.count, khv.pmp_entries - 1);

	EQUAL(root(KHV_SBI_GUEST_SEAL, 2, 2 * MIB, 0), 0);
	plan.count = 0;
	khv_mirror_plan(guest, &plan);
	EQUAL(plan.count, 0);
}

TEST(the_last_source_is_delivered_from_the_window_and_from_the_mirror)
{
	begin_mirrored(1);
	put(PRIORITY(KHV_SOURCE_LAST), 2);
	put(ENABLE(0) + 4, 1u << 31);
	EQUAL(get(ENABLE(0)), 6);
	EQUAL(get(ENABLE(0) + 4), 1u << 31);
	EQUAL(shown(ENABLE(0) + 4), 1u << 31);
	EQUAL(get(ENABLE(0) + 8), 0);

	khv_inject(self->runs, KHV_SOURCE_LAST, 0);
	CHECK(line());
	EQUAL(get(PLIC_PENDING), 0);
	EQUAL(get(PLIC_PENDING + 4), 1u << 31);
	EQUAL(shown(CLAIM), KHV_SOURCE_LAST);
	EQUAL(get(CLAIM), KHV_SOURCE_LAST);
	put(CLAIM, KHV_SOURCE_LAST);
	CHECK(!line() && !shown(CLAIM));
}

TEST(a_guests_devices_can_take_every_source_below_the_consoles)
{
	struct khv_guest *guest = create(1, 1);
	u32 last		= KHV_SOURCE_CONSOLE - 1;
	u32 last_irq		= KHV_SOURCE_CONSOLE - KHV_SOURCE_DEVICES;

	for (u32 irq = 1; irq <= last_irq; irq++)
		EQUAL(root(KHV_SBI_GUEST_ADD_INTERRUPT, 1, irq, 4), 0);
	EQUAL(root(KHV_SBI_GUEST_ADD_INTERRUPT, 1, last_irq + 1, 4),
	      KHV_REFUSED_ARGUMENT);
	EQUAL(root(KHV_SBI_GUEST_START, 1, memory_of(1), 0), 0);
	self = guest->harts[0];
	put(PRIORITY(last), 1);
	put(ENABLE(0) + 4, -1u);

	CHECK(khv_device_interrupt(self, last_irq));
	CHECK(line());
	EQUAL(get(CLAIM), last);
	CHECK(mock.irqs[last_irq].masked);
	put(CLAIM, last);
	CHECK(!mock.irqs[last_irq].masked && !line());
}

TEST(an_access_to_the_window_is_counted_as_a_trap_and_any_other_call_as_a_call)
{
	struct khv_guest_page *counts;

	self   = run(1, 1);
	counts = self->runs->page;
	get(PRIORITY(1));
	CHECK(counts->traps == 1 && counts->calls == 0);
	EQUAL(call(self, KHV_SBI_EXTENSION, KHV_SBI_OWN_DIGEST + 1, 0, 0, 0)
		      .error,
	      KHV_NOT_SUPPORTED);
	EQUAL(call(self, IPI, 0, 0, 0, 0).error, 0);
	CHECK(counts->traps == 1 && counts->calls == 2);
}

TEST(a_mark_that_comes_after_its_acknowledgement_raises_no_line)
{
	begin(1);
	inject(1, 1);
	inject(2, 1);
	put(SLOT(0, INTERRUPT_ACK), 1);
	put(ENABLE(0), 2);
	khv_post(self->runs, KHV_POST_STATUS, 1);
	CHECK(!line());
	put(ENABLE(0), 4);
	CHECK(line());
}
