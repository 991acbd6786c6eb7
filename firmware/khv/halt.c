/* SPDX-License-Identifier: BSD-2-Clause */
/*
 * A held hart: it shows the root its registers, waits, and takes them back.
 * Breakpoints and stepping are the root's business.
 */

#include <sbi/sbi_unpriv.h>

#include "opensbi.h"

#define SRET 0x10200073

static void save(struct khv_held_hart *held, bool vm,
		 const struct sbi_trap_regs *regs, bool broke)
{
	khv_record_hart(&held->record, vm, &regs->zero, regs->mepc);
	held->sstatus  = KHV_GUEST_CSR(vm, SSTATUS);
	held->sscratch = KHV_GUEST_CSR(vm, SSCRATCH);
	held->mode     = sbi_mstatus_prev_mode(regs->mstatus);
	held->broke    = broke;
	held->deliver = held->mute = false;
	if (misa_extension('D'))
		khv_save_floats(held->floats);
}

/* The hart's mode is not among these, so the root gives the guest nothing new. */
static void load(const struct khv_held_hart *held, struct sbi_trap_regs *regs)
{
	unsigned long *x = &regs->zero;

	regs->mepc = held->record.registers[0];
	for (u32 i = 1; i < 32; i++)
		x[i] = held->record.registers[i];
	if (misa_extension('D'))
		khv_load_floats(held->floats);
}

/* False if the guest stops first. Fences are served meanwhile. */
static bool await_release(struct khv_hart *self)
{
	u64 enabled = csr_read(CSR_MIE);
	bool runs;

	while ((runs = khv_serve(self)) &&
	       khv_acquire(&self->runs->held) & KHV_BIT(self->index))
		khv_sleep_until_kicked();
	csr_write(CSR_MIE, enabled);
	return runs;
}

/* Also has the hart see the breakpoints that the root has put in or taken out. */
static void catch_breaks(bool catch)
{
	if (catch)
		csr_clear(CSR_MEDELEG, KHV_BIT(CAUSE_BREAKPOINT));
	else
		csr_set(CSR_MEDELEG, KHV_BIT(CAUSE_BREAKPOINT));
	RISCV_FENCE_I;
}

/* Else a step would begin with the interrupts that came during the pause. */
static void mute(struct khv_hart *self, bool vm, bool on)
{
	if (on)
		self->muted = vm ? csr_swap(CSR_VSIE, 0) : csr_swap(CSR_SIE, 0);
	else if (vm)
		csr_set(CSR_VSIE, self->muted);
	else
		csr_set(CSR_SIE, self->muted);
	if (!on)
		self->muted = 0;
}

/* At the end of a trap. Returns false when the hart has to leave its guest. */
bool khv_halt(struct khv_hart *self, struct sbi_trap_context *context)
{
	struct khv_guest *guest	   = self->runs;
	struct sbi_trap_regs *regs = &context->regs;
	struct khv_held_hart *held =
		(struct khv_held_hart *)((u8 *)guest->page + KHV_BLOCK_HELD) +
		self->index;
	bool vm	   = khv_is_vm(guest) && misa_extension('H'),
	     broke = context->trap.cause == CAUSE_BREAKPOINT, muted = false;

	/* The hypervisor finishes first. Its way back into the guest traps. */
	if (vm && !sbi_regs_from_virt(regs)) {
		regs->mstatus |= MSTATUS_TSR;
		return true;
	}
	mute(self, vm, false);
	for (;; broke = false) {
		save(held, vm, regs, broke);
		if (!khv_stays(self))
			break;
		if (!await_release(self))
			return false;
		load(held, regs);
		if (broke && held->deliver)
			sbi_trap_redirect(regs, &context->trap);
		muted = held->mute;
	}
	/* Its debugger, or the end of that, brings the hart here again. */
	mute(self, vm, muted && khv_peek(&guest->catch_breaks));
	catch_breaks(khv_peek(&guest->catch_breaks));
	return true;
}

/* Does what the hypervisor's sret would have done ("Trap Return" under H). */
static bool enter_vm(struct sbi_trap_regs *regs)
{
	u64 status = regs->mstatus;
	struct sbi_trap_info fault;

	if (sbi_get_insn(regs->mepc, &fault) != SRET || fault.cause)
		return false;
	regs->mepc = csr_read(CSR_SEPC);
	regs->mstatus &=
		~(MSTATUS_TSR | MSTATUS_MPP | MSTATUS_SPP | MSTATUS_SIE);
	regs->mstatus |= MSTATUS_SPIE;
	if (status & MSTATUS_SPIE)
		regs->mstatus |= MSTATUS_SIE;
	if (status & MSTATUS_SPP)
		regs->mstatus |= PRV_S << MSTATUS_MPP_SHIFT;
	if (csr_read_clear(CSR_HSTATUS, HSTATUS_SPV) & HSTATUS_SPV)
		regs->mstatus |= MSTATUS_MPV;
	return true;
}

/* Handles the two traps that only a debugged guest takes. */
bool khv_debug_trap(struct khv_hart *self, struct sbi_trap_context *context)
{
	if (context->trap.cause != CAUSE_BREAKPOINT)
		return context->trap.cause == CAUSE_ILLEGAL_INSTRUCTION &&
		       context->regs.mstatus & MSTATUS_TSR &&
		       enter_vm(&context->regs);
	/* Without a debugger the instruction runs again, as whatever it is now. */
	if (!khv_hold_for_break(self))
		catch_breaks(false);
	return true;
}
