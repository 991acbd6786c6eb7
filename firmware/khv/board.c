/* SPDX-License-Identifier: BSD-2-Clause */
/* Start-up: examines the board, and registers the root's SBI extension. */

#include <libfdt.h>
#include <sbi/riscv_io.h>
#include <sbi/sbi_csr_detect.h>
#include <sbi/sbi_ecall.h>
#include <sbi/sbi_platform.h>
#include <sbi/sbi_timer.h>
#include <sbi_utils/fdt/fdt_helper.h>
#include <sbi_utils/timer/aclint_mtimer.h>

#include "opensbi.h"

/* Beyond this, one flush of everything is cheaper than a fence for each page. */
#define FENCE_BY_PAGE_LIMIT (64 * PAGE_SIZE)

u64 khv_time_register;

/* On harts with no time CSR, finds the register that stands in for it. */
static void probe_time(const void *fdt)
{
	int node = fdt_node_offset_by_compatible(fdt, -1, "sifive,clint0");
	u64 clint, before = sbi_timer_value();
	struct sbi_trap_info trap;

	csr_read_allowed(CSR_TIME, &trap);
	if (node < 0)
		node = fdt_node_offset_by_compatible(fdt, -1, "riscv,clint0");
	if (!trap.cause || node < 0 ||
	    fdt_get_node_addr_size(fdt, node, 0, &clint, NULL))
		return;
	clint += CLINT_MTIMER_OFFSET + ACLINT_DEFAULT_MTIME_OFFSET;
	if (readq((void *)clint) - before <= khv_machine_tick_rate())
		khv_time_register = clint;
}

static void probe_iopmp(const void *fdt)
{
	int node = fdt_node_offset_by_compatible(fdt, -1, "riscv,iopmp");
	struct khv_range range;

	if (node < 0 || !fdt_node_is_enabled(fdt, node))
		return;
	while (khv.iopmp.count < 2 &&
	       !fdt_get_node_addr_size(fdt, node, khv.iopmp.count, &range.base,
				       &range.size) &&
	       range.size && !((range.base | range.size) % khv.pmp_grain))
		khv.iopmp.ranges[khv.iopmp.count++] = range;
	/* Our plan closes the registers. */
	if (khv.iopmp.count && khv_root_plan_fits() && khv_iopmp_start())
		khv.root_generation++;
	else
		khv.iopmp.count = 0;
}

/*
 * Through an alias that stays open, the root could rewrite the firmware. And a
 * hart that fails to load a plan later on has to hang, so try the ranges now.
 */
static bool can_keep_seals(void)
{
	struct khv_pmp plan = { 0 };
	bool works;

	khv_pmp_add(&plan, &khv.aliases, 0);
	khv_pmp_add(&plan, &khv.guarded, KHV_PMP_R);
	works = (!khv.aliases.count || khv_root_plan_fits()) &&
		khv_pmp_load(&plan);
	plan.count = 0;
	return khv_pmp_load(&plan) && works;
}

static void probe(struct sbi_scratch *scratch)
{
	for (u32 id = 0; id < KHV_MAX_HARTS; id++) {
		u32 index = sbi_hartid_to_hartindex(id);

		khv.harts[id].opensbis = index;
		if (sbi_hartindex_valid(index))
			khv.harts[id].place =
				sbi_domain_is_assigned_hart(&root, index)
					? KHV_HART_ROOT
					: KHV_HART_UNUSABLE;
	}
	/* First, as a platform that locks entries may have closed the tree to us. */
	khv.problem = khv_pmp_problem(scratch);
	if (khv.problem)
		return;
	khv.pmp_entries = MIN(sbi_hart_pmp_count(scratch), KHV_PMP_PLAN);
	khv.pmp_grain = MAX(PAGE_SIZE, KHV_BIT(sbi_hart_pmp_log2gran(scratch)));
	khv.flush_limit =
		MIN(FENCE_BY_PAGE_LIMIT,
		    sbi_platform_tlbr_flush_limit(sbi_platform_ptr(scratch)));
	if (!khv_root_probe(scratch))
		khv.problem = KHV_REFUSED_PMP_LOCKED;
	else if (!khv_layout_probe(fdt_get_address_rw()))
		khv.problem = KHV_REFUSED_NO_POOL;
	if (khv.problem)
		return;

	if (khv.can_seal && !can_keep_seals()) {
		khv.can_seal	  = false;
		khv.aliases.count = khv.guarded.count = 0;
	}
	/* A new generation has the root's harts load our plan from the start. */
	khv.root_generation = khv_locked.count || khv.aliases.count;
	khv_irqchip_probe(fdt_get_address());
	probe_iopmp(fdt_get_address());
	probe_time(fdt_get_address());
}

static int handle(unsigned long extension, unsigned long function,
		  struct sbi_trap_regs *regs, struct sbi_ecall_return *out)
{
	struct khv_result result = { KHV_DENIED, KHV_REFUSED_CALLER };

	/*
	 * A guest's calls never come here, but a board may have static domains
	 * beside the root.
	 */
	if (extension == KHV_SBI_EXTENSION &&
	    sbi_domain_thishart_ptr() == &root)
		result = khv_root_call(function, &regs->a0);
	out->value = result.value;
	return result.error;
}

struct sbi_ecall_extension ecall_khv;

static int register_extension(void)
{
	probe(sbi_scratch_thishart_ptr());
	return sbi_ecall_register_extension(&ecall_khv);
}

struct sbi_ecall_extension ecall_khv = {
	.name		     = "khv",
	.extid_start	     = KHV_SBI_EXTENSION,
	.extid_end	     = KHV_SBI_EXTENSION,
	.experimental	     = true,
	.register_extensions = register_extension,
	.handle		     = handle,
};
