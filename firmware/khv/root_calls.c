/* SPDX-License-Identifier: BSD-2-Clause */
/*
 * The root's calls. Each checks all its arguments, and changes nothing if it
 * refuses.
 */

#include "khv.h"

static bool partition_in_use(const struct khv_partition *partition)
{
	khv_for_each_guest(guest) {
		if (guest->partition == partition)
			return true;
	}
	return false;
}

bool khv_pool_is_free(u64 base, u64 size)
{
	for (u32 i = 0; i < KHV_MAX_PARTITIONS; i++) {
		if (khv_partition_overlaps(&khv.partitions[i], base, size))
			return false;
	}
	return size && khv_partition_contains(&khv.pool, base, size) &&
	       !khv_channels_overlap(base, size);
}

static u64 partition_add(struct khv_partition *partition, u64 base, u64 size)
{
	struct khv_pmp plan = { 0 };

	if (khv_peek(&khv.is_news))
		return KHV_REFUSED_NO_POOL;
	if ((base | size) % KHV_MEMORY_GRAIN || !khv_pool_is_free(base, size))
		return KHV_REFUSED_RANGE;
	if (partition->count == KHV_MAX_RANGES)
		return KHV_REFUSED_PMP_ENTRIES;

	partition->ranges[partition->count++] =
		(struct khv_range){ base, size };
	khv_pmp_add(&plan, partition, KHV_PMP_RWX);
	if (plan.count <= khv.pmp_entries)
		return 0;
	partition->count--;
	return KHV_REFUSED_PMP_ENTRIES;
}

static u64 partition_call(u64 function, const u64 *args)
{
	struct khv_partition *partition;

	if (args[0] - 1 >= KHV_MAX_PARTITIONS)
		return KHV_REFUSED_ARGUMENT;
	partition = &khv.partitions[args[0] - 1];
	if (partition_in_use(partition))
		return KHV_REFUSED_STATE;
	if (function == KHV_SBI_PARTITION_ADD)
		return partition_add(partition, args[1], args[2]);
	partition->count = 0;
	return 0;
}

static u64 hart_call(u64 function, const u64 *args, u64 *value)
{
	struct khv_hart *hart;

	if (args[0] >= KHV_MAX_HARTS)
		return KHV_REFUSED_HART_UNUSABLE;
	hart = &khv.harts[args[0]];
	if (function == KHV_SBI_HART_MOVE)
		return khv_hart_move(hart, args[1], args[2]);
	*value = hart->place | khv_guest_number(hart->runs) << 8 |
		 khv_guest_number(hart->reserved_for) << 16;
	return 0;
}

static u64 guest_create(struct khv_guest *guest, u64 partition)
{
	if (guest->state != KHV_STATE_NONE)
		return KHV_REFUSED_GUEST_EXISTS;
	/* Guests share a partition only where a hypervisor keeps them apart. */
	if ((partition != khv_guest_number(guest) &&
	     partition <= KHV_MAX_GUESTS) ||
	    partition > KHV_MAX_PARTITIONS ||
	    !khv.partitions[partition - 1].count)
		return KHV_REFUSED_ARGUMENT;
	khv_guest_create(guest, &khv.partitions[partition - 1]);
	return 0;
}

static u64 guest_limit(struct khv_guest *guest, u64 max_harts, u64 flags)
{
	if (max_harts - 1 >= KHV_MAX_GUEST_HARTS ||
	    flags & ~(u64)KHV_LIMIT_PINNED)
		return KHV_REFUSED_ARGUMENT;
	if (khv_harts_running(guest) > max_harts)
		return KHV_REFUSED_HARTS_RUNNING;
	guest->max_harts = max_harts;
	guest->pinned	 = flags & KHV_LIMIT_PINNED;
	return 0;
}

static u64 guest_call(u64 function, const u64 *args, u64 *value)
{
	struct khv_guest *guest;

	if (args[0] - 1 >= KHV_MAX_GUESTS)
		return KHV_REFUSED_NO_GUEST;
	guest = &khv.guests[args[0] - 1];
	if (function == KHV_SBI_GUEST_CREATE)
		return guest_create(guest, args[1]);
	if (guest->state == KHV_STATE_NONE)
		return KHV_REFUSED_NO_GUEST;
	if (function == KHV_SBI_GUEST_STATE) {
		*value = guest->state | guest->stop_reason << 8;
		return 0;
	}
	if (function == KHV_SBI_GUEST_DIGEST)
		return khv_digest(guest, args[1], value);
	if (guest->shut)
		return KHV_REFUSED_SEALED;

	switch (function) {
	case KHV_SBI_GUEST_LIMIT:
		return guest_limit(guest, args[1], args[2]);
	case KHV_SBI_GUEST_START:
		return khv_guest_start(guest, args[1], args[2]);
	case KHV_SBI_GUEST_STOP:
		khv_guest_stop(guest, KHV_STOP_FORCED);
		return 0;
	case KHV_SBI_GUEST_KICK:
		if (!khv_is_vm(guest))
			return KHV_REFUSED_NO_CLUSTER;
		khv_signal(NULL, guest, -1u, KHV_EVENT_IPI);
		return 0;
	case KHV_SBI_GUEST_SEAL:
		return khv_seal(guest, args[1]);
	case KHV_SBI_GUEST_HOLD:
		/* A guest that is to be sealed runs only while it is shut. */
		if (guest->state != KHV_STATE_RUNNING)
			return KHV_REFUSED_STATE;
		khv_hold(guest, args[1], args[2]);
		return 0;
	case KHV_SBI_GUEST_FILES:
		*value = khv_file(guest, args[1]);
		return args[1] == KHV_FILES_GIVE ? khv_files_give(guest) : 0;
	case KHV_SBI_GUEST_HELD:
		*value = args[1] ? khv_acquire(&guest->held) |
					   (u64)guest->running << 32
				 : khv_peek(&guest->hold);
		return 0;
	}

	if (guest->running)
		return KHV_REFUSED_STATE;
	if (function == KHV_SBI_GUEST_ADD_REGISTERS)
		return khv_add_registers(guest, args[1], args[2]);
	if (function == KHV_SBI_GUEST_ADD_INTERRUPT)
		return khv_add_interrupt(guest, args[1], args[2], value);
	if (function == KHV_SBI_GUEST_ADD_REQUESTER)
		return khv_iopmp_give(guest, args[1]);
	khv_guest_destroy(guest);
	return 0;
}

/* On the data path, so it takes no lock. */
static u64 inject(const u64 *args)
{
	if (args[0] - 1 >= KHV_MAX_GUESTS)
		return KHV_REFUSED_NO_GUEST;
	/* The root cannot pose as a device that the guest owns. */
	if (args[1] - 1 >= KHV_SOURCE_DEVICES - 1)
		return KHV_REFUSED_ARGUMENT;
	khv_inject(&khv.guests[args[0] - 1], args[1], args[2]);
	return 0;
}

static u64 channel_call(u64 function, const u64 *args, u64 *value)
{
	struct khv_channel *channel = &khv.channels[args[0] % KHV_MAX_CHANNELS];
	u32 word		    = args[2];

	if (args[0] >= KHV_MAX_CHANNELS)
		return KHV_REFUSED_NO_CHANNEL;
	if (function == KHV_SBI_CHANNEL_CREATE)
		return khv_channel_create(channel, args[1], args[2]);
	if (!khv_peek(&channel->members))
		return KHV_REFUSED_NO_CHANNEL;
	if (function == KHV_SBI_CHANNEL_DESTROY)
		return khv_channel_destroy(channel);
	if (function == KHV_SBI_CHANNEL_JOIN)
		return args[1] - 1 < KHV_MAX_GUESTS
			       ? khv_channel_join(channel,
						  &khv.guests[args[1] - 1],
						  args[2])
			       : KHV_REFUSED_NO_GUEST;
	if (!khv_channel_access(channel, 0, args[1],
				args[1] == KHV_CHANNEL_RING ||
					args[1] == KHV_CHANNEL_MASK,
				&word))
		return KHV_REFUSED_ARGUMENT;
	*value = word;
	return 0;
}

static u64 layout(u64 list, u64 index, bool size)
{
	const struct khv_partition lists[] = {
		[KHV_LIST_CONTROL]  = { 1,
					{ { khv.control, KHV_CONTROL_SIZE } } },
		[KHV_LIST_POOL]	    = khv.pool,
		[KHV_LIST_GUARDED]  = khv.guarded,
		[KHV_LIST_ALIASES]  = khv.aliases,
		[KHV_LIST_DOORBELL] = { !!khv.doorbell_address,
					{ { khv.doorbell_address, 4 } } },
	};

	if (list > KHV_LIST_DOORBELL || index >= lists[list].count)
		return 0;
	return size ? lists[list].ranges[index].size
		    : lists[list].ranges[index].base;
}

static u64 ring_by_message(u64 file, u16 identity)
{
	khv_for_each_hart(hart) {
		if (file && hart->file == file && identity) {
			khv_release(&khv.doorbell,
				    (u64)identity << 32 |
					    (khv_hart_id(hart) + 1));
			return 0;
		}
	}
	return KHV_REFUSED_ARGUMENT;
}

static u64 locked_call(u64 function, const u64 *args, u64 *value)
{
	u64 refusal = 0;

	khv_lock(&khv.lock);
	if (function == KHV_SBI_REQUESTER_RETURN)
		refusal = khv_iopmp_give(NULL, args[0]);
	else if (function == KHV_SBI_COLLECT_DMA_FAULT)
		khv_iopmp_collect();
	else if (function < KHV_SBI_PARTITION_ADD)
		refusal = hart_call(function, args, value);
	else if (function < KHV_SBI_GUEST_CREATE)
		refusal = partition_call(function, args);
	else if (function < KHV_SBI_CHANNEL_CREATE)
		refusal = guest_call(function, args, value);
	else
		refusal = channel_call(function, args, value);
	khv_unlock(&khv.lock);
	return refusal;
}

struct khv_result khv_root_call(u64 function, const u64 *args)
{
	u64 refusal = khv.problem, value = 0;

	switch (function) {
	case KHV_SBI_VERSION:
		return (struct khv_result){ 0, KHV_ABI_VERSION };
	case KHV_SBI_FEATURES:
		return (struct khv_result){ 0, KHV_FIRMWARE_FEATURES };
	case KHV_SBI_PROBE:
		value = khv.pmp_entries;
		break;
	case KHV_SBI_LAYOUT:
		value = layout(args[0], args[1], args[2]);
		khv_release(&khv.is_news, false);
		break;
	case KHV_SBI_RING_BY_IPI:
		/* The module looks at every guest afterwards. */
		khv_release(&khv.doorbell,
			    args[0] < KHV_MAX_HARTS ? args[0] + 1 : 0);
		break;
	case KHV_SBI_RING_BY_MESSAGE:
		refusal = refusal ?: ring_by_message(args[0], args[1]);
		break;
	case KHV_SBI_GUEST_INJECT:
		if (!refusal)
			refusal = inject(args);
		break;
	case KHV_SBI_CHANNEL_ACCESS:
		if (!refusal)
			refusal = channel_call(function, args, &value);
		break;
	case KHV_SBI_HART_MOVE ... KHV_SBI_COLLECT_DMA_FAULT:
	case KHV_SBI_PARTITION_ADD ... KHV_SBI_PARTITION_CLEAR:
	case KHV_SBI_GUEST_CREATE ... KHV_SBI_GUEST_STATE:
	case KHV_SBI_GUEST_KICK ... KHV_SBI_GUEST_FILES:
	case KHV_SBI_CHANNEL_CREATE ... KHV_SBI_CHANNEL_JOIN:
		if (!refusal)
			refusal = locked_call(function, args, &value);
		break;
	case KHV_SBI_IO_READ ... KHV_SBI_OWN_DIGEST:
	case KHV_SBI_PET:
		return (struct khv_result){ KHV_DENIED, KHV_REFUSED_CALLER };
	default:
		return (struct khv_result){ KHV_NOT_SUPPORTED, 0 };
	}
	if (refusal)
		return (struct khv_result){ KHV_FAILED, refusal };
	return (struct khv_result){ 0, value };
}
