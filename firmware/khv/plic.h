/* SPDX-License-Identifier: BSD-2-Clause */
/*
 * A guest's interrupt controller: a PLIC with sources 1 to 63, and a context
 * for each hart.
 */

#ifndef KHV_PLIC_H
#define KHV_PLIC_H

#include "base.h"

/*
 * The PLIC specification, version 1.0. The board's own PLIC has the same map.
 */
#define PLIC_PENDING	    0x1000
#define PLIC_ENABLE_STRIDE  0x80
#define PLIC_CONTEXT_STRIDE 0x1000
#define PLIC_ENABLE(context) \
	(KHV_MIRROR_ENABLES + PLIC_ENABLE_STRIDE * (context))
#define PLIC_THRESHOLD(context) \
	(KHV_MIRROR_CONTEXTS + PLIC_CONTEXT_STRIDE * (context))
#define PLIC_CLAIM(context) (PLIC_THRESHOLD(context) + 4)

struct khv_plic {
	u64 level; /* sources whose line is high */
	u64 edge;  /* sources with an edge that nobody has claimed */
	u64 again; /* those of them that have had another since */
	u64 claimed;
	bool mirrored; /* claims may be read from the mirror, unseen */
	u64 enabled[KHV_MAX_GUEST_HARTS];
	u8 threshold[KHV_MAX_GUEST_HARTS];
	u8 priority[KHV_SOURCE_LAST + 1];
};

/* Whether the context's interrupt line is high. */
bool khv_plic_raised(const struct khv_plic *plic, u32 context);
/* What a claim would give. */
u32 khv_plic_offer(const struct khv_plic *plic, u32 context);
void khv_plic_edges(struct khv_plic *plic, u64 sources);
void khv_plic_edge(struct khv_plic *plic, u32 source);
/* The context whose register this is, or one that does not exist. */
u32 khv_plic_context(u32 offset);
u32 khv_plic_from_virt(u32 offset);
u32 khv_plic_read(struct khv_plic *plic, u32 offset);
void khv_plic_write(struct khv_plic *plic, u32 offset, u32 value);

#endif
