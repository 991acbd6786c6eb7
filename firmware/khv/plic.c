/* SPDX-License-Identifier: BSD-2-Clause */
/* Reserved registers read as zero. */

#include "plic.h"

#define PRIORITY_MASK 7

static u64 pending(const struct khv_plic *plic)
{
	return (plic->level | plic->edge) & ~plic->claimed;
}

/*
 * The most urgent source above floor, the lowest-numbered among equals; 0 if
 * there is none.
 */
static u32 best(const struct khv_plic *plic, u32 context, u32 floor)
{
	u32 winner = 0;

	khv_for_each_bit(source, pending(plic) & plic->enabled[context]) {
		if (plic->priority[source] > floor) {
			floor  = plic->priority[source];
			winner = source;
		}
	}
	return winner;
}

bool khv_plic_raised(const struct khv_plic *plic, u32 context)
{
	return best(plic, context, plic->threshold[context]);
}

u32 khv_plic_offer(const struct khv_plic *plic, u32 context)
{
	/* A claim ignores the threshold (chapter "Interrupt Claim Process"). */
	return best(plic, context, 0);
}

void khv_plic_edges(struct khv_plic *plic, u64 sources)
{
	plic->again |= plic->edge & sources;
	plic->edge |= sources;
}

void khv_plic_edge(struct khv_plic *plic, u32 source)
{
	khv_plic_edges(plic, KHV_BIT(source));
}

/*
 * Hardware ignores this for a disabled source, which then stays claimed for
 * ever.
 */
static void complete(struct khv_plic *plic, u64 bit)
{
	/*
	 * A claim that we did not see took the first edge. A later one may have
	 * come after it.
	 */
	if (plic->mirrored && !(plic->claimed & bit)) {
		plic->edge &= ~bit | plic->again;
		plic->again &= ~bit;
	}
	plic->claimed &= ~bit;
}

u32 khv_plic_context(u32 offset)
{
	if (offset < PLIC_THRESHOLD(0))
		return (offset - (u32)PLIC_ENABLE(0)) / PLIC_ENABLE_STRIDE;
	return (offset - (u32)PLIC_THRESHOLD(0)) / PLIC_CONTEXT_STRIDE;
}

/*
 * QEMU's virt has an M-mode context before each hart's own. Those are led to
 * the priority of source 0, which reads as zero and ignores writes.
 */
u32 khv_plic_from_virt(u32 offset)
{
	u32 context = khv_plic_context(offset);
	u32 stride  = offset < PLIC_THRESHOLD(0) ? PLIC_ENABLE_STRIDE
						 : PLIC_CONTEXT_STRIDE;

	if (offset < PLIC_ENABLE(0))
		return offset;
	if (context % 2 == 0 || context / 2 >= KHV_MAX_GUEST_HARTS)
		return offset % 4;
	return offset - (context - context / 2) * stride;
}

/*
 * A set of sources takes two registers. This is the first source in the one at
 * this offset.
 */
static u32 first_source(u32 offset)
{
	return (offset & 4) * 8;
}

static void write_enables(u64 *enabled, u32 offset, u64 value)
{
	*enabled &= ~(0xffffffffULL << first_source(offset));
	/* There is no source 0. */
	*enabled |= (value << first_source(offset)) & ~1ULL;
}

u32 khv_plic_read(struct khv_plic *plic, u32 offset)
{
	u32 context = khv_plic_context(offset), source;

	if (context >= KHV_MAX_GUEST_HARTS) {
		if (offset / 4 <= KHV_SOURCE_LAST)
			return plic->priority[offset / 4];
		if ((offset & ~4) == PLIC_PENDING)
			return pending(plic) >> first_source(offset);
		return 0;
	}
	if (offset == PLIC_CLAIM(context)) {
		source = khv_plic_offer(plic, context);
		plic->claimed |= KHV_BIT(source) & ~1;
		plic->edge &= ~KHV_BIT(source);
		plic->again &= ~KHV_BIT(source);
		return source;
	}
	if ((offset & ~4) == PLIC_ENABLE(context))
		return plic->enabled[context] >> first_source(offset);
	return offset == PLIC_THRESHOLD(context) ? plic->threshold[context] : 0;
}

void khv_plic_write(struct khv_plic *plic, u32 offset, u32 value)
{
	u32 context = khv_plic_context(offset);

	if (context >= KHV_MAX_GUEST_HARTS) {
		if (offset >= 4 && offset / 4 <= KHV_SOURCE_LAST)
			plic->priority[offset / 4] = value & PRIORITY_MASK;
	} else if (offset == PLIC_CLAIM(context) && value <= KHV_SOURCE_LAST) {
		complete(plic, KHV_BIT(value));
	} else if ((offset & ~4) == PLIC_ENABLE(context)) {
		write_enables(&plic->enabled[context], offset, value);
	} else if (offset == PLIC_THRESHOLD(context)) {
		plic->threshold[context] = value & PRIORITY_MASK;
	}
}
