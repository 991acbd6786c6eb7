/* SPDX-License-Identifier: Apache-2.0 OR MIT */
/* The hart's clock and timer. */

#include "khv.h"

#define SBI_TIME	0x54494d45
#define TIMER_INTERRUPT (1 << 5)
#define BILLION		1000000000

uint64_t khv_time(void)
{
	uint64_t time;

	__asm__ volatile("rdtime %0" : "=r"(time));
	return time;
}

void khv_sleep_until(uint64_t time)
{
	if (khv_time() >= time)
		return;
	/* 0x14d is stimecmp. */
	if (khv_machine.sstc)
		__asm__ volatile("csrw 0x14d, %0" : : "r"(time));
	else
		khv_sbi(SBI_TIME, 0, time, 0, 0);
	/* With sstatus.SIE clear, the interrupt ends a wfi and is not taken. */
	__asm__ volatile("csrs sie, %0" : : "r"(TIMER_INTERRUPT));
	while (khv_time() < time)
		__asm__ volatile("wfi" : : : "memory");
	__asm__ volatile("csrc sie, %0" : : "r"(TIMER_INTERRUPT));
}

/* The fractions keep a period of no whole number of steps from drifting. */
static void advance(struct khv_timer *timer, uint64_t periods)
{
	timer->due_fraction += periods % BILLION * timer->period_fraction;
	timer->due += periods * timer->period +
		      periods / BILLION * timer->period_fraction +
		      timer->due_fraction / BILLION;
	timer->due_fraction %= BILLION;
}

void khv_timer_start(struct khv_timer *timer, uint64_t nanoseconds)
{
	uint64_t rate = khv_machine.ticks_per_second;
	uint64_t billionths = nanoseconds % BILLION * rate;

	*timer = (struct khv_timer){
		.due = khv_time(),
		.period = nanoseconds / BILLION * rate + billionths / BILLION,
		.period_fraction = billionths % BILLION,
	};
	if (!timer->period) {
		khv_printf(
			"a period of %lu ns is too short for a clock of %lu Hz\n",
			nanoseconds, rate);
		khv_crash();
	}
	advance(timer, 1);
}

uint64_t khv_timer_wait(struct khv_timer *timer)
{
	uint64_t now, passed = 0;

	khv_sleep_until(timer->due);
	now = khv_time();
	while (timer->due <= now) {
		/* Never too many, as the period is rounded up. */
		uint64_t periods = 1 + (now - timer->due) / (timer->period + 1);

		advance(timer, periods);
		passed += periods;
	}
	return passed - 1;
}
