/* SPDX-License-Identifier: Apache-2.0 OR MIT */
/* The probe's scenario "polled-pong", on khv_channel.h. It ends after 100 messages. */

#include "khv.h"

int answered;

int main(void)
{
	struct khv_queue questions, answers;
	struct khv_channel link;
	uint64_t message[8];

	if (!khv_find_channel(&link, "link") ||
	    !khv_queue_receiver(&questions, &link, 0, link.size / 2,
				sizeof(message)) ||
	    !khv_queue_sender(&answers, &link, link.size / 2, link.size / 2,
			      sizeof(message)))
		return 1;
	khv_queue_set_polling(&questions, true);
	khv_printf("listening as member %u\n", khv_channel_member(&link));
	for (; answered < 100; answered++) {
		while (khv_queue_receive(&questions, message) != KHV_QUEUE_OK)
			;
		for (int i = 0; i < 8; i++)
			message[i] = ~message[i];
		if (khv_queue_send(&answers, message) != KHV_QUEUE_OK)
			return 2;
	}
	return 0;
}
