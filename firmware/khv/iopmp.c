/* SPDX-License-Identifier: BSD-2-Clause */
/*
 * An IOPMP, by the specification's draft 0.8.2: it is to devices what PMP is to
 * harts.
 *
 * Memory domains 0 and 1 take turns to hold the root's own PMP plan, so that
 * its devices change from one whole plan to the next. Each later domain holds
 * one guest's memory.
 */

#include "machine.h"

#define HWCFG0	    0x08
#define HWCFG1	    0x0c
#define HWCFG2	    0x10
#define HWCFG3	    0x14
#define ENTRYOFFSET 0x2c
#define MDLCK	    0x40
#define MDCFGLCK    0x48
#define ENTRYLCK    0x4c
#define ERR_INFO    0x64
#define ERR_REQADDR 0x68
#define ERR_REQID   0x70
#define MDCFG(m)    (0x800 + 4 * (m))
#define SRCMD_EN(s) (0x1000 + 32 * (s))

enum {
	ENABLE	   = 1,
	HAS_HWCFG2 = 2,
	HAS_HWCFG3 = 4,
	NO_ERR_REC = 1 << 23,
	ADDRH	   = 1 << 30
};
#define HAS_TOR (1u << 31)
/*
 * Non-priority entries, and secondary permissions, would change what our
 * entries mean.
 */
#define HWCFG2_UNKNOWN (1 << 17 | 1 << 29)
#define HWCFG3_FORMATS 0xf

#define FIRST_GUEST_DOMAIN 2
#define MOST_DOMAINS	   31
#define IN_DOMAIN(m)	   (2u << (m))

static u64 base, entries;
static u32 features, requesters, domains, root_domain;
static struct khv_guest *owners[MOST_DOMAINS];

static u32 get(u64 offset)
{
	return khv_machine_read(base + offset);
}

static void put(u64 offset, u32 value)
{
	khv_machine_write(base + offset, value);
}

/*
 * An address, shifted right by 2, in a register and the optional one after it.
 */
static u64 get_address(u64 offset)
{
	return get(offset) |
	       (features & ADDRH ? (u64)get(offset + 4) << 32 : 0);
}

static u32 first_entry(u32 domain)
{
	return domain < FIRST_GUEST_DOMAIN
		       ? domain * khv.pmp_entries
		       : FIRST_GUEST_DOMAIN * khv.pmp_entries +
				 2 * (domain - FIRST_GUEST_DOMAIN);
}

/*
 * No requester may be in the domain meanwhile. Entries are encoded as PMP's
 * are.
 */
static void fill(u32 domain, const struct khv_pmp *plan)
{
	for (u32 i = 0; i < first_entry(domain + 1) - first_entry(domain);
	     i++) {
		u64 entry   = entries + 16 * (first_entry(domain) + i);
		u64 address = i < plan->count ? plan->address[i] : 0;

		put(entry, address);
		if (features & ADDRH)
			put(entry + 4, address >> 32);
		put(entry + 8, i < plan->count ? plan->config[i] : 0);
	}
}

static void move_all(u32 from, u32 to)
{
	for (u32 id = 0; id < requesters; id++) {
		if (get(SRCMD_EN(id)) == from)
			put(SRCMD_EN(id), to);
	}
}

void khv_iopmp_follow_root(void)
{
	struct khv_pmp plan;

	if (!domains)
		return;
	khv_root_plan(&plan, false);
	fill(!root_domain, &plan);
	move_all(IN_DOMAIN(root_domain), IN_DOMAIN(!root_domain));
	root_domain = !root_domain;
}

static struct khv_guest *owner_of(u32 id)
{
	u32 bits = id < requesters ? get(SRCMD_EN(id)) >> 1 : 0;

	return bits ? owners[khv_lowest(bits)] : NULL;
}

/*
 * The guest's first requester from this ID on, or -1. They do not change while
 * it runs.
 */
u32 khv_iopmp_next(const struct khv_guest *guest, u32 id)
{
	while (domains && id < requesters && owner_of(id) != guest)
		id++;
	return domains && id < requesters ? id : -1u;
}

/*
 * With no guest, the requester goes back to the root, from the nowhere in which
 * a destroy left it.
 */
u64 khv_iopmp_give(struct khv_guest *guest, u64 id)
{
	u32 domain	    = root_domain;
	struct khv_pmp plan = { 0 };

	/*
	 * An IOPMP does not translate, so it cannot tell a cluster's guests
	 * apart.
	 */
	if (!domains || id >= requesters ||
	    (guest && (khv_is_vm(guest) || guest->partition->count != 1)))
		return KHV_REFUSED_NO_FENCE;
	if (owner_of(id) && owner_of(id) != guest)
		return KHV_REFUSED_DEVICE_OWNED;
	if (guest) {
		domain = 0;
		for (u32 each = FIRST_GUEST_DOMAIN; each < domains; each++) {
			if (owners[each] == guest || (!owners[each] && !domain))
				domain = each;
		}
		if (!domain)
			return KHV_REFUSED_FENCE_FULL;
		if (!owners[domain]) {
			khv_pmp_add(&plan, guest->partition, KHV_PMP_RW);
			fill(domain, &plan);
			owners[domain] = guest;
		}
	}
	put(SRCMD_EN(id), IN_DOMAIN(domain));
	return 0;
}

/*
 * The guest's devices may still be running what it told them, so they now reach
 * nothing.
 */
void khv_iopmp_release(struct khv_guest *guest)
{
	for (u32 domain = FIRST_GUEST_DOMAIN; domain < domains; domain++) {
		if (owners[domain] == guest) {
			move_all(IN_DOMAIN(domain), 0);
			owners[domain] = NULL;
		}
	}
}

/* The record holds the first violation since it was cleared. */
void khv_iopmp_collect(void)
{
	struct khv_guest *guest;

	if (!domains || features & NO_ERR_REC || !(get(ERR_INFO) & 1))
		return;
	guest = owner_of(get(ERR_REQID) & 0xffff);
	if (guest) {
		guest->page->dma_fault_address = get_address(ERR_REQADDR) << 2;
		guest->page->dma_faults++;
	}
	put(ERR_INFO, 1);
}

static bool is_usable(u32 entry_count)
{
	/*
	 * The entries can lie anywhere, even before the other registers. The
	 * root must reach none.
	 */
	if (!khv_partition_contains(&khv.iopmp, base + entries,
				    16 * entry_count) ||
	    !khv_partition_contains(&khv.iopmp, base, SRCMD_EN(requesters)))
		return false;
	if (!(features & HAS_TOR) ||
	    (features & HAS_HWCFG2 && get(HWCFG2) & HWCFG2_UNKNOWN) ||
	    (features & HAS_HWCFG3 && get(HWCFG3) & HWCFG3_FORMATS) ||
	    (get(MDLCK) | get(MDCFGLCK) | get(ENTRYLCK)) >> 1)
		return false;
	for (u32 id = 0; id < requesters; id++) {
		if (get(SRCMD_EN(id)) & 1)
			return false;
	}
	/* High bits of addresses may be missing, or hardwired. */
	for (u32 i = 0; i < khv.pool.count; i++) {
		u64 end = (khv.pool.ranges[i].base + khv.pool.ranges[i].size) >>
			  2;

		fill(0, &(struct khv_pmp){ .count = 1, .address = { end } });
		if (get_address(entries) != end)
			return false;
	}
	return true;
}

/*
 * At boot. Returns whether it is ours from now on. khv.iopmp says where it is.
 */
bool khv_iopmp_start(void)
{
	u32 all_domains, usable = 0;

	base	    = khv.iopmp.ranges[0].base;
	features    = get(HWCFG0);
	requesters  = get(HWCFG1) & 0xffff;
	entries	    = (int)get(ENTRYOFFSET);
	all_domains = features >> 24 & 63;
	while (usable < all_domains && usable < MOST_DOMAINS &&
	       first_entry(usable + 1) <= get(HWCFG1) >> 16)
		usable++;
	if (usable <= FIRST_GUEST_DOMAIN || !is_usable(first_entry(usable)))
		return false;

	domains = usable;
	for (u32 domain = 0; domain < all_domains; domain++)
		put(MDCFG(domain),
		    first_entry(domain < domains ? domain + 1 : domains));
	for (u32 id = 0; id < requesters; id++) {
		put(SRCMD_EN(id), IN_DOMAIN(root_domain));
		if (all_domains > MOST_DOMAINS)
			put(SRCMD_EN(id) + 4, 0);
	}
	khv_iopmp_follow_root();
	put(HWCFG0, ENABLE);
	return true;
}
