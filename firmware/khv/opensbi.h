/* SPDX-License-Identifier: BSD-2-Clause */
/* The calls between the files that touch the machine or OpenSBI. */

#ifndef KHV_OPENSBI_H
#define KHV_OPENSBI_H

#include <sbi/riscv_asm.h>
#include <sbi/riscv_barrier.h>
#include <sbi/riscv_encoding.h>
#include <sbi/sbi_domain.h>
#include <sbi/sbi_hart.h>
#include <sbi/sbi_ipi.h>
#include <sbi/sbi_irqchip.h>
#include <sbi/sbi_scratch.h>
#include <sbi/sbi_trap.h>
#include <sbi/sbi_version.h>
#include <sbi_utils/irqchip/imsic.h>

#include "hooks.h"
#include "machine.h"

/*
 * What differs between OpenSBI's versions. The rest is in the folders of
 * firmware/patches.
 */
#define KHV_OPENSBI_SINCE(major, minor) \
	(OPENSBI_VERSION >= ((major) << 16 | (minor)))

#if KHV_OPENSBI_SINCE(1, 8)
#include <sbi/sbi_hart_pmp.h>
#define sbi_ipi_raw_send(index) sbi_ipi_raw_send(index, false)
#endif

struct khv_irqchip {
	struct sbi_irqchip_device device;
	int (*handle)(void);
};

#if KHV_OPENSBI_SINCE(1, 9)
/* Only irqchip.c sets it, and a board has one such controller. */
static int (*khv_irqchip_handler)(void) __attribute__((unused));

static inline int khv_irqchip_handle(struct sbi_irqchip_device *device
				     __attribute__((unused)))
{
	return khv_irqchip_handler();
}
#endif

/*
 * Has OpenSBI call the chip's handler for every hart's M-mode external
 * interrupt.
 */
static inline void khv_irqchip_add(struct khv_irqchip *chip)
{
#if KHV_OPENSBI_SINCE(1, 9)
	/* The controller's own driver keeps its ID and its sources. */
	khv_irqchip_handler	    = chip->handle;
	chip->device.id		    = KHV_SBI_EXTENSION;
	chip->device.num_hwirq	    = 1;
	chip->device.process_hwirqs = khv_irqchip_handle;
	sbi_hartmask_set_all(&chip->device.target_harts);
#else
	chip->device.irq_handle = chip->handle;
#endif
	sbi_irqchip_add_device(&chip->device);
}

/* The same, where OpenSBI's driver for IMSICs has a handler already. */
static inline bool khv_irqchip_replace_imsics(struct khv_irqchip *chip)
{
#if KHV_OPENSBI_SINCE(1, 9)
	struct imsic_data *files = imsic_get_data(current_hartindex());
	struct sbi_irqchip_device *theirs =
		files ? sbi_irqchip_find_device(files->unique_id) : NULL;

	khv_irqchip_handler = chip->handle;
	if (theirs)
		theirs->process_hwirqs = khv_irqchip_handle;
	return theirs;
#else
	khv_irqchip_add(chip);
	return true;
#endif
}

/* board.c: where to read the time, if harts have no CSR for it. */
extern u64 khv_time_register;

/* layout.c */
bool khv_layout_probe(void *fdt);

/* pmp.c. The platform's locked entries come before every plan. */
extern struct khv_pmp khv_locked;
bool khv_pmp_load(const struct khv_pmp *plan);
u64 khv_pmp_problem(struct sbi_scratch *scratch);

/* imsic.c */
int khv_imsic_probe(const void *fdt, u16 *indexes, u32 *last_identity);

/* irqchip.c */
int khv_nth_hart(const void *fdt, int node, u32 position, u32 *cause);
void khv_irqchip_probe(const void *fdt);
u64 khv_irqchip_enables(const struct khv_guest *guest);

/* root.c */
bool khv_root_probe(struct sbi_scratch *scratch);
bool khv_root_catch_up(void);
void khv_root_doorbell(void);
bool khv_root_trap(struct sbi_trap_context *context);

/* park.c */
void khv_sleep_until_kicked(void);
void __noreturn khv_park(struct khv_hart *self);

/* halt.c and floats.S */
bool khv_halt(struct khv_hart *self, struct sbi_trap_context *context);
bool khv_debug_trap(struct khv_hart *self, struct sbi_trap_context *context);
void khv_save_floats(u64 *floats);
void khv_load_floats(const u64 *floats);

/* record.c. A VM guest's registers are not its hypervisor's. */
#define KHV_GUEST_CSR(vm, name) \
	((vm) ? csr_read(CSR_V##name) : csr_read(CSR_##name))
void khv_record_hart(struct khv_hart_record *record, bool vm,
		     const unsigned long *x, u64 pc);
void khv_record(const struct khv_hart *self, const struct sbi_trap_regs *regs);

/* scrub.c */
void khv_scrub(void);

/* quick.S has a vector for each kind of hart, and calls trap.c. */
void khv_quick_trap(void);
void khv_quick_trap_hyp(void);
void khv_quick_trap_time(void);
bool khv_quick_interrupt(u64 cause);
bool khv_quick_fault(u64 *regs, u64 tinst);
struct khv_result khv_quick_call(u64 offset, u64 width, u64 written,
				 bool write);

/* entry.S */
void khv_zero_vectors(void);
void __noreturn khv_enter(u64 a0, u64 a1);

#endif
