/* SPDX-License-Identifier: BSD-2-Clause */
/* What the patches in firmware/patches call. */

#ifndef KHV_HOOKS_H
#define KHV_HOOKS_H

#include <sbi/sbi_types.h>

struct sbi_scratch;
struct sbi_trap_context;

/* Whether the calling hart runs a guest. */
bool khv_in_guest(void);
/* Handles a guest's call or access fault. False leaves the trap to OpenSBI. */
bool khv_trap(struct sbi_trap_context *context);
/* Serves a guest's hart before it resumes, or parks it. False if the hart is the root's. */
bool khv_trap_exit(struct sbi_trap_context *context);
/* Parks the calling hart, if it was started in order to be lent. */
void khv_hart_started(unsigned long next_addr);
/* Runs before OpenSBI programs the root's PMP. */
void khv_before_root_pmp(struct sbi_scratch *scratch);

#endif
