/* SPDX-License-Identifier: BSD-2-Clause */
/* What the patches in firmware/patches call. */

#ifndef KHV_HOOKS_H
#define KHV_HOOKS_H

#include <sbi/sbi_types.h>

struct sbi_scratch;
struct sbi_trap_context;

/*
 * Whether the calling hart is kept from what could harm others: a guest's, or
 * the root's where guests can be sealed.
 */
bool khv_confined(void);
/* Handles a call or an access fault. False leaves the trap to OpenSBI. */
bool khv_trap(struct sbi_trap_context *context);
/*
 * Serves a guest's hart before it resumes, or parks it. False if the hart is
 * the root's.
 */
bool khv_trap_exit(struct sbi_trap_context *context);
/* Parks the calling hart, if it was started in order to be lent. */
void khv_hart_started(unsigned long next_addr);
/* Programs the root's PMP. False leaves that to OpenSBI. */
bool khv_root_pmp(struct sbi_scratch *scratch);

#endif
