/* SPDX-License-Identifier: BSD-2-Clause */
/*
 * Sealed guests. From the start of one until its last hart has scrubbed it, it
 * is "shut": the root's own PMP keeps the root out, and the root's calls cannot
 * act on it.
 */

#include "machine.h"
#include "sha256.h"

#define PAGE_WORDS 512

/* The memory that is not shared with the root: all but the end. */
static struct khv_range private_range(const struct khv_guest *guest)
{
	return (struct khv_range){ guest->partition->ranges[0].base,
				   guest->private_size };
}

/*
 * The root's PMP for the guests that are shut or, to see if it would fit, for
 * all that may be.
 */
void khv_root_plan(struct khv_pmp *plan, bool worst_case)
{
	bool is_any_shut;

	plan->count = 0;
	khv_for_each_guest(guest) {
		struct khv_pmp own;

		if (!guest->shut && !(worst_case && guest->private_size))
			continue;
		/* Each by itself, so that some never need more than all. */
		own.count = 0;
		khv_pmp_add(
			&own,
			&(struct khv_partition){ 1, { private_range(guest) } },
			0);
		khv_pmp_add(&own, &guest->devices, 0);
		khv_pmp_merge(&own);
		khv_pmp_append(plan, &own);
	}
	is_any_shut = plan->count;
	khv_pmp_add(plan, &khv.iopmp, 0);
	khv_pmp_add(plan, &khv.aliases, 0);
	/*
	 * No read resets a board, and Linux polls GPIOs such as a card's. But a
	 * range that can hold a guest may be an alias.
	 */
	for (u32 i = 0; is_any_shut && i < khv.guarded.count; i++) {
		struct khv_partition one = { 1, { khv.guarded.ranges[i] } };

		khv_pmp_add(plan, &one,
			    one.ranges[0].size < KHV_MEMORY_GRAIN ? KHV_PMP_R
								  : 0);
	}
	khv_pmp_append(plan, &khv.root_pmp);
}

bool khv_root_plan_fits(void)
{
	struct khv_pmp plan;

	khv_root_plan(&plan, true);
	return plan.count <= khv.pmp_entries;
}

u64 khv_seal(struct khv_guest *guest, u64 shared_size)
{
	u64 size = guest->partition->ranges[0].size;

	if (!khv.can_seal)
		return KHV_REFUSED_NO_SEALING;
	if (guest->state != KHV_STATE_CREATED || guest->private_size ||
	    guest->files.count)
		return KHV_REFUSED_STATE;
	if (khv_is_vm(guest) || guest->partition->count != 1 ||
	    shared_size >= size || shared_size % KHV_MEMORY_GRAIN)
		return KHV_REFUSED_ARGUMENT;
	guest->private_size = size - shared_size;
	if (khv_root_plan_fits())
		return 0;
	guest->private_size = 0;
	return KHV_REFUSED_ROOT_PMP;
}

/* Each of the root's harts takes this up when it next leaves the firmware. */
void khv_set_shut(struct khv_guest *guest, bool shut)
{
	guest->shut = shut;
	guest->measured &= !shut;
	khv.shut_guests += shut ? 1 : -1;
	khv_iopmp_follow_root();
	/*
	 * Pairs with the acquires in root.c, which then take khv.lock for the
	 * plan.
	 */
	khv_release(&khv.root_generation, khv.root_generation + 1);
}

/*
 * Whether the firmware, acting for the root, would touch what the root's PMP
 * denies.
 */
bool khv_is_shut_off(u64 base, u64 size)
{
	/*
	 * OpenSBI's own check lets a range that wraps through, into the
	 * firmware itself.
	 */
	bool denied = base + size < base ||
		      khv_partition_overlaps(&khv.guarded, base, size) ||
		      khv_partition_overlaps(&khv.aliases, base, size) ||
		      khv_partition_overlaps(&khv.iopmp, base, size);

	khv_lock(&khv.lock);
	khv_for_each_guest(guest) {
		denied |=
			guest->shut &&
			(khv_partition_overlaps(guest->partition, base, size) ||
			 khv_partition_overlaps(&guest->devices, base, size));
	}
	khv_unlock(&khv.lock);
	return denied;
}

static void measure_words(struct khv_sha256 *hash, const u64 words[8])
{
	khv_sha256_add(hash, words, 1);
}

/*
 * Run by the guest's first hart, before it enters. docs/abi.md gives the
 * message.
 */
void khv_measure(struct khv_hart *self)
{
	struct khv_guest *guest = self->runs;
	struct khv_range memory = guest->partition->ranges[0];
	struct khv_sha256 hash;

	/*
	 * What the root writes until then is measured, and after that it writes
	 * nothing.
	 */
	khv_machine_await_root_pmp();
	/*
	 * Else the guest could find other bytes in DRAM than those in the
	 * cache, which are measured.
	 */
	khv_machine_flush(private_range(guest));
	khv_sha256_begin(&hash);
	measure_words(&hash,
		      (u64[8]){ memory.base, memory.size, guest->private_size,
				self->entry, self->argument, guest->traits,
				guest->watchdog.milliseconds });
	for (u64 offset = 0; offset < guest->private_size;
	     offset += 8 * PAGE_WORDS) {
		const u64 *page = (const u64 *)(memory.base + offset);
		u32 zeros	= 0;

		while (zeros < PAGE_WORDS && !page[zeros])
			zeros++;
		if (zeros < PAGE_WORDS) {
			measure_words(&hash, (u64[8]){ offset });
			khv_sha256_add(&hash, page,
				       8 * PAGE_WORDS / KHV_SHA256_BLOCK);
		}
	}
	/*
	 * These reach the private memory, and the root may have given one whose
	 * registers it keeps.
	 */
	for (u32 id = khv_iopmp_next(guest, 0); id != -1u;
	     id	    = khv_iopmp_next(guest, id + 1))
		    measure_words(&hash, (u64[8]){ -1ULL, id });
	khv_sha256_end(&hash);

	khv_lock(&khv.lock);
	for (u32 i = 0; i < 8; i++)
		guest->digest[i] = hash.state[i];
	guest->measured = true;
	khv_unlock(&khv.lock);
}

u64 khv_digest(const struct khv_guest *guest, u64 word, u64 *value)
{
	if (word >= 8)
		return KHV_REFUSED_ARGUMENT;
	if (!guest->measured)
		return KHV_REFUSED_STATE;
	*value = guest->digest[word];
	return 0;
}

/*
 * Run by the guest's last hart, with khv.lock, which it lets go of meanwhile.
 */
void khv_unseal(struct khv_guest *guest)
{
	struct khv_range range = private_range(guest);

	khv_guest_stop(guest, KHV_STOP_POWER_OFF);
	khv_unlock(&khv.lock);
	for (u64 at = range.base; at < range.base + range.size; at += 8)
		*(volatile u64 *)at = 0;
	/*
	 * Else the root could discard the zeros from the cache, and read what
	 * DRAM still has.
	 */
	khv_machine_flush(range);
	khv_lock(&khv.lock);
	khv_set_shut(guest, false);
}
