/* SPDX-License-Identifier: BSD-2-Clause */
/*
 * Where a lent hart waits between owners.
 *
 * For as long as it is lent, OpenSBI sees it as started and as part of no
 * domain. The root's IPIs, fences and start calls then pass it by, and guests'
 * starts and stops never enter OpenSBI.
 */

#include <sbi/sbi_ecall_interface.h>
#include <sbi/sbi_hsm.h>
#include <sbi/sbi_init.h>

#include "opensbi.h"

/*
 * The start address that marks a lent hart. The root cannot give one inside the
 * firmware.
 */
#define LENT ((unsigned long)khv_park)

u64 khv_machine_lend(struct khv_hart *hart)
{
	u32 id = khv_hart_id(hart);

	/*
	 * Known only of a hart that has run the root, which one without S-mode
	 * never has.
	 */
	if (sbi_hart_pmp_count(sbi_hartid_to_scratch(id)) < khv.pmp_entries)
		return KHV_REFUSED_HART_UNUSABLE;
	if (sbi_hsm_hart_start(sbi_scratch_thishart_ptr(), NULL, id, LENT,
			       PRV_S, 0))
		return KHV_REFUSED_HART_IN_USE;
	return 0;
}

/*
 * The hart does this itself: its warm start hangs if it finds itself outside
 * the domain.
 */
static void set_in_root_domain(bool member)
{
	static u32 lent;
	static bool could_suspend;

	spin_lock(&root.assigned_harts_lock);
	if (member)
		sbi_hartmask_set_hartindex(current_hartindex(),
					   &root.assigned_harts);
	else
		sbi_hartmask_clear_hartindex(current_hartindex(),
					     &root.assigned_harts);
	/*
	 * A system suspend checks only that the domain's own harts are stopped.
	 */
	if (!lent)
		could_suspend = root.system_suspend_allowed;
	lent += member ? -1 : 1;
	root.system_suspend_allowed = could_suspend && !lent;
	spin_unlock(&root.assigned_harts_lock);
}

void khv_hart_started(unsigned long next_addr)
{
	if (next_addr != LENT)
		return;
	set_in_root_domain(false);
	khv_park(&khv.harts[current_hartid()]);
}

static void __noreturn return_to_root(struct sbi_scratch *scratch)
{
	static const struct khv_pmp nothing;

	khv_scrub();
	/*
	 * OpenSBI's warm start leaves alone the entries that the root does not
	 * need.
	 */
	khv_pmp_load(&nothing);
	sbi_hsm_hart_stop(scratch, false);
	set_in_root_domain(true);
	sbi_exit(scratch);
}

/* Returns only if the guest cannot be fenced in, or is already stopping. */
static void run_guest(struct khv_hart *self, struct sbi_scratch *scratch)
{
	static const char unfenced[] =
		"khv: this hart's PMP does not take the guest's ranges\n";
	struct khv_pmp plan;

	if (self->runs->shut && !self->runs->measured)
		khv_measure(self);
	khv_scrub();
	khv_routes_renew(self);
	khv_guest_plan(self->runs, &plan);
	khv_mirror_plan(self->runs, &plan);
	if (!khv_pmp_load(&plan)) {
		khv_log(self->runs, unfenced, sizeof(unfenced) - 1);
		khv_guest_end(self, KHV_STOP_CRASH);
	}
	/*
	 * Invalidating a cache block could bring back what was there before the
	 * scrub.
	 */
	if (sbi_hart_has_extension(scratch, SBI_HART_EXT_ZICBOM) &&
	    sbi_hart_priv_version(scratch) >= SBI_HART_PRIV_VER_1_12)
		csr_clear(CSR_MENVCFG, (ENVCFG_CBIE_INV ^ ENVCFG_CBIE_FLUSH)
					       << ENVCFG_CBIE_SHIFT);
	if (!khv_serve(self))
		return;

	/* The root's warm start puts OpenSBI's own back. */
	if (misa_extension('H'))
		csr_write(CSR_MTVEC, khv_quick_trap_hyp);
	else if (khv_time_register)
		csr_write(CSR_MTVEC, khv_quick_trap_time);
	else
		csr_write(CSR_MTVEC, khv_quick_trap);
	csr_write(CSR_MIE, MIP_MSIP | khv_irqchip_enables(self->runs));
	/*
	 * Only the end of a trap sets the timer or holds the hart. So one comes
	 * before the guest's first instruction.
	 */
	if (self->retime || khv_peek(&self->events) & KHV_EVENT_HOLD) {
		khv_machine_kick(self);
		wfi();
	}
	csr_clear(CSR_MSTATUS, MSTATUS_MPP | MSTATUS_MPIE | MSTATUS_MPV);
	csr_set(CSR_MSTATUS, PRV_S << MSTATUS_MPP_SHIFT);
	csr_write(CSR_MEPC, self->entry);
	self->entered = true;
	khv_enter(self->index, self->argument);
}

void khv_sleep_until_kicked(void)
{
	csr_write(CSR_MIE, MIP_MSIP | MIP_MEIP);
	wfi();
	/*
	 * A kick is a software interrupt, or an external one where IPIs go
	 * through an IMSIC.
	 */
	if (csr_read(CSR_MIP) & MIP_MSIP)
		sbi_ipi_process();
	if (csr_read(CSR_MIP) & MIP_MEIP)
		sbi_irqchip_process();
	/*
	 * Clear the kick before looking at why it came; pairs with the fence in
	 * sbi_ipi_raw_send.
	 */
	mb();
}

/*
 * May be called inside a trap, whose frames are abandoned: the next trap starts
 * a fresh stack.
 */
void __noreturn khv_park(struct khv_hart *self)
{
	struct sbi_scratch *scratch = sbi_scratch_thishart_ptr();
	u32 place;

	sbi_trap_set_context(scratch, NULL);
	for (;;) {
		khv_lock(&khv.lock);
		place = self->place;
		khv_unlock(&khv.lock);

		if (place == KHV_HART_ROOT)
			return_to_root(scratch);
		if (place == KHV_HART_PARKED) {
			khv_sleep_until_kicked();
		} else {
			run_guest(self, scratch);
			khv_hart_leave(self);
		}
	}
}
