/* SPDX-License-Identifier: BSD-2-Clause */
/* Where each hart was when its guest stopped, for the root's report and core. */

#include "opensbi.h"

#define GUEST_CSR(vm, name) \
	((vm) ? csr_read(CSR_V##name) : csr_read(CSR_##name))

void khv_record(const struct khv_hart *self, const struct sbi_trap_regs *regs)
{
	const struct khv_guest *guest = self->runs;
	struct khv_hart_record *record =
		(struct khv_hart_record *)((u8 *)guest->page +
					   KHV_BLOCK_HARTS) +
		self->index;
	bool vm	     = khv_is_vm(guest),
	     witness = self->index == khv_peek(&guest->witness);
	u64 saved = csr_read(CSR_SSCRATCH), pc = regs->mepc;
	const unsigned long *x = &regs->zero;

	/* A sealed guest's registers are its secret. */
	if (guest->shut)
		return;
	/* The hypervisor was running, and has put its guest's registers there. */
	if (vm && !sbi_regs_from_virt(regs) && saved % 8 == 0 &&
	    khv_partition_contains(guest->partition, saved,
				   sizeof(record->registers))) {
		x  = (const unsigned long *)saved;
		pc = csr_read(CSR_SEPC);
	}
	for (u32 i = 0; i < 32; i++)
		record->registers[i] = i ? x[i] : pc;
	record->satp   = GUEST_CSR(vm, SATP);
	record->stvec  = GUEST_CSR(vm, STVEC);
	record->sepc   = GUEST_CSR(vm, SEPC);
	record->scause = GUEST_CSR(vm, SCAUSE);
	record->stval  = GUEST_CSR(vm, STVAL);
	/* A hart that stops itself while others go on has no part in the end. */
	if (khv_peek(&guest->state) == KHV_STATE_STOPPING ||
	    khv_harts_running(guest) == 1)
		record->role = witness ? KHV_HART_ENDED : KHV_HART_RAN;
	if (!witness)
		return;
	for (u32 i = 0; i < 32; i++)
		guest->page->last_registers[i] = record->registers[i];
	guest->page->last_satp = record->satp;
}
