// SPDX-License-Identifier: GPL-2.0
/*
 * Pausing a guest, and cleaning up after its debugger. That is a program, and
 * sets its breakpoints itself. But it cannot take them out when it is killed.
 */

#include "khv.h"

#include <linux/io.h>

static int hold(struct khv_guest *guest, struct khv_hold *request)
{
	return khv_ask(&request->refusal, khv_guest_state(guest, NULL),
		       KHV_SBI_GUEST_HOLD, guest->number, request->harts,
		       guest->records->catch_breaks);
}

static int held(struct khv_guest *guest, struct khv_held *out)
{
	struct sbiret harts = khv_sbi(KHV_SBI_GUEST_HELD, guest->number, 1, 0);
	struct sbiret asked = khv_sbi(KHV_SBI_GUEST_HELD, guest->number, 0, 0);

	*out = (struct khv_held){ .debugged = guest->records->debugged };
	if (!harts.error && !asked.error && harts.value) {
		out->asked = asked.value;
		out->held = harts.value;
		out->running = harts.value >> 32;
	}
	return 0;
}

static int attach(struct khv_guest *guest, struct file *file,
		  struct khv_debugger *request)
{
	struct khv_records *records = guest->records;

	if (records->private_size)
		return khv_refuse(&request->refusal, KHV_REFUSED_SEALED, 0);
	if (guest->debugger && guest->debugger != file)
		return khv_refuse(&request->refusal, KHV_REFUSED_DEBUGGED, 0);
	if (request->count > KHV_MAX_BREAKPOINTS)
		return khv_refuse(&request->refusal, KHV_REFUSED_ARGUMENT,
				  request->count);
	guest->debugger = file;
	records->debugged = true;
	records->catch_breaks = !!request->catch_breaks;
	records->undo_count = request->count;
	memcpy(records->undo, request->undo, sizeof(records->undo));
	return 0;
}

int khv_debug_request(struct khv_guest *guest, struct file *file,
		      unsigned int cmd, void *request)
{
	if (cmd == KHV_IOCTL_HELD)
		return held(guest, request);
	return cmd == KHV_IOCTL_HOLD ? hold(guest, request) :
				       attach(guest, file, request);
}

/* The guest may have put other code there since. */
static void undo(struct khv_guest *guest, u64 offset, u16 original)
{
	u16 *half;

	if (offset >= guest->records->memory_size)
		return;
	half = khv_is_vm(guest) ?
		       khv_vm_address(guest->vm, offset) :
		       phys_to_virt(guest->records->memory_base + offset);
	if (half && READ_ONCE(*half) == KHV_BREAKPOINT)
		WRITE_ONCE(*half, original);
}

/* A new run has new images, and has not been attached to. */
void khv_debug_forget(struct khv_guest *guest)
{
	guest->debugger = NULL;
	guest->records->debugged = guest->records->catch_breaks = false;
	guest->records->undo_count = 0;
}

/* A hart that has just met a breakpoint runs that instruction again. */
void khv_debug_end(struct khv_guest *guest)
{
	struct khv_records *records = guest->records;

	for (u32 i = 0;
	     i < min_t(u32, records->undo_count, KHV_MAX_BREAKPOINTS); i++)
		undo(guest, records->undo[i] >> 16 & ~1ULL, records->undo[i]);
	khv_debug_forget(guest);
	khv_sbi(KHV_SBI_GUEST_HOLD, guest->number, 0, false);
}
