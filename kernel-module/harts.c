// SPDX-License-Identifier: GPL-2.0
/*
 * Moving harts between the root, the pool and guests' reservations. The
 * firmware has the truth.
 */

#include "khv.h"

#include <linux/cpu.h>
#include <linux/cpuhotplug.h>
#include <linux/iopoll.h>

#define for_each_hart_in(hart, mask)                                          \
	for (u64 rest = (mask), hart; rest && (hart = fls64(rest) - 1, true); \
	     rest &= ~BIT_ULL(hart))

/* Linux does not export its map from hart IDs to CPUs. */
static int cpu_of[KHV_MAX_HARTS];
static struct cpumask lent_cpus;
static enum cpuhp_state veto_state;

static struct khv_hart_info hart_info(u32 hart)
{
	u64 word = khv_sbi(KHV_SBI_HART_STATE, hart, 0, 0).value;
	struct khv_hart_info info = { word & 0xff, word >> 8 & 0xff,
				      word >> 16 & 0xff, cpu_of[hart] };

	if (info.place == KHV_HART_ROOT && info.cpu < 0)
		info.place = KHV_HART_UNUSABLE;
	return info;
}

/* The CPU's hart, or -1 if the firmware keeps no track of that. */
int khv_hart_of(unsigned int cpu)
{
	int hart = KHV_MAX_HARTS - 1;

	while (hart >= 0 && cpu_of[hart] != cpu)
		hart--;
	return hart;
}

int khv_harts_list(struct khv_harts *list)
{
	for (u32 hart = 0; hart < KHV_MAX_HARTS; hart++)
		list->harts[hart] = hart_info(hart);
	return 0;
}

/*
 * Where the harts are, as one guest sees it. A running guest can change this at
 * any time.
 */
struct census {
	u64 reserved, running; /* of that guest */
	u64 spare;
	u64 online, offline; /* the root's */
};

static struct census census(u32 guest)
{
	struct census all = {};

	for (u32 hart = 0; hart < KHV_MAX_HARTS; hart++) {
		struct khv_hart_info info;

		if (cpu_of[hart] < 0)
			continue;
		info = hart_info(hart);
		if (guest && info.reserved_for == guest)
			all.reserved |= BIT_ULL(hart);
		if (guest && info.runs == guest)
			all.running |= BIT_ULL(hart);
		if (info.place == KHV_HART_PARKED && !info.reserved_for)
			all.spare |= BIT_ULL(hart);
		if (info.place == KHV_HART_ROOT && cpu_online(info.cpu))
			all.online |= BIT_ULL(hart);
		else if (info.place == KHV_HART_ROOT)
			all.offline |= BIT_ULL(hart);
	}
	return all;
}

void khv_harts_of(u32 guest, u64 *reserved, u64 *running)
{
	struct census all = census(guest);

	*reserved = all.reserved;
	*running = all.running;
}

static bool has_stopped(u32 hart)
{
	struct sbiret ret = sbi_ecall(SBI_EXT_HSM, SBI_EXT_HSM_HART_STATUS,
				      hart, 0, 0, 0, 0, 0);

	return !ret.error && ret.value == SBI_HSM_STATE_STOPPED;
}

/*
 * Both remove_cpu and the firmware return while the hart is still on its way.
 */
static int await_stop(u32 hart)
{
	bool stopped;

	return read_poll_timeout(has_stopped, stopped, stopped, 50,
				 10 * USEC_PER_SEC, false, hart);
}

static int online(u32 hart)
{
	int err = await_stop(hart);

	cpumask_clear_cpu(cpu_of[hart], &lent_cpus);
	if (err)
		return err;
	return min(add_cpu(cpu_of[hart]), 0);
}

static int lend(u32 hart, u32 to, struct khv_refusal *refusal)
{
	int cpu = cpu_of[hart], err;
	bool was_online = cpu_online(cpu);

	if (was_online && num_online_cpus() == 1)
		return khv_refuse(refusal, KHV_REFUSED_HART_LAST, hart);
	cpumask_set_cpu(cpu, &lent_cpus);
	if (remove_cpu(cpu) < 0 || await_stop(hart))
		err = khv_refuse(refusal, KHV_REFUSED_HART_HOTPLUG, hart);
	else
		err = khv_ask(refusal, hart, KHV_SBI_HART_MOVE, hart,
			      KHV_KEEPER_ROOT, to);
	if (err) {
		cpumask_clear_cpu(cpu, &lent_cpus);
		if (was_online)
			add_cpu(cpu);
	}
	/*
	 * The firmware knows a hart's PMP only once it has run, and with
	 * maxcpus= this one may never have.
	 */
	if (err && !was_online &&
	    refusal->reason == KHV_REFUSED_HART_UNUSABLE && !add_cpu(cpu))
		return lend(hart, to, refusal);
	return err;
}

static int move(u32 hart, u32 from, u32 to, struct khv_refusal *refusal)
{
	int err;

	if (from == KHV_KEEPER_ROOT)
		return lend(hart, to, refusal);
	err = khv_ask(refusal, hart, KHV_SBI_HART_MOVE, hart, from, to);
	/*
	 * The hart is the root's again either way, and can be onlined by hand.
	 */
	if (!err && to == KHV_KEEPER_ROOT && online(hart))
		pr_warn("hart %u is back, but CPU %d did not come online\n",
			hart, cpu_of[hart]);
	return err;
}

/*
 * Moves up to *wanted of the candidates, highest first. Counts *wanted down,
 * and tells which.
 */
static u64 move_some(u64 candidates, u32 from, u32 to, u32 *wanted,
		     struct khv_refusal *refusal)
{
	u64 moved = 0;

	for_each_hart_in(hart, candidates) {
		if (*wanted && !move(hart, from, to, refusal)) {
			moved |= BIT_ULL(hart);
			--*wanted;
		}
	}
	return moved;
}

static void move_all(u64 harts, u32 from, u32 to)
{
	struct khv_refusal ignored;
	u32 all = KHV_MAX_HARTS;

	move_some(harts, from, to, &all, &ignored);
}

static u32 root_can_lend(const struct census *all)
{
	return hweight64(all->offline) +
	       min_t(u32, hweight64(all->online), num_online_cpus() - 1);
}

static u64 take_from_root(const struct census *all, u32 to, u32 *wanted,
			  struct khv_refusal *refusal)
{
	u64 taken =
		move_some(all->offline, KHV_KEEPER_ROOT, to, wanted, refusal);

	return taken |
	       move_some(all->online, KHV_KEEPER_ROOT, to, wanted, refusal);
}

/*
 * What is left of a refusal when some harts failed to move, and others may have
 * made up for them.
 */
static int outcome(u32 missing, struct khv_refusal *refusal)
{
	if (missing)
		return khv_refuse(refusal, refusal->reason, refusal->detail);
	*refusal = (struct khv_refusal){};
	return 0;
}

int khv_harts_set_pool(struct khv_set_pool *request)
{
	struct khv_refusal *refusal = &request->refusal;
	struct census all = census(0);
	u32 spare = hweight64(all.spare), wanted;
	u64 moved;

	if (request->spare <= spare) {
		/*
		 * A hart that a guest takes meanwhile is not spare any more
		 * either.
		 */
		wanted = spare - request->spare;
		move_some(all.spare, KHV_KEEPER_POOL, KHV_KEEPER_ROOT, &wanted,
			  refusal);
		return outcome(0, refusal);
	}
	if (request->spare > spare + root_can_lend(&all))
		return khv_refuse(refusal, KHV_REFUSED_NO_HARTS,
				  spare + root_can_lend(&all));
	wanted = request->spare - spare;
	moved = take_from_root(&all, KHV_KEEPER_POOL, &wanted, refusal);
	if (wanted)
		move_all(moved, KHV_KEEPER_POOL, KHV_KEEPER_ROOT);
	return outcome(wanted, refusal);
}

static int check_named(const struct census *all, u64 ids,
		       struct khv_refusal *refusal)
{
	for_each_hart_in(hart,
			 ids & ~(all->spare | all->online | all->offline)) {
		bool lent = cpu_of[hart] >= 0 &&
			    hart_info(hart).place > KHV_HART_ROOT;

		return khv_refuse(refusal,
				  lent ? KHV_REFUSED_HART_IN_USE :
					 KHV_REFUSED_HART_UNUSABLE,
				  hart);
	}
	if (hweight64(ids & all->online) >= num_online_cpus())
		return khv_refuse(refusal, KHV_REFUSED_HART_LAST,
				  __ffs64(ids & all->online));
	return 0;
}

/*
 * Brings the guest's reservation up to count: exactly these IDs, if any are
 * given.
 */
int khv_harts_reserve(struct khv_guest *guest, u32 count, u64 ids,
		      struct khv_refusal *refusal)
{
	u32 number = guest->number, wanted, available;
	struct census all = census(number);
	u64 borrowed = all.running & ~all.reserved, from_pool, from_root;
	int err = check_named(&all, ids, refusal);

	if (err || count <= hweight64(all.reserved))
		return err;
	if (ids) {
		all.spare &= ids;
		all.online &= ids;
		all.offline &= ids;
	}
	available = hweight64(all.reserved | borrowed | all.spare) +
		    root_can_lend(&all);
	if (count > available)
		return khv_refuse(refusal, KHV_REFUSED_NO_HARTS, available);

	wanted = count - hweight64(all.reserved);
	from_pool =
		move_some(borrowed, KHV_KEEPER_POOL, number, &wanted, refusal);
	from_pool |=
		move_some(all.spare, KHV_KEEPER_POOL, number, &wanted, refusal);
	from_root = take_from_root(&all, number, &wanted, refusal);
	guest->records->from_root += hweight64(from_root);
	guest->records->root_ids |= from_root;
	if (wanted)
		khv_harts_release(guest,
				  count - wanted -
					  hweight64(from_pool | from_root));
	return outcome(wanted, refusal);
}

/* Hands a guest's debt to other guests that have any of these harts. */
static void pass_debt_on(struct khv_guest *guest, u64 ids)
{
	u32 *debt = &guest->records->from_root;

	khv_for_each_guest(heir) {
		struct census all;
		u64 held;
		u32 room;

		if (!*debt || heir == guest || heir->destroyed)
			continue;
		all = census(heir->number);
		held = all.reserved | all.running;
		room = hweight64(held & ids);
		for (; room && *debt &&
		       heir->records->from_root < hweight64(held);
		     room--) {
			heir->records->from_root++;
			--*debt;
		}
		heir->records->root_ids |= held & guest->records->root_ids;
	}
}

/*
 * A hart that was running when its guest released it went to the pool, although
 * the root is owed it. At the guest's end the pool pays. If another guest has
 * taken the hart meanwhile, that guest takes over the debt, and pays it at its
 * own end.
 */
static void settle_debt(struct khv_guest *guest)
{
	u32 *debt = &guest->records->from_root;
	struct khv_refusal ignored;

	move_some(census(0).spare, KHV_KEEPER_POOL, KHV_KEEPER_ROOT, debt,
		  &ignored);
	pass_debt_on(guest, guest->records->root_ids);
	/* Reservations move between harts, so it may be another by now. */
	pass_debt_on(guest, U64_MAX);
	/* A guest may have let go of a borrowed hart between the two looks. */
	move_some(census(0).spare, KHV_KEEPER_POOL, KHV_KEEPER_ROOT, debt,
		  &ignored);
}

/*
 * Brings the reservation down to keep. The root gets back as many as it gave,
 * the pool the rest.
 */
void khv_harts_release(struct khv_guest *guest, u32 keep)
{
	struct khv_records *records = guest->records;
	u32 number = guest->number;
	struct khv_refusal ignored;

	/*
	 * A running guest can pass a reservation on to another hart under us;
	 * then look again.
	 */
	for (int tries = 0; tries < 2 * KHV_MAX_HARTS; tries++) {
		struct census all = census(number);
		u64 idle = all.reserved & ~all.running;
		u32 hart;

		if (hweight64(all.reserved) <= keep)
			break;
		if (idle & records->root_ids)
			hart = __ffs64(idle & records->root_ids);
		else if (idle)
			hart = __ffs64(idle);
		else
			hart = __ffs64(all.reserved);
		if (!idle || !records->from_root)
			move(hart, number, KHV_KEEPER_POOL, &ignored);
		else if (!move(hart, number, KHV_KEEPER_ROOT, &ignored))
			records->from_root--;
	}
	if (!keep)
		settle_debt(guest);
}

static int veto_lent(unsigned int cpu)
{
	return cpumask_test_cpu(cpu, &lent_cpus) ? -EBUSY : 0;
}

int khv_harts_init(void)
{
	int cpu, state;

	memset(cpu_of, -1, sizeof(cpu_of));
	for_each_possible_cpu(cpu) {
		struct device_node *node __free(device_node) =
			of_get_cpu_node(cpu, NULL);
		const __be32 *reg =
			node ? of_get_property(node, "reg", NULL) : NULL;
		u64 hart = reg ? of_read_number(reg, of_n_addr_cells(node)) :
				 KHV_MAX_HARTS;

		if (hart >= KHV_MAX_HARTS)
			continue;
		cpu_of[hart] = cpu;
		if (hart_info(hart).place > KHV_HART_ROOT)
			cpumask_set_cpu(cpu, &lent_cpus);
	}
	state = cpuhp_setup_state_nocalls(CPUHP_BP_PREPARE_DYN, "khv:lent",
					  veto_lent, NULL);
	veto_state = state;
	return min(state, 0);
}

void khv_harts_exit(void)
{
	cpuhp_remove_state_nocalls(veto_state);
}
