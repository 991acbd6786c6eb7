/* SPDX-License-Identifier: BSD-2-Clause */
/*
 * A guest's output: the log ring of its SBI console, and the ring of its 16550.
 * The root can read both with no daemon, and the guest never waits for it.
 */

#include "khv.h"

static void append(struct khv_guest *guest, u8 byte)
{
	((u8 *)guest->page)[KHV_BLOCK_LOG + guest->log_head++ % KHV_LOG_SIZE] =
		byte;
}

/*
 * Appends a byte of the 16550's. Each release pairs with the reader's acquire,
 * and the unlock orders it before the next byte.
 */
void khv_output_put(struct khv_guest *guest, u8 byte)
{
	if (guest->traits & KHV_TRAIT_CONSOLE) {
		append(guest, byte);
		khv_release(&guest->page->log_head, guest->log_head);
	} else {
		((u8 *)guest->page)[KHV_BLOCK_SERIAL +
				    guest->serial_head++ % KHV_SERIAL_SIZE] =
			byte;
		khv_release(&guest->page->serial_head, guest->serial_head);
	}
}

/* Tells the 16550's daemon, if there is one. */
void khv_output_notify(struct khv_guest *guest, u64 entry)
{
	if (guest->serial.slot < KHV_MAX_SLOTS)
		khv_fifo_push(guest, guest->serial.slot, entry);
}

/*
 * Appends the start of the text to the log, and returns how much. Short, as the
 * guest's lock is held.
 */
u64 khv_log(struct khv_guest *guest, const void *text, u64 size)
{
	/* A terminal shows it, so lines end as OpenSBI's own console ends them. */
	bool is_shown = guest->traits & KHV_TRAIT_CONSOLE;

	if (size > (u64)KHV_LOG_CHUNK >> is_shown)
		size = KHV_LOG_CHUNK >> is_shown;
	khv_lock(&guest->lock);
	for (u64 i = 0; i < size; i++) {
		u8 byte = ((const volatile u8 *)text)[i];

		if (is_shown && byte == '\n')
			append(guest, '\r');
		append(guest, byte);
	}
	khv_release(&guest->page->log_head, guest->log_head);
	if (is_shown)
		khv_output_notify(guest, KHV_FIFO_OUTPUT);
	khv_unlock(&guest->lock);
	return size;
}
