/* SPDX-License-Identifier: BSD-2-Clause */
/* A guest's traits, its 16550 and its clock. */

#include "test.h"

#define SECOND 1000000000ULL
#define DATE   (1800000000 * SECOND)
#define UART   KHV_WINDOW_CONSOLE
#define CLOCK  KHV_WINDOW_CLOCK
#define SLOT   3
#define TIME   0x54494d45

static struct khv_guest *guest;
static struct khv_hart *self;

static void start(u32 traits, u32 max_harts)
{
	guest				 = create(1, max_harts);
	guest->page->traits		 = traits;
	guest->page->date		 = DATE;
	khv_slot_page(guest, SLOT)->kind = KHV_SLOT_SERIAL;
	mock.ticks			 = 5 * TICK_RATE;
	EQUAL(root(KHV_SBI_GUEST_START, 1, memory_of(1), 0), 0);
	self = guest->harts[0];
}

static u32 get(u32 offset)
{
	u32 value = 0;

	CHECK(khv_window_access(self, offset, offset - CLOCK < 4096 ? 4 : 1,
				false, &value));
	return value;
}

static void put(u32 offset, u32 value)
{
	CHECK(khv_window_access(self, offset, offset - CLOCK < 4096 ? 4 : 1,
				true, &value));
}

static void type(const char *keys)
{
	u64 word = strlen(keys);

	memcpy((u8 *)&word + 1, keys, strlen(keys));
	khv_slot_page(guest, SLOT)->input = word;
	khv_inject(guest, KHV_SOURCE_SLOTS + SLOT, 1);
	khv_serve(self);
}

static const char *ring(u64 offset)
{
	return (char *)guest->page + offset;
}

TEST(a_uart_in_a_slot_sends_to_its_own_ring_with_one_doorbell_and_no_wait)
{
	u32 base = KHV_WINDOW_SLOTS + SLOT * KHV_WINDOW_SLOT_SIZE, value;

	start(0, 1);
	for (u32 i = 0; i < KHV_SERIAL_SIZE + 2; i++) {
		EQUAL(get(base + 5), 0x60);
		put(base, i < KHV_SERIAL_SIZE ? 'a' : 'b');
	}
	CHECK(!strncmp(ring(KHV_BLOCK_SERIAL), "bba", 3));
	EQUAL(guest->page->serial_head, KHV_SERIAL_SIZE + 2);
	EQUAL(*ring(KHV_BLOCK_LOG), 0);
	EQUAL(mock.doorbells, 1);
	EQUAL(guest->page->sync_accesses, 0);
	CHECK(!khv_window_access(self, UART, 1, false, &value));
	type("k");
	EQUAL(call(self, 2, 0, 0, 0, 0).error, -1);
}

TEST(the_console_and_the_sbi_share_the_log_and_the_keys)
{
	u8 *buffer = (u8 *)memory_of(1);

	start(KHV_TRAIT_CONSOLE, 1);
	put(UART, 'a');
	put(UART, '\n');
	call(self, 1, 0, '\n', 0, 0);
	CHECK(!strcmp(ring(KHV_BLOCK_LOG), "a\n\r\n"));

	type("wxyz");
	EQUAL(call(self, 2, 0, 0, 0, 0).error, 'w');
	EQUAL(get(UART), 'x');
	EQUAL(call(self, CONSOLE, 1, 1, (u64)buffer, 0).value, 1);
	CHECK(buffer[0] == 'y' && !buffer[1]);
	/* Keys go nowhere but into the guest's own memory. */
	EQUAL(call(self, CONSOLE, 1, 1, memory_of(2), 0).error,
	      KHV_INVALID_PARAM);
	EQUAL(*(u8 *)memory_of(2), 0);
	EQUAL(call(self, 2, 0, 0, 0, 0).error, 'z');
	EQUAL(call(self, 2, 0, 0, 0, 0).error, -1);
}

TEST(the_uart_names_one_cause_and_keeps_its_line_high_while_there_is_one)
{
	start(KHV_TRAIT_CONSOLE, 1);
	type("ab");
	/* Held back, so that a driver's reset loses nothing. */
	put(UART + 2, 7);
	EQUAL(get(UART + 5), 0x60);
	put(UART + 1, 3);
	for (const char *key = "ab"; *key; key++) {
		EQUAL(guest->plic.level, KHV_BIT(KHV_SOURCE_CONSOLE));
		EQUAL(get(UART + 2), 0xc4);
		EQUAL(get(UART), *key);
	}
	EQUAL(get(UART + 2), 0xc2);
	EQUAL(get(UART + 2), 0xc1);
	EQUAL(guest->plic.level, 0);

	type("cd");
	EQUAL(get(UART + 5), 0x61);
	put(UART + 2, 3);
	EQUAL(get(UART + 5), 0x60);
}

TEST(wakes_that_bring_no_input_soon_stop_kicking_the_guest)
{
	start(KHV_TRAIT_CONSOLE, 1);
	put(UART + 1, 1);
	guest->plic.enabled[0] = KHV_BIT(KHV_SOURCE_CONSOLE);
	mock.kicks[1]	       = 0;
	for (u32 i = 0; i < 100; i++)
		type("");
	EQUAL(mock.kicks[1], 4);
}

TEST(keys_that_wait_reach_linux_and_a_loop_that_polls_and_prints)
{
	start(KHV_TRAIT_CONSOLE, 1);
	type("a");
	put(UART + 1, 1);
	put(UART + 2, 1);
	EQUAL(get(UART), 'a');

	put(UART + 1, 0);
	put(UART + 2, 7);
	type("b");
	for (u32 turn = 0; !(get(UART + 5) & 1); turn++) {
		CHECK(turn < 10);
		get(UART + 5);
		put(UART, '.');
	}
	EQUAL(get(UART), 'b');
}

TEST(half_of_a_new_alarm_does_not_ring)
{
	start(0, 1);
	put(CLOCK + 0xc, (DATE >> 32) + 1);
	put(CLOCK + 8, 0);
	put(CLOCK + 0xc, DATE >> 32);
	khv_set_timer(self);
	CHECK(guest->clock.armed && !guest->clock.pending);
}

TEST(the_divisor_and_the_loop_send_nothing)
{
	start(KHV_TRAIT_CONSOLE, 1);
	put(UART + 3, 0x83);
	put(UART, 12);
	EQUAL(get(UART), 12);
	put(UART + 3, 3);
	put(UART + 4, 0x1a);
	EQUAL(get(UART + 6), 0x90);
	for (u32 i = 0; i < 20; i++)
		put(UART, i);
	for (u32 i = 0; i < 16; i++)
		EQUAL(get(UART), i);
	EQUAL(get(UART + 5), 0x60);
	EQUAL(guest->page->log_head, 0);
}

TEST(the_clock_goes_on_from_the_roots_date_and_can_be_set)
{
	start(0, 1);
	mock.ticks += 400 * 86400 * TICK_RATE;
	EQUAL(get(CLOCK), (u32)(DATE + 400 * 86400 * SECOND));
	mock.ticks += 9 * TICK_RATE;
	EQUAL(get(CLOCK + 4), (DATE + 400 * 86400 * SECOND) >> 32);
	put(CLOCK + 4, 7);
	put(CLOCK, 8);
	mock.ticks += TICK_RATE;
	EQUAL(get(CLOCK), SECOND + 8);
	EQUAL(get(CLOCK + 4), 7);
	EQUAL(guest->page->date, DATE);
}

TEST(the_alarm_shares_the_timer_and_outlives_the_hart_that_set_it)
{
	struct khv_result result;
	struct khv_hart *other;

	start(KHV_TRAIT_VIRT, 2);
	EQUAL(root(KHV_SBI_HART_MOVE, 2, KHV_KEEPER_ROOT, KHV_KEEPER_POOL), 0);
	EQUAL(call(self, HSM, 0, 1, memory_of(1), 0).error, 0);
	other = guest->harts[1];
	khv_guest_call(self, TIME, 0, (u64[6]){ 77 }, &result);
	put(CLOCK + 0x10, 1);
	put(CLOCK + 0xc, (DATE + SECOND) >> 32);
	put(CLOCK + 8, (u32)(DATE + SECOND));
	khv_set_timer(self);
	CHECK(self->minds_alarm && mock.guests_timer == 77);
	EQUAL(mock.own_timer, 6 * TICK_RATE + 1);

	khv_hart_leave(self);
	khv_serve(self = other);
	CHECK(self->minds_alarm && !guest->plic.level);
	mock.ticks = mock.own_timer;
	khv_set_timer(self);
	EQUAL(guest->plic.level, KHV_BIT(11));
	CHECK(!self->minds_alarm && mock.own_timer == -1ULL);
	put(CLOCK + 0x1c, 1);
	khv_set_timer(self);
	EQUAL(guest->plic.level, 0);
}

TEST(a_guest_of_the_machine_virt_has_no_harts_beyond_its_maximum_and_reboots_warm)
{
	start(KHV_TRAIT_VIRT, 2);
	EQUAL(call(self, HSM, 2, 1, 0, 0).error, 0);
	EQUAL(call(self, HSM, 2, 2, 0, 0).error, KHV_INVALID_PARAM);
	EQUAL(call(self, HSM, 0, 2, memory_of(1), 0).error, KHV_INVALID_PARAM);
	call(self, RESET, 0, 2, 0, 0);
	EQUAL(guest->stop_reason, KHV_STOP_REBOOT);
}

TEST(the_machine_virt_has_an_m_mode_context_before_each_harts_and_no_mask_beyond_them)
{
	start(KHV_TRAIT_VIRT, 2);
	EQUAL(khv_plic_from_virt(PLIC_ENABLE(3) + 4), PLIC_ENABLE(1) + 4);
	EQUAL(khv_plic_from_virt(PLIC_CLAIM(1)), PLIC_CLAIM(0));
	EQUAL(khv_plic_from_virt(PLIC_CLAIM(2)), 0);
	EQUAL(call(self, 0x735049, 0, 1, 1, 0).error, 0);
	EQUAL(call(self, 0x735049, 0, 1, 2, 0).error, KHV_INVALID_PARAM);
	EQUAL(call(self, 0x52464e43, 0, 1, 2, 0).error, KHV_INVALID_PARAM);
}

TEST(a_guest_that_boots_on_its_minimum_gets_a_spare_hart_at_the_second_try)
{
	start(KHV_TRAIT_BOOT_ON_MINIMUM, 2);
	EQUAL(root(KHV_SBI_HART_MOVE, 2, KHV_KEEPER_ROOT, KHV_KEEPER_POOL), 0);
	EQUAL(call(self, HSM, 0, 1, memory_of(1), 0).error, KHV_FAILED);
	EQUAL(call(self, HSM, 0, 1, memory_of(1), 0).error, 0);
}

TEST(no_use_of_the_uart_and_the_clock_changes_another_guest)
{
	struct khv_guest *other = run(2, 1)->runs, before = *other;
	static u8 block[KHV_BLOCK_SIZE];

	memcpy(block, other->page, sizeof(block));
	start(KHV_TRAITS_ALL & ~KHV_TRAIT_IMSIC, 1);
	for (u32 i = 0; i < 3000000; i++) {
		u64 dice = roll();

		khv_slot_page(guest, SLOT)->input = roll();
		if (dice % 16 < 8)
			put(UART + (dice % 16 ? 0 : dice >> 8 & 7), dice >> 32);
		else if (dice % 16 < 15)
			get(UART + (dice >> 8 & 15));
		else
			put(CLOCK + (dice >> 8 & 0x3c), dice >> 32);
	}
	CHECK(guest->log_head > KHV_LOG_SIZE);
	CHECK(!memcmp(&before, other, sizeof(before)));
	CHECK(!memcmp(block, other->page, sizeof(block)));
	CHECK(!*ring(KHV_BLOCK_SLOTS) && !*ring(KHV_BLOCK_SERIAL));
	check_harts_and_locks();
}
