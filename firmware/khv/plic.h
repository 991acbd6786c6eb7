/* SPDX-License-Identifier: BSD-2-Clause */
/* A guest's interrupt controller: a PLIC with sources 1 to 31, and a context for each hart. */

#ifndef KHV_PLIC_H
#define KHV_PLIC_H

#include "base.h"

struct khv_plic {
	u32 level;	/* sources whose line is high */
	u32 edge;	/* sources with an edge that nobody has claimed */
	u32 claimed;
	u32 enabled[KHV_MAX_GUEST_HARTS];
	u8 threshold[KHV_MAX_GUEST_HARTS];
	u8 priority[KHV_SOURCE_LAST + 1];
};

/* Whether the context's interrupt line is high. */
bool khv_plic_raised(const struct khv_plic *plic, u32 context);
u32 khv_plic_read(struct khv_plic *plic, u32 offset);
void khv_plic_write(struct khv_plic *plic, u32 offset, u32 value);

#endif
