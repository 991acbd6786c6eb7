/* SPDX-License-Identifier: BSD-2-Clause */
/*
 * Start-up: reads the khv,root node, tries the PMP, and registers the root's
 * SBI extension.
 */

#include <libfdt.h>
#include <sbi/sbi_ecall.h>
#include <sbi_utils/fdt/fdt_helper.h>

#include "opensbi.h"

struct khv_doorbell khv_doorbell;

/*
 * Reads the region that a phandle names. It must be memory that the root could
 * use itself.
 */
static bool read_region(const void *fdt, fdt32_t phandle,
			struct khv_range *range)
{
	int node = fdt_node_offset_by_phandle(fdt, fdt32_to_cpu(phandle));

	return node >= 0 &&
	       !fdt_get_node_addr_size(fdt, node, 0, &range->base,
				       &range->size) &&
	       range->base + range->size > range->base &&
	       !((range->base | range->size) % KHV_MEMORY_GRAIN) &&
	       khv_machine_is_roots(range->base, range->size);
}

static u64 read_u64(const fdt32_t *cells)
{
	return (u64)fdt32_to_cpu(cells[0]) << 32 | fdt32_to_cpu(cells[1]);
}

static bool read_tree(const void *fdt)
{
	int node = fdt_node_offset_by_compatible(fdt, -1, "khv,root"), size;
	const fdt32_t *cells =
		node < 0 ? NULL
			 : fdt_getprop(fdt, node, "memory-region", &size);
	struct khv_range control, range;

	if (!cells || size < 8 || size > 4 * (1 + KHV_MAX_RANGES) ||
	    !read_region(fdt, cells[0], &control) ||
	    control.size < KHV_CONTROL_SIZE)
		return false;
	for (int i = 1; i < size / 4; i++) {
		if (!read_region(fdt, cells[i], &range) ||
		    khv_partition_overlaps(&khv.pool, range.base, range.size))
			return false;
		khv.pool.ranges[khv.pool.count++] = range;
	}
	khv.control = control.base;

	cells = fdt_getprop(fdt, node, "khv,doorbell", &size);
	if (cells && size == 12) {
		khv_doorbell.address = read_u64(cells);
		khv_doorbell.value   = fdt32_to_cpu(cells[2]);
	}
	cells	     = fdt_getprop(fdt, node, "khv,guarded", &size);
	khv.can_seal = cells;
	for (; cells && size > 0; size -= 16, cells += 4) {
		if (size < 16 || khv.guarded.count == KHV_MAX_RANGES)
			return false;
		range = (struct khv_range){ read_u64(cells),
					    read_u64(cells + 2) };
		if (!range.size || (range.base | range.size) % PAGE_SIZE)
			return false;
		khv.guarded.ranges[khv.guarded.count++] = range;
	}
	return !khv_partition_overlaps(&khv.pool, control.base, control.size);
}

/*
 * Whether the PMP takes a top-of-range entry, and no earlier stage has locked
 * it or its rules.
 */
static bool pmp_works(struct sbi_scratch *scratch)
{
	struct khv_partition trial = {
		1, { { khv.control, 3 * KHV_MEMORY_GRAIN } }
	};
	struct khv_pmp plan = { 0 };
	bool works;

	if (sbi_hart_has_extension(scratch, SBI_HART_EXT_SMEPMP) &&
	    csr_read(CSR_MSECCFG) & (MSECCFG_MML | MSECCFG_MMWP))
		return false;
	khv_pmp_add(&plan, &trial, KHV_PMP_RWX);
	works	   = khv_pmp_load(&plan);
	plan.count = 0;
	return khv_pmp_load(&plan) && works;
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
	/*
	 * A new generation has the root's harts load our plan, which closes the
	 * registers.
	 */
	if (khv.iopmp.count && khv_root_plan_fits() && khv_iopmp_start())
		khv.root_generation++;
	else
		khv.iopmp.count = 0;
}

static void probe(struct sbi_scratch *scratch)
{
	if (!read_tree(fdt_get_address()))
		return;
	khv.pmp_entries = MIN(sbi_hart_pmp_count(scratch), KHV_PMP_PLAN);
	khv.problem	= pmp_works(scratch) ? 0 : KHV_REFUSED_NO_PMP;

	for (u32 id = 0; id < KHV_MAX_HARTS; id++) {
		u32 index = sbi_hartid_to_hartindex(id);

		if (sbi_hartindex_valid(index))
			khv.harts[id].place =
				sbi_domain_is_assigned_hart(&root, index)
					? KHV_HART_ROOT
					: KHV_HART_UNUSABLE;
	}
	if (khv.problem)
		return;
	khv.pmp_grain = MAX(PAGE_SIZE, KHV_BIT(sbi_hart_pmp_log2gran(scratch)));
	khv_root_probe(scratch);
	khv_irqchip_probe(fdt_get_address());
	probe_iopmp(fdt_get_address());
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
