/*
 * Tries the corners of the C kit, for tests/board/tests/board/c_kit.rs. It ends
 * by sending numbers to its console, until the daemon has stopped and gone on.
 */

#include <limits.h>

#include "khv.h"

static int constructed;
static int *volatile pointer = &constructed;

__attribute__((constructor)) static void construct(void)
{
	*pointer += 1;
}

static void format(void)
{
	char small[4];
	int length = khv_snprintf(small, sizeof(small), "%d", 123456);

	khv_printf("%d %i %u %x %ld %llu %zx\n", INT_MIN, 0, UINT_MAX, 0xbeef,
		   LONG_MIN, ULLONG_MAX, sizeof(long));
	khv_printf("[%5d] [%-5d] [%05d] [%3s] [%-3c] %p 100%%\n", -42, -42, -42,
		   "a", 'b', (void *)16);
	khv_printf("%d %s %d %f %s\n", length, small, constructed, 0.5, "lost");
	khv_printf("%300d\n", 7);
}

/* A period of 1.5 steps, so that nearly every tick is missed. */
static bool timer_keeps_count(void)
{
	uint64_t periods = 0, start;
	struct khv_timer timer;

	khv_timer_start(&timer, 1500000000 / khv_machine.ticks_per_second);
	start = timer.due - 1;
	while (periods < 100000) {
		periods += 1 + khv_timer_wait(&timer);
		if (timer.due != start + (periods + 1) * 3 / 2 ||
		    khv_time() < start + periods * 3 / 2)
			return false;
	}
	return true;
}

int main(void)
{
	static char text[KHV_LONGEST_MESSAGE + 1];
	struct khv_sender sender;
	struct khv_timer timer;
	int next = 0, refusals = 0;

	format();
	if (!timer_keeps_count())
		return 1;
	if (khv_sender_open(&sender) != KHV_OK)
		return 2;
	if (khv_send(&sender, text, sizeof(text)) != KHV_TOO_LONG)
		return 3;
	khv_timer_start(&timer, 1000000);
	for (;; khv_timer_wait(&timer)) {
		int length = khv_snprintf(text, sizeof(text), "%d\n", next);
		enum khv_result result = khv_send(&sender, text, length);

		if (result == KHV_FULL && ++refusals == 2000)
			khv_printf("stuck\n");
		if (result == KHV_FULL)
			continue;
		if (result != KHV_OK)
			return 4;
		if (refusals >= 2000)
			break;
		next++;
		refusals = 0;
	}
	while (khv_send(&sender, "end\n", 4) == KHV_FULL)
		;
	return 0;
}
