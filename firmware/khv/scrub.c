/* SPDX-License-Identifier: BSD-2-Clause */
/* What a hart does to itself whenever it changes owner. */

#include <sbi/sbi_csr_detect.h>
#include <sbi/sbi_hfence.h>
#include <sbi/sbi_pmu.h>
#include <sbi/sbi_timer.h>

#include "opensbi.h"

#define CSR_JVT	      0x017
#define CSR_VCSR      0x00f
#define CSR_CTRCTL    0x14e
#define CSR_CTRSTATUS 0x14f
#define CSR_CTRDEPTH  0x15f
#define CSR_SRMCFG    0x181
#define CSR_VSTIMECMP 0x24d
#define CSR_VCTRCTL   0x24e
#define CSR_SCONTEXT  0x5a8
#define CSR_HCONTEXT  0x6a8

/*
 * Indirect registers of the Advanced Interrupt Architecture. On RV64 only the
 * even ones exist.
 */
#define AIA_IPRIO	0x30
#define AIA_IPRIO_END	0x40
#define AIA_EIDELIVERY	0x70
#define AIA_EITHRESHOLD 0x72
#define AIA_EIP		0x80
#define AIA_EIE		0xc0
#define AIA_ARRAY	0x40

/* Writes a register that the hart may lack, and tells whether it has it. */
#define try_write(csr, value)                                 \
	({                                                    \
		struct sbi_trap_info trap_;                   \
		csr_write_allowed(csr, &trap_, (u64)(value)); \
		!trap_.cause;                                 \
	})

/* Clears registers that the hart has. */
#define zero(...)                                                              \
	asm volatile(                                                          \
		".irp csr, " QUOTED(__VA_ARGS__) "\n csrw \\csr, zero\n .endr" \
		:                                                              \
		:                                                              \
		: "memory")
#define QUOTED(...) #__VA_ARGS__

static bool zero_indirect(bool virtual, u64 select)
{
	return virtual ? try_write(CSR_VSISELECT, select) &&
				 try_write(CSR_VSIREG, 0)
		       : try_write(CSR_SISELECT, select) &&
				 try_write(CSR_SIREG, 0);
}

static void scrub_interrupt_file(bool virtual)
{
	if (!zero_indirect(virtual, AIA_EIDELIVERY))
		return;
	zero_indirect(virtual, AIA_EITHRESHOLD);
	for (u32 i = 0; i < AIA_ARRAY && zero_indirect(virtual, AIA_EIE + i);
	     i += 2)
		zero_indirect(virtual, AIA_EIP + i);
}

static void scrub_supervisor(void)
{
	for (u32 i = AIA_IPRIO; i < AIA_IPRIO_END && zero_indirect(false, i);
	     i += 2)
		;
	scrub_interrupt_file(false);
	try_write(CSR_SISELECT, 0);
	try_write(CSR_STIMECMP, -1);
	try_write(CSR_SENVCFG, 0);
	try_write(CSR_SCONTEXT, 0);
	try_write(CSR_SRMCFG, 0);
	try_write(CSR_SSP, 0);
	try_write(CSR_JVT, 0);
	if (try_write(CSR_SSTATEEN0, 0))
		zero(CSR_SSTATEEN1, CSR_SSTATEEN2, CSR_SSTATEEN3);
	/*
	 * Ssctr keeps the last owner's jumps, which sctrclr clears at every
	 * depth.
	 */
	if (try_write(CSR_CTRCTL, 0)) {
		asm volatile(".insn 0x10400073");
		zero(CSR_CTRSTATUS, CSR_CTRDEPTH);
	}
	/*
	 * No trap vector: a guest that traps before it sets one has crashed,
	 * and we can tell.
	 */
	zero(CSR_STVEC, CSR_SSCRATCH, CSR_SEPC, CSR_SCAUSE, CSR_STVAL);
}

static void scrub_hypervisor(void)
{
	/*
	 * The bits of hgeie that stick tell how many guest interrupt files
	 * there are.
	 */
	csr_write(CSR_HGEIE, -1UL);
	for (u64 files = csr_swap(CSR_HGEIE, 0), file = 1;
	     file < 64 && files >> file; file++) {
		csr_write(CSR_HSTATUS, file << HSTATUS_VGEIN_SHIFT);
		scrub_interrupt_file(true);
	}
	if (try_write(CSR_VSISELECT, 0)) {
		try_write(CSR_HVIEN, 0);
		try_write(CSR_HVICTL, 0);
		try_write(CSR_HVIPRIO1, 0);
		try_write(CSR_HVIPRIO2, 0);
	}
	if (try_write(CSR_HSTATEEN0, 0))
		zero(CSR_HSTATEEN1, CSR_HSTATEEN2, CSR_HSTATEEN3);
	try_write(CSR_VCTRCTL, 0);
	try_write(CSR_VSTIMECMP, -1);
	try_write(CSR_HENVCFG, 0);
	try_write(CSR_HCONTEXT, 0);
	try_write(CSR_HTIMEDELTA, 0);
	csr_write(CSR_HSTATUS, 2UL << HSTATUS_VSXL_SHIFT);
	zero(CSR_HEDELEG, CSR_HIDELEG, CSR_HVIP, CSR_HCOUNTEREN, CSR_HTVAL,
	     CSR_HTINST, CSR_HGATP);
	zero(CSR_VSSTATUS, CSR_VSTVEC, CSR_VSSCRATCH, CSR_VSEPC, CSR_VSCAUSE,
	     CSR_VSTVAL, CSR_VSATP);
}

static void scrub_counters_and_triggers(struct sbi_scratch *scratch)
{
	sbi_pmu_exit(scratch);
	zero(CSR_MCYCLE, CSR_MINSTRET);
	khv_for_each_bit(i, sbi_hart_mhpm_mask(scratch))
		csr_write_num(CSR_MCYCLE + i, 0);

	for (u64 i = 0;
	     i < 64 && try_write(CSR_TSELECT, i) && csr_read(CSR_TSELECT) == i;
	     i++) {
		try_write(CSR_TDATA1, 0);
		try_write(CSR_TDATA2, 0);
	}
}

/* The integer registers are left to khv_enter, or to the root's warm start. */
void khv_scrub(void)
{
	struct sbi_scratch *scratch = sbi_scratch_thishart_ptr();

	sbi_timer_exit(scratch);
	scrub_counters_and_triggers(scratch);
	scrub_supervisor();
	if (misa_extension('H'))
		scrub_hypervisor();

	/* By trial, as misa does not show the embedded vector extensions. */
	csr_set(CSR_MSTATUS, MSTATUS_VS);
	if (try_write(CSR_VCSR, 0))
		khv_zero_vectors();

	/*
	 * This sets sstatus, sie, satp, delegation, events and FP registers,
	 * but only adds to menvcfg.
	 */
	try_write(CSR_MENVCFG, 0);
	sbi_hart_reinit(scratch);
	csr_clear(CSR_MIP, -1UL);
	RISCV_FENCE_I;
}
