/* SPDX-License-Identifier: BSD-2-Clause */
/* The calls between the files that touch the machine or OpenSBI. */

#ifndef KHV_OPENSBI_H
#define KHV_OPENSBI_H

#include <sbi/riscv_asm.h>
#include <sbi/riscv_barrier.h>
#include <sbi/riscv_encoding.h>
#include <sbi/sbi_domain.h>
#include <sbi/sbi_hart.h>
#include <sbi/sbi_scratch.h>
#include <sbi/sbi_trap.h>

#include "hooks.h"
#include "machine.h"

/* board.c */
struct khv_doorbell {
	u64 address;
	u32 value;
};

extern struct khv_doorbell khv_doorbell;

/* irqchip.c */
void khv_irqchip_probe(const void *fdt);

/* root.c */
void khv_root_probe(struct sbi_scratch *scratch);
bool khv_root_catch_up(void);
bool khv_root_trap(struct sbi_trap_context *context);

/* park.c */
void __noreturn khv_park(struct khv_hart *self);

/* scrub.c */
void khv_scrub(void);
bool khv_pmp_load(const struct khv_pmp *plan);

/* entry.S */
void khv_zero_vectors(void);
void __noreturn khv_enter(u64 a0, u64 a1);

#endif
