/* SPDX-License-Identifier: BSD-2-Clause */
/* The calling hart's PMP. */

#include <sbi/sbi_hfence.h>

#include "opensbi.h"

/*
 * The bits of an address that are within 4 KiB. T-Head's cores do not store
 * them, and match by whole pages all the same.
 */
#define WITHIN_PAGE 511

struct khv_pmp khv_locked;

/*
 * Makes the plan all that S-mode can reach. Every entry is written, the root's
 * allow-all among them, and read back: a hart may ignore a write, or lack a
 * mode.
 */
bool khv_pmp_load(const struct khv_pmp *wanted)
{
	u32 entries	     = sbi_hart_pmp_count(sbi_scratch_thishart_ptr());
	struct khv_pmp whole = khv_locked, *plan = &whole;
	bool loaded = true;

	khv_pmp_append(plan, wanted);
	if (plan->count > MIN(entries, KHV_PMP_PLAN))
		return false;
	for (u32 first = 0; first < entries; first += 8) {
		u64 config = 0;

		for (u32 i = first; i < first + 8 && i < entries; i++) {
			csr_write_num(CSR_PMPADDR0 + i,
				      i < plan->count ? plan->address[i] : 0);
			if (i < plan->count)
				config |= (u64)plan->config[i] << i % 8 * 8;
		}
		csr_write_num(CSR_PMPCFG0 + first / 4, config);
		loaded &= csr_read_num(CSR_PMPCFG0 + first / 4) == config;
	}
	for (u32 i = 0; loaded && i < plan->count; i++)
		loaded = (csr_read_num(CSR_PMPADDR0 + i) ^ plan->address[i]) <=
			 WITHIN_PAGE;

	/*
	 * Translations are cached with their PMP verdicts ("Physical Memory
	 * Protection and Paging").
	 */
	asm volatile("sfence.vma" : : : "memory");
	if (misa_extension('H')) {
		__sbi_hfence_gvma_all();
		__sbi_hfence_vvma_all();
	}
	return loaded;
}

/*
 * Why the PMP is of no use, or 0. If anything has been locked, nothing is
 * written: another entry may be all that lets M-mode run.
 */
u64 khv_pmp_problem(struct sbi_scratch *scratch)
{
	/* A top-of-range entry, and a naturally aligned one. */
	static const struct khv_partition trial = {
		2,
		{ { 1 << 30, 3 * KHV_MEMORY_GRAIN },
		  { 1 << 29, KHV_MEMORY_GRAIN } }
	};
	struct khv_pmp plan = { 0 };
	bool works;

	if (sbi_hart_has_extension(scratch, SBI_HART_EXT_SMEPMP) &&
	    csr_read(CSR_MSECCFG) & (MSECCFG_MML | MSECCFG_MMWP))
		return KHV_REFUSED_PMP_LOCKED;
	for (u32 i = 0; i < sbi_hart_pmp_count(scratch); i++) {
		if (csr_read_num(CSR_PMPCFG0 + i / 8 * 2) >> i % 8 * 8 & PMP_L)
			return KHV_REFUSED_PMP_LOCKED;
	}
	khv_pmp_add(&plan, &trial, KHV_PMP_RWX);
	works	   = khv_pmp_load(&plan);
	plan.count = 0;
	return khv_pmp_load(&plan) && works ? 0 : KHV_REFUSED_NO_PMP;
}
