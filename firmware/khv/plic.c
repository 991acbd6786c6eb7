/* SPDX-License-Identifier: BSD-2-Clause */
/* The register map is the PLIC specification's, version 1.0. Reserved registers read as zero. */

#include "plic.h"

#define PENDING		0x1000
#define ENABLE		PLIC_ENABLE_OF(0)
#define ENABLE_STRIDE	0x80
#define THRESHOLD	PLIC_THRESHOLD_OF(0)
#define CLAIM		(THRESHOLD + 4)
#define CONTEXT_STRIDE	0x1000
#define PRIORITY_MASK	7

/* Whether offset names register "first" of some context, and which. */
static bool in_context(u32 offset, u32 first, u32 stride, u32 *context)
{
	*context = (offset - first) / stride;
	return *context < KHV_MAX_GUEST_HARTS && (offset - first) % stride == 0;
}

static u32 pending(const struct khv_plic *plic)
{
	return (plic->level | plic->edge) & ~plic->claimed;
}

/* The most urgent source above floor, the lowest-numbered among equals; 0 if there is none. */
static u32 best(const struct khv_plic *plic, u32 context, u32 floor)
{
	u32 winner = 0;

	khv_for_each_bit(source, pending(plic) & plic->enabled[context]) {
		if (plic->priority[source] > floor) {
			floor = plic->priority[source];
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

void khv_plic_edge(struct khv_plic *plic, u32 source)
{
	plic->again |= plic->edge & KHV_BIT(source);
	plic->edge |= KHV_BIT(source);
}

/* Hardware ignores this for a disabled source, which then stays claimed for ever. */
static void complete(struct khv_plic *plic, u32 bit)
{
	/* A claim that we did not see took the first edge. A later one may have come after it. */
	if (plic->mirrored && !(plic->claimed & bit)) {
		plic->edge &= ~bit | plic->again;
		plic->again &= ~bit;
	}
	plic->claimed &= ~bit;
}

u32 khv_plic_context(u32 offset)
{
	return offset < THRESHOLD ? (offset - ENABLE) / ENABLE_STRIDE : (offset - THRESHOLD) / CONTEXT_STRIDE;
}

u32 khv_plic_read(struct khv_plic *plic, u32 offset)
{
	u32 context, source;

	if (in_context(offset, CLAIM, CONTEXT_STRIDE, &context)) {
		source = khv_plic_offer(plic, context);
		plic->claimed |= KHV_BIT(source) & ~1;
		plic->edge &= ~KHV_BIT(source);
		plic->again &= ~KHV_BIT(source);
		return source;
	}
	if (in_context(offset, ENABLE, ENABLE_STRIDE, &context))
		return plic->enabled[context];
	if (in_context(offset, THRESHOLD, CONTEXT_STRIDE, &context))
		return plic->threshold[context];
	if (offset / 4 <= KHV_SOURCE_LAST)
		return plic->priority[offset / 4];
	return offset == PENDING ? pending(plic) : 0;
}

void khv_plic_write(struct khv_plic *plic, u32 offset, u32 value)
{
	u32 context;

	if (in_context(offset, CLAIM, CONTEXT_STRIDE, &context)) {
		if (value <= KHV_SOURCE_LAST)
			complete(plic, KHV_BIT(value));
	} else if (in_context(offset, ENABLE, ENABLE_STRIDE, &context)) {
		plic->enabled[context] = value & ~1;
	} else if (in_context(offset, THRESHOLD, CONTEXT_STRIDE, &context)) {
		plic->threshold[context] = value & PRIORITY_MASK;
	} else if (offset >= 4 && offset / 4 <= KHV_SOURCE_LAST) {
		plic->priority[offset / 4] = value & PRIORITY_MASK;
	}
}
