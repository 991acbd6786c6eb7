/* SPDX-License-Identifier: BSD-2-Clause */
/* Where each hart was when its guest stopped, for the root's report and core. */

#include "opensbi.h"

/*
 * Where the hypervisor has put its guest's registers, if it has. Until then,
 * sscratch may hold a value of the guest's, which must not lead to a
 * neighbour's memory.
 */
static const unsigned long *saved_registers(const struct khv_hart *self)
{
	const struct khv_partition *cluster = self->runs->partition;
	u64 saved = csr_read(CSR_SSCRATCH), size = 32 * 8, stack;

	if ((saved | self->argument) % 8 ||
	    !khv_partition_contains(cluster, saved, size) ||
	    !khv_partition_contains(cluster, self->argument, 8))
		return NULL;
	stack = khv_peek((u64 *)self->argument) +
		self->index * KHV_VM_STACK_SIZE;
	return saved - stack <= KHV_VM_STACK_SIZE - size ? (void *)saved : NULL;
}

void khv_record_hart(struct khv_hart_record *record, bool vm,
		     const unsigned long *x, u64 pc)
{
	for (u32 i = 0; i < 32; i++)
		record->registers[i] = i ? x[i] : pc;
	record->satp   = KHV_GUEST_CSR(vm, SATP);
	record->stvec  = KHV_GUEST_CSR(vm, STVEC);
	record->sepc   = KHV_GUEST_CSR(vm, SEPC);
	record->scause = KHV_GUEST_CSR(vm, SCAUSE);
	record->stval  = KHV_GUEST_CSR(vm, STVAL);
}

void khv_record(const struct khv_hart *self, const struct sbi_trap_regs *regs)
{
	const struct khv_guest *guest = self->runs;
	struct khv_hart_record *record =
		(struct khv_hart_record *)((u8 *)guest->page +
					   KHV_BLOCK_HARTS) +
		self->index;
	bool vm		       = khv_is_vm(guest) && misa_extension('H'),
	     witness	       = self->index == khv_peek(&guest->witness);
	const unsigned long *x = &regs->zero, *saved;
	u64 pc		       = regs->mepc;

	/* A sealed guest's registers are its secret. */
	if (guest->shut)
		return;
	if (vm && !sbi_regs_from_virt(regs) &&
	    (saved = saved_registers(self))) {
		x  = saved;
		pc = csr_read(CSR_SEPC);
	}
	khv_record_hart(record, vm, x, pc);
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
