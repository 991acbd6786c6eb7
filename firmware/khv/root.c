/* SPDX-License-Identifier: BSD-2-Clause */
/*
 * The root's own harts, which sealed guests take something from: memory, calls,
 * and the reset.
 */

#include <sbi/sbi_ecall_interface.h>
#include <sbi/sbi_hsm.h>

#include "opensbi.h"

#define SU_READ_WRITE \
	(SBI_DOMAIN_MEMREGION_SU_READABLE | SBI_DOMAIN_MEMREGION_SU_WRITABLE)

static bool is_open(const struct sbi_domain_memregion *region)
{
	return (region->flags & SU_READ_WRITE) == SU_READ_WRITE;
}

/*
 * An open region needs no entry if it would fall through to the last one, which
 * opens everything.
 */
static bool needs_entry(const struct sbi_domain_memregion *region)
{
	const struct sbi_domain_memregion *other;

	if (!is_open(region) || region->order == __riscv_xlen)
		return true;
	sbi_domain_for_each_memregion(&root, other) {
		if (!is_open(other) && !((other->base ^ region->base) >>
					 (other->order % __riscv_xlen)))
			return true;
	}
	return false;
}

/*
 * A region that the platform wants locked can go before all others, and stay
 * there under every owner, if it opens nothing and has no exception inside it.
 */
static bool can_go_first(const struct sbi_domain_memregion *region, u8 access)
{
	const struct sbi_domain_memregion *other;

	sbi_domain_for_each_memregion(&root, other) {
		if (other->order < region->order &&
		    !((other->base ^ region->base) >> (region->order - 1) >> 1))
			return false;
	}
	return !access;
}

/*
 * Notes the entries that OpenSBI's regions need: the locked ones, and those to
 * put behind the entries that shut the root out. False if we cannot have both.
 */
bool khv_root_probe(struct sbi_scratch *scratch)
{
	u64 address_bits = KHV_BIT(sbi_hart_pmp_addrbits(scratch)) - 1;
	const struct sbi_domain_memregion *region;

	sbi_domain_for_each_memregion(&root, region) {
		u64 address =
			region->base >> 2 | (KHV_BIT(region->order - 3) - 1);
		u8 access =
			region->flags >> SBI_DOMAIN_MEMREGION_SU_ACCESS_SHIFT &
			KHV_PMP_RWX;

		if (region->order < MAX(3, sbi_hart_pmp_log2gran(scratch)))
			continue;
		if (region->flags & SBI_DOMAIN_MEMREGION_ENF_PERMISSIONS) {
			if (!can_go_first(region, access) || !khv.pmp_entries)
				return false;
			khv.pmp_entries--;
			khv_pmp_entry(&khv_locked, PMP_L | PMP_A_NAPOT,
				      address & address_bits);
		} else if (needs_entry(region)) {
			khv_pmp_entry(&khv.root_pmp, PMP_A_NAPOT | access,
				      address & address_bits);
		}
	}
	khv_pmp_merge(&khv.root_pmp);
	/*
	 * A hart that we do not keep track of could not be shut out, so then no
	 * seal fits.
	 */
	for (u32 index = 0; sbi_hartindex_valid(index); index++) {
		if (sbi_hartindex_to_hartid(index) >= KHV_MAX_HARTS)
			khv.root_pmp.count = KHV_PMP_PLAN + 1;
	}
	return !khv_locked.count || khv_root_plan_fits();
}

/*
 * The calling hart, if it is the root's and we have ever changed what the root
 * may reach.
 */
static struct khv_hart *root_hart(void)
{
	if (!khv_acquire(&khv.root_generation) ||
	    sbi_domain_thishart_ptr() != &root)
		return NULL;
	return &khv.harts[current_hartid()];
}

static void load(struct khv_hart *self)
{
	struct khv_pmp plan;
	u64 generation;

	khv_lock(&khv.lock);
	generation = khv.root_generation;
	khv_root_plan(&plan, false);
	khv_unlock(&khv.lock);
	/*
	 * A hart that cannot be shut out must not run the root. Nor does the
	 * guest start.
	 */
	if (!khv_pmp_load(&plan))
		sbi_hart_hang();
	/*
	 * Pairs with the acquire in is_behind: this hart's earlier stores, to
	 * devices too, are done.
	 */
	mb();
	khv_release(&self->root_generation, generation);
}

/* Returns whether the calling hart's PMP was out of date. */
bool khv_root_catch_up(void)
{
	struct khv_hart *self = root_hart();

	if (!self || self->root_generation == khv_peek(&khv.root_generation))
		return false;
	load(self);
	return true;
}

/* Passes on a ring of the doorbell that was meant for the calling hart. */
void khv_root_doorbell(void)
{
	struct khv_hart *self = &khv.harts[current_hartid() % KHV_MAX_HARTS];

	if (current_hartid() < KHV_MAX_HARTS && khv_peek(&self->rung) &&
	    __atomic_exchange_n(&self->rung, 0, __ATOMIC_SEQ_CST))
		khv_machine_raise_ipi();
}

bool khv_root_pmp(struct sbi_scratch *scratch)
{
	struct khv_hart *self;

	/*
	 * Pairs with the one in khv_machine_await_root_pmp, for a hart that
	 * starts or resumes.
	 */
	mb();
	self = root_hart();

	/*
	 * Smepmp's lockdown would shut M-mode out of guests' page tables and
	 * the control region, which it reads on every device access. Without
	 * it, such a hart has an ordinary PMP.
	 */
	if (!khv.problem)
		sbi_hart_update_extension(scratch, SBI_HART_EXT_SMEPMP, false);
	if (self)
		load(self);
	return self;
}

/*
 * A hart that is stopped or suspended comes back through one of the two
 * functions above.
 */
static bool is_behind(struct khv_hart *hart, u64 generation)
{
	int state;

	if (khv_peek(&hart->place) != KHV_HART_ROOT ||
	    khv_acquire(&hart->root_generation) >= generation)
		return false;
	state = __sbi_hsm_hart_get_state(hart->opensbis);
	return state != SBI_HSM_STATE_STOPPED &&
	       state != SBI_HSM_STATE_SUSPENDED;
}

void khv_machine_await_root_pmp(void)
{
	u64 generation = khv_acquire(&khv.root_generation);

	/*
	 * Pairs with those in khv_root_pmp and finish_trap: we see that a
	 * hart has left those states, or it sees the new generation. OpenSBI's
	 * compare-and-swap of the state is no full barrier.
	 */
	mb();
	khv_for_each_hart(hart) {
		for (u64 kicked = -1; is_behind(hart, generation);) {
			/*
			 * Again now and then: a hart that is starting drops its
			 * kicks.
			 */
			if (kicked != khv_machine_milliseconds())
				khv_machine_kick(hart);
			kicked = khv_machine_milliseconds();
		}
	}
}

bool khv_machine_is_roots(u64 base, u64 size)
{
	return sbi_domain_check_addr_range(&root, base, size, PRV_S,
					   SBI_DOMAIN_READ |
						   SBI_DOMAIN_WRITE) ||
	       sbi_domain_check_addr_range(&root, base, size, PRV_S,
					   SBI_DOMAIN_READ | SBI_DOMAIN_WRITE |
						   SBI_DOMAIN_MMIO);
}

/* Handles what a seal changes about a trap of the root. */
bool khv_root_trap(struct sbi_trap_context *context)
{
	struct sbi_trap_regs *regs = &context->regs;
	u64 cause		   = context->trap.cause;

	/*
	 * The memory may have been opened again since this hart last looked:
	 * try once more.
	 */
	if (khv_root_catch_up() &&
	    (cause == CAUSE_LOAD_ACCESS || cause == CAUSE_STORE_ACCESS))
		return true;
	if (cause != CAUSE_SUPERVISOR_ECALL || !khv_confined() ||
	    sbi_domain_thishart_ptr() != &root)
		return false;

	if (khv_peek(&khv.shut_guests) &&
	    (regs->a7 == SBI_EXT_SRST || regs->a7 == SBI_EXT_0_1_SHUTDOWN)) {
		sbi_ipi_send_halt(0, -1UL);
		sbi_hsm_hart_stop(sbi_scratch_thishart_ptr(), true);
	}
	if (khv_root_may_call(regs->a7, regs->a6, &regs->a0))
		return false;
	/* A probe that is not passed on finds nothing. */
	regs->mepc += 4;
	regs->a0 = regs->a7 == SBI_EXT_BASE ? 0 : KHV_NOT_SUPPORTED;
	regs->a1 = 0;
	return true;
}
