/* SPDX-License-Identifier: BSD-2-Clause */
/*
 * A guest's date: a goldfish real-time clock, as on QEMU's virt machine. It is
 * here so that it needs no daemon, and goes on when the root has died.
 *
 * The hart that sets the alarm minds it with its machine timer. If that hart
 * leaves the guest, the others take over.
 */

#include "machine.h"

enum {
	TIME_LOW	= 0x00,
	TIME_HIGH	= 0x04,
	ALARM_LOW	= 0x08,
	ALARM_HIGH	= 0x0c,
	IRQ_ENABLED	= 0x10,
	CLEAR_ALARM	= 0x14,
	ALARM_STATUS	= 0x18,
	CLEAR_INTERRUPT = 0x1c
};

#define SECOND 1000000000ULL
/* A later alarm is looked at again after this, so that no sum overflows. */
#define LONGEST_WAIT (1ULL << 52)

static u64 scale(u64 value, u64 times, u64 over)
{
	return value / over * times + value % over * times / over;
}

static u64 date_at(const struct khv_clock *clock, u64 ticks)
{
	return clock->offset + scale(ticks, SECOND, khv_machine_tick_rate());
}

static u64 with_half(u64 value, u32 offset, u64 half)
{
	return offset & 4 ? (u32)value | half << 32 : value >> 32 << 32 | half;
}

void khv_clock_start(struct khv_guest *guest)
{
	guest->clock	    = (struct khv_clock){ 0 };
	guest->clock.offset = khv_peek(&guest->page->date) -
			      date_at(&guest->clock, khv_machine_ticks());
}

static u32 read_clock(struct khv_clock *clock, u32 offset, u64 now)
{
	switch (offset) {
	case TIME_LOW:
		clock->high = now >> 32;
		return now;
	case TIME_HIGH:
		return clock->high;
	case ALARM_LOW:
		return clock->alarm;
	case ALARM_HIGH:
		return clock->alarm >> 32;
	case IRQ_ENABLED:
		return clock->enabled;
	case ALARM_STATUS:
		return clock->armed;
	}
	return 0;
}

static void write_clock(struct khv_clock *clock, u32 offset, u32 value, u64 now)
{
	if (offset <= TIME_HIGH)
		clock->offset += with_half(now, offset, value) - now;
	else if (offset <= ALARM_HIGH)
		clock->alarm = with_half(clock->alarm, offset, value);
	else if (offset == IRQ_ENABLED)
		clock->enabled = value & 1;
	else if (offset == CLEAR_INTERRUPT)
		clock->pending = false;
	if (offset == ALARM_LOW || offset == CLEAR_ALARM)
		clock->armed = offset == ALARM_LOW;
	if (offset == ALARM_LOW)
		clock->due = clock->alarm;
}

u32 khv_clock_access(struct khv_hart *self, u32 offset, bool write, u32 value)
{
	struct khv_guest *guest = self->runs;
	u64 now;

	khv_lock(&guest->lock);
	now = date_at(&guest->clock, khv_machine_ticks());
	if (write)
		write_clock(&guest->clock, offset, value, now);
	else
		value = read_clock(&guest->clock, offset, now);
	khv_unlock(&guest->lock);
	self->minds_alarm |= write;
	self->retime |= write;
	return value;
}

/*
 * Rings the alarm if it is due, and returns when to look again.
 */
u64 khv_clock_tick(struct khv_hart *self)
{
	struct khv_guest *guest = self->runs;
	struct khv_clock *clock = &guest->clock;
	u64 ticks = khv_machine_ticks(), next = -1ULL, now, wait;

	khv_lock(&guest->lock);
	now = date_at(clock, ticks);
	if (clock->armed && now >= clock->due) {
		clock->armed   = false;
		clock->pending = true;
	} else if (clock->armed) {
		wait = clock->due - now < LONGEST_WAIT ? clock->due - now
						       : LONGEST_WAIT;
		next = ticks + 1 + scale(wait, khv_machine_tick_rate(), SECOND);
	}
	self->minds_alarm = clock->armed;
	khv_set_line(guest, KHV_SOURCE_CLOCK, clock->pending && clock->enabled);
	khv_plic_unlock(self, guest);
	return next;
}
