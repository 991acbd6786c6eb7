/* SPDX-License-Identifier: Apache-2.0 OR MIT */
/*
 * A loop that runs a thousand times a second, for one second. Four times it
 * reports to its log, and to its virtio console if it has one.
 */

#include "khv.h"

static const char *const quarters[] = { "first", "second", "third", "last" };

int main(void)
{
	static struct khv_sender sender;
	struct khv_timer timer;
	unsigned long missed = 0;
	/* Setting a device up waits for its daemon, so it comes first. */
	bool has_console = khv_sender_open(&sender) == KHV_OK;

	khv_printf("example at %p\n", (void *)khv_machine.image.start);
	khv_timer_start(&timer, 1000000);
	for (int tick = 1; tick <= 1000; tick++) {
		char line[80];
		int length;

		missed += khv_timer_wait(&timer);
		/* A control loop's work goes here. */
		if (tick % 250)
			continue;
		length = khv_snprintf(line, sizeof(line),
				      "%s quarter: %d ticks, %lu missed\n",
				      quarters[tick / 250 - 1], tick, missed);
		khv_log(line, length);
		if (has_console && khv_send(&sender, line, length) != KHV_OK)
			khv_printf("the root was not ready for that\n");
	}
	return 0;
}
