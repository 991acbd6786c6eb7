/* SPDX-License-Identifier: BSD-2-Clause */
/*
 * What the portable files ask of the machine. machine.c does it, and the host's
 * tests pretend to.
 */

#ifndef KHV_MACHINE_H
#define KHV_MACHINE_H

#include "khv.h"

/*
 * Sends a stopped hart of the root to the parking loop. Returns a refusal or 0.
 */
u64 khv_machine_lend(struct khv_hart *hart);
/*
 * Makes a lent hart look at its events and its place, after everything written
 * so far.
 */
void khv_machine_kick(struct khv_hart *hart);
/* Interrupts the root, after everything written so far. */
void khv_machine_doorbell(void);
u64 khv_machine_milliseconds(void);
/* The board's timer, and its ticks in a second. */
u64 khv_machine_ticks(void);
u64 khv_machine_tick_rate(void);

/* A device's 32-bit register. */
u32 khv_machine_read(u64 address);
void khv_machine_write(u64 address, u32 value);

/* Raises an identity in an interrupt file, after everything written so far. */
void khv_machine_send(u64 file, u32 identity);

/* Whether the root itself may read and write the range. */
bool khv_machine_is_roots(u64 base, u64 size);
/* Returns once no hart of the root runs with a PMP from before now. */
void khv_machine_await_root_pmp(void);

/*
 * The board's interrupt controller. An interrupt that is aimed at no hart is
 * off.
 */
bool khv_machine_take_irq(struct khv_route *route, u64 trigger);
void khv_machine_return_irq(const struct khv_route *route);
void khv_machine_aim_irq(u32 irq, const struct khv_hart *from,
			 const struct khv_hart *to);
void khv_machine_mask_irq(u32 irq);
void khv_machine_unmask_irq(u32 irq, const struct khv_hart *target);

/* These act on the calling hart. */
void khv_machine_raise_ipi(void);
/* Has the hart trap at "own", and keeps the guest's timer for "guests". */
void khv_machine_set_timers(u64 guests, u64 own);
void khv_machine_set_plic_line(bool high);
void khv_machine_fence(const struct khv_fence *fence);
void khv_machine_flush(struct khv_range range);
/* False if the hart lacks the H extension. */
bool khv_machine_hgatp(u64 *hgatp);
u64 khv_machine_satp(void);
void khv_machine_wait_for_interrupt(void);

#endif
