/* SPDX-License-Identifier: BSD-2-Clause */
/*
 * The wired interrupts of a guest that has interrupt files: an APLIC in MSI
 * mode, by chapter 4 of the Advanced Interrupt Architecture. It ignores a
 * source's polarity, and has no genmsi.
 *
 * Devices raise their lines in the guest's PLIC as ever, and this takes them
 * from there.
 */

#include "aplic.h"
#include "machine.h"

void khv_aplic_forward(struct khv_guest *guest)
{
	struct khv_aplic *aplic = &guest->aplic;
	struct khv_plic *plic	= &guest->plic;
	u64 fallen		= aplic->seen & ~plic->level & aplic->by_level;
	u64 due;

	aplic->pending &= ~fallen;
	aplic->pending |= (plic->level & ~aplic->seen) | plic->edge;
	aplic->pending &= aplic->active;
	aplic->seen = plic->level;
	due	    = aplic->on ? aplic->pending & aplic->enabled : 0;
	aplic->pending &= ~due;
	/*
	 * An owned device's interrupt stays masked at the board's controller
	 * until the guest has had its edge, or retriggers its level.
	 */
	plic->claimed |= plic->edge & guest->routed;
	plic->claimed &= ~due | aplic->by_level;
	plic->edge = plic->again = 0;
	if (guest->masked)
		khv_routes_rearm(guest);

	khv_for_each_bit(source, due) {
		u64 file = khv_file(guest, aplic->hart[source] - 1ULL);

		if (file)
			khv_machine_send(file,
					 aplic->target[source] & APLIC_EIID);
	}
}

/* Tells khv_post which hart to kick for these sources. */
static void show_enabled(struct khv_guest *guest, u64 sources)
{
	const struct khv_aplic *aplic = &guest->aplic;

	for (u32 index = 0; index < guest->files.count; index++)
		guest->plic.enabled[index] &= ~sources;
	khv_for_each_bit(source, sources & aplic->enabled) {
		if (aplic->hart[source])
			guest->plic.enabled[aplic->hart[source] - 1] |=
				KHV_BIT(source);
	}
}

static void configure(struct khv_guest *guest, u32 source, u32 value)
{
	struct khv_aplic *aplic = &guest->aplic;
	u64 bit			= KHV_BIT(source);
	u32 mode		= value & APLIC_DELEGATED ? 0 : value & 7;

	aplic->mode[source] = mode == 2 || mode == 3 ? 0 : mode;
	aplic->active &= ~bit;
	aplic->active |= aplic->mode[source] ? bit : 0;
	aplic->by_level &= ~bit;
	aplic->by_level |= mode >= APLIC_LEVEL_HIGH ? bit : 0;
	/* A line that is high already counts as rising now. */
	aplic->seen &= ~bit;
	guest->plic.claimed &= ~bit;
}

/* A bare-metal guest has the board's indexes, as it has the board's addresses. */
static void aim(struct khv_guest *guest, u32 source, u32 value)
{
	guest->aplic.target[source] = value;
	guest->aplic.hart[source]   = 0;
	for (u32 index = 0; index < guest->files.count; index++) {
		struct khv_hart *hart = &khv.harts[guest->files.harts[index]];

		if (value >> APLIC_HART_SHIFT ==
		    (khv_is_vm(guest) ? index : hart->file_index))
			guest->aplic.hart[source] = index + 1;
	}
	show_enabled(guest, KHV_BIT(source));
}

/* Each of these four sets or clears bits, by two words or by a number. */
static u32 access_set(struct khv_guest *guest, u32 offset, bool write,
		      u32 value)
{
	struct khv_aplic *aplic = &guest->aplic;
	u32 within = offset % 0x100, first = within * 8;
	u64 named = 0, shown = 0;

	if (write && within == APLIC_BY_NUMBER && value <= KHV_SOURCE_LAST)
		named = KHV_BIT(value);
	else if (write && within < 8)
		named = (u64)value << first;

	switch (offset - within) {
	case APLIC_SETIP:
		aplic->pending |=
			named & (~aplic->by_level | guest->plic.level);
		guest->plic.claimed &= ~named;
		shown = aplic->pending;
		break;
	case APLIC_IN_CLRIP:
		aplic->pending &= ~named;
		guest->plic.claimed &= ~named;
		shown = guest->plic.level | guest->plic.claimed;
		break;
	case APLIC_SETIE:
		shown = aplic->enabled |= named & aplic->active;
		show_enabled(guest, named);
		break;
	case APLIC_CLRIE:
		aplic->enabled &= ~named;
		show_enabled(guest, named);
	}
	return within < 8 ? (shown & aplic->active) >> first : 0;
}

static u32 access_register(struct khv_guest *guest, u32 offset, bool write,
			   u32 value)
{
	struct khv_aplic *aplic = &guest->aplic;
	u32 source		= offset % APLIC_TARGET(0) / 4;

	if (offset == APLIC_SETIPNUM_LE)
		offset = APLIC_SETIP + APLIC_BY_NUMBER;
	if (offset >= APLIC_SETIP && offset < APLIC_SETIPNUM_LE)
		return access_set(guest, offset, write, value);
	if (offset == APLIC_DOMAINCFG) {
		if (write)
			aplic->on = value & APLIC_ENABLED;
		return APLIC_READ_ONLY | APLIC_MSI_MODE |
		       (aplic->on ? APLIC_ENABLED : 0);
	}
	if (source - 1 >= KHV_SOURCE_LAST)
		return 0;
	if (write && offset < APLIC_TARGET(0))
		configure(guest, source, value);
	else if (write)
		aim(guest, source, value);
	return offset < APLIC_TARGET(0) ? aplic->mode[source]
					: aplic->target[source];
}

u32 khv_aplic_access(struct khv_hart *self, u32 offset, bool write, u32 value)
{
	struct khv_guest *guest = self->runs;

	khv_lock(&guest->lock);
	if (khv_peek(&guest->posted)) {
		khv_take_posts(guest);
		khv_aplic_forward(guest);
	}
	if (offset < KHV_WINDOW_APLIC_SIZE)
		value = access_register(guest, offset, write, value);
	khv_plic_unlock(self, guest);
	return offset < KHV_WINDOW_APLIC_SIZE ? value : 0;
}
