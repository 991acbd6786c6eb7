/* SPDX-License-Identifier: BSD-2-Clause */
/* A guest's traps into the firmware. */

#include <sbi/sbi_console.h>
#include <sbi/sbi_ecall_interface.h>

#include "opensbi.h"
#include "quick.h"

/* The calling hart, if it runs a guest. */
static struct khv_hart *guest_hart(void)
{
	u64 id = current_hartid();

	return id < KHV_MAX_HARTS && khv.harts[id].entered ? &khv.harts[id]
							   : NULL;
}

bool khv_confined(void)
{
	return guest_hart() || (khv.can_seal && !khv.problem);
}

static void __noreturn leave(struct khv_hart *self,
			     const struct sbi_trap_regs *regs)
{
	khv_record(self, regs);
	self->entered = false;
	/*
	 * Pairs with HSM_STATUS's acquire, and with the next holder of
	 * khv.lock: all that the guest did here, to its devices too, is done
	 * before anyone sees that the hart has left.
	 */
	mb();
	khv_hart_leave(self);
	khv_park(self);
}

static bool call(struct khv_hart *self, struct sbi_trap_regs *regs)
{
	struct khv_result result;

	switch (khv_guest_call(self, regs->a7, regs->a6, &regs->a0, &result)) {
	case KHV_FOR_OPENSBI:
		return false;
	case KHV_HART_STOPS:
		leave(self, regs);
	case KHV_ANSWERED:
		break;
	}
	regs->mepc += 4;
	regs->a0 = result.error;
	/* The legacy calls return one register. */
	if (regs->a7 >= SBI_EXT_BASE)
		regs->a1 = result.value;
	return true;
}

/*
 * The root makes this call for every interrupt of a daemon, so it is answered
 * before OpenSBI searches its list of extensions.
 */
static bool inject_for_root(struct sbi_trap_context *context)
{
	struct sbi_trap_regs *regs = &context->regs;
	struct khv_result result;

	if (context->trap.cause != CAUSE_SUPERVISOR_ECALL ||
	    regs->a7 != KHV_SBI_EXTENSION || regs->a6 != KHV_SBI_GUEST_INJECT ||
	    sbi_domain_thishart_ptr() != &root)
		return false;
	result = khv_root_call(regs->a6, &regs->a0);
	regs->mepc += 4;
	regs->a0 = result.error;
	regs->a1 = result.value;
	return true;
}

static bool is_at_trap_handler(const struct sbi_trap_regs *regs)
{
	return !sbi_regs_from_virt(regs) &&
	       sbi_mstatus_prev_mode(regs->mstatus) == PRV_S &&
	       regs->mepc == (csr_read(CSR_STVEC) & ~3UL);
}

/* The guest cannot fetch its own trap handler, and would fault for ever. */
static void crash(struct khv_hart *self)
{
	char line[128];
	int size = sbi_snprintf(
		line, sizeof(line),
		"\nkhv: hart %u has no trap handler: scause 0x%lx, sepc 0x%lx, stval 0x%lx\n",
		self->index, csr_read(CSR_SCAUSE), csr_read(CSR_SEPC),
		csr_read(CSR_STVAL));

	/* The addresses are a sealed guest's secret. */
	if (self->runs->shut)
		size = sbi_snprintf(line, sizeof(line),
				    "\nkhv: hart %u has no trap handler\n",
				    self->index);
	khv_log(self->runs, line, MIN((u64)size, sizeof(line) - 1));
	khv_guest_end(self, KHV_STOP_CRASH);
}

bool __attribute__((flatten)) khv_trap(struct sbi_trap_context *context)
{
	struct khv_hart *self	   = guest_hart();
	struct sbi_trap_regs *regs = &context->regs;
	struct sbi_trap_info *trap = &context->trap;
	bool load_or_store	   = trap->cause == CAUSE_LOAD_ACCESS ||
			     trap->cause == CAUSE_STORE_ACCESS;

	if (sbi_mstatus_prev_mode(regs->mstatus) == PRV_M)
		return false;
	if (!self)
		return inject_for_root(context) || khv_root_trap(context);

	if (trap->cause == CAUSE_SUPERVISOR_ECALL)
		return call(self, regs);
	if (khv_debug_trap(self, context))
		return true;

	khv_count(&self->runs->page->emulations);
	if (load_or_store) {
		sbi_trap_redirect(regs, trap);
		return true;
	}
	if (trap->cause == CAUSE_FETCH_ACCESS && is_at_trap_handler(regs)) {
		crash(self);
		return true;
	}
	return false;
}

static bool __attribute__((noinline)) finish_trap(
	struct khv_hart *self, struct sbi_trap_context *context)
{
	/*
	 * Clear the kick before looking at why it came; pairs with the fence in
	 * sbi_ipi_raw_send. After a suspend, it pairs with the one in
	 * khv_machine_await_root_pmp.
	 */
	if (context->trap.cause & MCAUSE_IRQ_MASK ||
	    context->regs.a7 == SBI_EXT_HSM)
		mb();
	if (!self) {
		khv_root_catch_up();
		khv_root_doorbell();
		return false;
	}
	if (!khv_serve(self))
		leave(self, &context->regs);
	if (khv_peek(&self->events) & KHV_EVENT_HOLD &&
	    !khv_halt(self, context))
		leave(self, &context->regs);
	if (self->minds_alarm || self->minds_watchdog)
		khv_set_timer(self);
	return true;
}

/* Most of a guest's traps leave nothing to do, and then this saves no register. */
bool khv_trap_exit(struct sbi_trap_context *context)
{
	struct khv_hart *self = guest_hart();

	if (self && !(context->trap.cause & MCAUSE_IRQ_MASK) &&
	    context->regs.a7 != SBI_EXT_HSM && !khv_peek(&self->events) &&
	    !self->retime)
		return true;
	return finish_trap(self, context);
}

/*
 * The three ways in from quick.S. They have no frame of OpenSBI's, so they leave
 * to a whole trap what needs one.
 */

_Static_assert(QUICK_EXTENSION == KHV_SBI_EXTENSION &&
		       QUICK_FUNCTIONS == KHV_SBI_IO_READ &&
		       QUICK_FUNCTIONS + 1 == KHV_SBI_IO_WRITE,
	       "quick.h is behind");

static struct khv_hart *this_hart(void)
{
	struct khv_hart *self = &khv.harts[csr_read(CSR_MHARTID)];

	/* Or the compiler would work the address out again for each field. */
	asm("" : "+r"(self));
	return self;
}

/* False if the whole trap is to follow at once. */
bool __attribute__((flatten)) khv_quick_interrupt(u64 cause)
{
	struct khv_hart *self = this_hart();

	if (cause == (MCAUSE_IRQ_MASK | IRQ_M_SOFT))
		sbi_ipi_process();
	else if (sbi_irqchip_process())
		return false;
	/* As in finish_trap. */
	mb();
	return khv_serve(self) && !khv_peek(&self->events) && !self->retime;
}

struct khv_result __attribute__((flatten)) khv_quick_call(u64 offset, u64 width,
							  u64 written,
							  bool write)
{
	struct khv_hart *self = this_hart();
	u32 value	      = written;
	bool done = khv_window_access(self, offset, width, write, &value);

	/* An event from another hart has a kick of its own. */
	if (self->retime)
		khv_machine_kick(self);
	if (done)
		return (struct khv_result){ 0, write ? 0 : value };
	khv_count(&self->runs->page->calls);
	return (struct khv_result){ KHV_INVALID_ADDRESS, 0 };
}

/*
 * A load or store that PMP denied. regs holds x1 to x31. False if it is no
 * device access, and the whole trap is to follow at once.
 */
bool __attribute__((flatten)) khv_quick_fault(u64 *regs, u64 tinst)
{
	struct khv_hart *self = this_hart();
	u64 pc		      = csr_read(CSR_MEPC);

	/*
	 * An address of the guest's own virtual machines is not ours to
	 * translate.
	 */
	if (csr_read(CSR_MSTATUS) & (MSTATUS_GVA | MSTATUS_MPV) ||
	    !khv_window_fault(self, regs, &pc, csr_read(CSR_SATP),
			      csr_read(CSR_MTVAL), tinst))
		return false;
	csr_write(CSR_MEPC, pc);
	/* As in khv_quick_call. */
	if (self->retime)
		khv_machine_kick(self);
	return true;
}
