/* SPDX-License-Identifier: BSD-2-Clause */
/* The log ring: a guest's SBI console, readable by the root with no daemon. */

#include "khv.h"

/*
 * Appends the start of the text, and returns how much. Short, as the guest's
 * lock is held.
 */
u64 khv_log(struct khv_guest *guest, const void *text, u64 size)
{
	u8 *ring = (u8 *)guest->page + KHV_BLOCK_LOG;

	if (size > KHV_LOG_CHUNK)
		size = KHV_LOG_CHUNK;
	khv_lock(&guest->lock);
	for (u64 i = 0; i < size; i++)
		ring[guest->log_head++ % KHV_LOG_SIZE] =
			((const volatile u8 *)text)[i];
	/*
	 * Pairs with the reader's acquire. The unlock orders it before the next
	 * chunk's bytes.
	 */
	khv_release(&guest->page->log_head, guest->log_head);
	khv_unlock(&guest->lock);
	return size;
}
