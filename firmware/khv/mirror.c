/* SPDX-License-Identifier: BSD-2-Clause */
/*
 * The PLIC's mirror: a second address of a guest's PLIC, at which the registers
 * that it reads for each interrupt are memory that it cannot write. That saves
 * Linux three traps of four.
 *
 * Reading such a claim changes nothing: the source is offered until it is
 * completed.
 */

#include "machine.h"

static u64 base_of(const struct khv_guest *guest)
{
	return khv.control + KHV_MIRRORS +
	       (khv_guest_number(guest) - 1) * KHV_MIRROR_STRIDE;
}

/*
 * The root can write the pages, and a cluster's harts could read one another's.
 */
static bool may_have(const struct khv_guest *guest)
{
	return !guest->private_size && !khv_is_vm(guest);
}

/* Without room for this, the reads trap and work as well. */
void khv_mirror_plan(const struct khv_guest *guest, struct khv_pmp *plan)
{
	struct khv_partition pages = {
		2,
		{
			{ base_of(guest) + KHV_MIRROR_ENABLES, 4096 },
			{ base_of(guest) + KHV_MIRROR_CONTEXTS,
			  KHV_MIRROR_STRIDE },
		}
	};

	if (may_have(guest) && khv.pmp_grain == 4096 &&
	    plan->count + pages.count <= khv.pmp_entries)
		khv_pmp_add(plan, &pages, KHV_PMP_R);
}

/*
 * Whether the address is in the mirror, and if so where in the window the same
 * register is.
 */
bool khv_mirror_find(struct khv_guest *guest, u64 address, u64 *offset)
{
	if (!may_have(guest) ||
	    address - base_of(guest) >= KHV_MIRROR_CONTEXTS + KHV_MIRROR_STRIDE)
		return false;
	*offset = KHV_WINDOW_PLIC + address - base_of(guest);
	/*
	 * Only the guest's own harts set it, before they take its lock for this
	 * access.
	 */
	khv_release(&guest->plic.mirrored, true);
	return true;
}

/* Updates two adjacent registers. The first is the low half of the value. */
static void show(const struct khv_guest *guest, u32 offset, u64 value)
{
	u64 *word = (u64 *)(base_of(guest) + offset);

	if (khv_peek(word) == value)
		return;
	/*
	 * Pairs with the fence of the guest's I/O read. The hart's interrupt is
	 * raised after this.
	 */
	khv_release(word, value);
	/*
	 * The guest maps it as a device, so with Svpbmt it reads past the
	 * cache.
	 */
	khv_machine_flush((struct khv_range){ (u64)word, sizeof(*word) });
}

/* Needs the guest's lock. */
void khv_mirror_show(const struct khv_guest *guest, u32 context)
{
	u64 claim = khv_plic_offer(&guest->plic, context);

	show(guest, PLIC_ENABLE(context), guest->plic.enabled[context]);
	show(guest, PLIC_THRESHOLD(context),
	     guest->plic.threshold[context] | claim << 32);
}
