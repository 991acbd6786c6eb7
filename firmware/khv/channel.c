/* SPDX-License-Identifier: BSD-2-Clause */
/*
 * Channels: memory that several guests' PMP opens, and a doorbell for each
 * member. Nothing here needs the root once a guest has joined.
 *
 * The registers take no lock, so no member can make another wait. A member that
 * has rung raises no further interrupt until its ring has been taken.
 */

#include "khv.h"

#define MASK_SHIFT 32
#define ONE_START  (1u << KHV_PEER_STARTS_SHIFT)

bool khv_channels_overlap(u64 base, u64 size)
{
	for (u32 i = 0; i < KHV_MAX_CHANNELS; i++) {
		struct khv_partition one = { 1, { khv.channels[i].memory } };

		if (one.ranges[0].size &&
		    khv_partition_overlaps(&one, base, size))
			return true;
	}
	return false;
}

u64 khv_channel_create(struct khv_channel *channel, u64 base, u64 size)
{
	if (channel->memory.size)
		return KHV_REFUSED_CHANNEL_EXISTS;
	if (base % KHV_MEMORY_GRAIN || size % khv.pmp_grain ||
	    !khv_pool_is_free(base, size))
		return KHV_REFUSED_RANGE;
	*channel = (struct khv_channel){
		.memory	 = { base, size },
		.peers	 = { KHV_PEER_MEMBER | KHV_PEER_RUNNING | ONE_START },
		.members = 1,
	};
	return 0;
}

u64 khv_channel_destroy(struct khv_channel *channel)
{
	if (channel->members != 1)
		return KHV_REFUSED_CHANNEL_IN_USE;
	channel->memory.size = channel->members = 0;
	return 0;
}

/* The root's own doorbell is rung in the name of the guest that is its cause. */
static void interrupt(struct khv_channel *channel, u32 member, u32 cause)
{
	u32 source = KHV_SOURCE_CHANNELS + channel->index[member];

	if (member)
		khv_post(&khv.guests[member - 1], KHV_POST_EDGE(source),
			 source);
	else if (cause)
		khv_ring(&khv.guests[cause - 1], KHV_PENDING_CHANNELS);
}

static void ring(struct khv_channel *channel, u32 from, u32 targets, u64 bit)
{
	/* Pairs with the release in khv_channel_join: the indices are set. */
	targets &= khv_acquire(&channel->members) & ~KHV_BIT(from);
	khv_for_each_bit(member, targets) {
		/*
		 * Pairs with the exchange in take: the member sees what was
		 * stored before this ring, or it is interrupted again.
		 */
		u64 old = khv_set_bits(&channel->bells[member], bit);

		if (!((old | old >> MASK_SHIFT) & bit))
			interrupt(channel, member, from);
	}
}

static u32 take(u64 *bell)
{
	u64 mask = khv_peek(bell) >> MASK_SHIFT;

	return ~mask & __atomic_fetch_and(bell, -1ULL << MASK_SHIFT | mask,
					  __ATOMIC_SEQ_CST);
}

static void set_mask(struct khv_channel *channel, u32 member, u64 mask)
{
	u64 *bell = &channel->bells[member], old;

	khv_set_bits(bell, mask << MASK_SHIFT);
	old = __atomic_fetch_and(bell, mask << MASK_SHIFT | -1u,
				 __ATOMIC_SEQ_CST);
	if (old & old >> MASK_SHIFT & ~mask)
		interrupt(channel, member, member);
}

/* False if there is no such register. */
bool khv_channel_access(struct khv_channel *channel, u32 member, u64 offset,
			bool write, u32 *value)
{
	u64 peer = (offset - KHV_CHANNEL_PEERS) / 4;

	if (write && offset == KHV_CHANNEL_RING)
		ring(channel, member, *value, KHV_BIT(member));
	else if (write && offset == KHV_CHANNEL_MASK)
		set_mask(channel, member, *value);
	else if (!write && offset == KHV_CHANNEL_TAKE)
		*value = take(&channel->bells[member]);
	else if (!write && offset == KHV_CHANNEL_MEMBER)
		*value = member;
	else if (!write && peer < KHV_MAX_MEMBERS)
		/* Pairs with the release in announce. */
		*value = khv_acquire(&channel->peers[peer]);
	else
		return false;
	return true;
}

static void announce(struct khv_channel *channel, u32 member, u32 bits)
{
	khv_release(&channel->peers[member], bits);
	ring(channel, member, -1u, KHV_CHANNEL_CHANGED);
}

void khv_channels_plan(const struct khv_guest *guest, struct khv_pmp *plan)
{
	for (u32 i = 0; i < guest->channel_count; i++) {
		const struct khv_channel *channel = guest->channels[i];
		u32 bits = channel->peers[khv_guest_number(guest)];

		khv_pmp_add(plan,
			    &(struct khv_partition){ 1, { channel->memory } },
			    bits & KHV_PEER_READ_ONLY ? KHV_PMP_R : KHV_PMP_RW);
	}
}

u64 khv_channel_join(struct khv_channel *channel, struct khv_guest *guest,
		     bool read_only)
{
	u32 member = khv_guest_number(guest), index = guest->channel_count;
	struct khv_pmp plan;

	if (guest->state != KHV_STATE_CREATED)
		return KHV_REFUSED_STATE;
	if (index == KHV_MAX_GUEST_CHANNELS ||
	    channel->members & KHV_BIT(member) ||
	    guest->routed >> KHV_SOURCE_CHANNELS)
		return KHV_REFUSED_ARGUMENT;
	khv_guest_plan(guest, &plan);
	khv_pmp_add(&plan, &(struct khv_partition){ 1, { channel->memory } },
		    0);
	if (plan.count > khv.pmp_entries)
		return KHV_REFUSED_CHANNEL_ENTRIES | (u64)plan.count << 32;

	guest->channels[guest->channel_count++] = channel;
	channel->index[member]			= index;
	khv_release(&channel->members, channel->members | KHV_BIT(member));
	announce(channel, member,
		 channel->peers[member] | KHV_PEER_MEMBER |
			 (read_only ? KHV_PEER_READ_ONLY : 0));
	return 0;
}

/* Tells a guest's peers that it has started, stopped, or been destroyed. */
void khv_channels_follow(struct khv_guest *guest)
{
	u32 member = khv_guest_number(guest);

	for (u32 i = 0; i < guest->channel_count; i++) {
		struct khv_channel *channel = guest->channels[i];
		u32 bits = channel->peers[member] & ~KHV_PEER_RUNNING;

		if (guest->state == KHV_STATE_RUNNING) {
			khv_release(&channel->bells[member], 0);
			bits = ((bits & ~KHV_PEER_CRASHED) | KHV_PEER_RUNNING) +
			       ONE_START;
		} else if (guest->state == KHV_STATE_NONE) {
			khv_release(&channel->members,
				    channel->members & ~KHV_BIT(member));
			bits &= ~(KHV_PEER_MEMBER | KHV_PEER_READ_ONLY);
		} else if (guest->stop_reason == KHV_STOP_CRASH) {
			bits |= KHV_PEER_CRASHED;
		}
		announce(channel, member, bits);
	}
	if (guest->state == KHV_STATE_NONE)
		guest->channel_count = 0;
}
