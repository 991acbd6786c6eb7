// SPDX-License-Identifier: GPL-2.0
/*
 * Channels in the root: their names, their memory, and who joins them. The
 * doorbells and the fences are the firmware's.
 */

#include "khv.h"

#include <linux/io.h>
#include <linux/module.h>
#include <linux/slab.h>

#include "channel_file.h"

/* Changed under khv_mutex and the lock, which the doorbell takes. */
static struct khv_channel_file *channels[KHV_MAX_CHANNELS];
static DEFINE_SPINLOCK(channels_lock);

static struct khv_channel_record *record_of(u32 index)
{
	struct khv_channel_record *all =
		phys_to_virt(khv_control + KHV_CHANNEL_RECORDS);

	return &all[index];
}

static u64 claimed_size(struct khv_range memory)
{
	return round_up(memory.size, KHV_MEMORY_GRAIN);
}

static u32 access_roots(u32 index, u32 offset, u32 value)
{
	return khv_sbi(KHV_SBI_CHANNEL_ACCESS, index, offset, value).value;
}

static bool firmware_has_channel(u32 index)
{
	return !khv_sbi(KHV_SBI_CHANNEL_ACCESS, index, KHV_CHANNEL_MEMBER, 0)
			.error;
}

static struct khv_channel_file *find(const u8 *name)
{
	for (u32 i = 0; i < KHV_MAX_CHANNELS; i++) {
		if (channels[i] && !strncmp(channels[i]->record.name, name,
					    KHV_CHANNEL_NAME_SIZE))
			return channels[i];
	}
	return NULL;
}

void khv_channels_rung(void)
{
	guard(spinlock_irqsave)(&channels_lock);
	for (u32 i = 0; i < KHV_MAX_CHANNELS; i++) {
		if (channels[i])
			khv_channel_file_rung(channels[i]);
	}
}

static int publish(u32 index)
{
	struct khv_channel_file *channel =
		kzalloc(sizeof(*channel), GFP_KERNEL);
	int err;

	if (!channel)
		return -ENOMEM;
	channel->record = *record_of(index);
	channel->index = index;
	channel->access = access_roots;
	err = khv_channel_file_add(channel);
	if (err) {
		kfree(channel);
		return err;
	}
	__module_get(THIS_MODULE);
	scoped_guard(spinlock_irqsave, &channels_lock)
		channels[index] = channel;
	return 0;
}

static int create(struct khv_create_channel *request)
{
	struct khv_range memory = request->memory;
	struct khv_range claim = { memory.base, claimed_size(memory) };
	u32 index = 0;
	int err;

	if (!claim.size || memory.size % KHV_CHANNEL_GRAIN)
		return khv_refuse(&request->refusal, KHV_REFUSED_ARGUMENT,
				  memory.size);
	while (index < KHV_MAX_CHANNELS && firmware_has_channel(index))
		index++;
	if (index == KHV_MAX_CHANNELS || find(request->name))
		return khv_refuse(&request->refusal, KHV_REFUSED_CHANNEL_EXISTS,
				  !!find(request->name));
	err = khv_memory_find(&claim, memory.base, &request->refusal);
	if (err)
		return err;
	/* It then takes one PMP entry of each member, and not two. */
	if (!memory.base && is_power_of_2(claim.size) &&
	    claim.base % claim.size)
		claim.base = khv_memory_find_aligned(claim.size, claim.size) ?:
				     claim.base;

	record_of(index)->memory =
		(struct khv_range){ claim.base, memory.size };
	memcpy(record_of(index)->name, request->name, KHV_CHANNEL_NAME_SIZE);
	err = khv_ask(&request->refusal, claim.base, KHV_SBI_CHANNEL_CREATE,
		      index, claim.base, memory.size);
	if (err)
		return err;
	khv_memory_claim(claim.base, claim.size, true);
	err = publish(index);
	if (err) {
		khv_sbi(KHV_SBI_CHANNEL_DESTROY, index, 0, 0);
		khv_memory_free(claim.base, claim.size);
	}
	return err;
}

static int destroy(struct khv_destroy_channel *request)
{
	struct khv_channel_file *channel = find(request->name);
	struct khv_channel_info info;

	if (!channel)
		return khv_refuse(&request->refusal, KHV_REFUSED_NO_CHANNEL, 0);
	khv_channel_file_describe(channel, &info);
	for (u32 member = 1; member < KHV_MAX_MEMBERS; member++) {
		if (info.peers[member] & KHV_PEER_MEMBER)
			return khv_refuse(&request->refusal,
					  KHV_REFUSED_CHANNEL_IN_USE, member);
	}
	if (khv_channel_file_remove(channel))
		return khv_refuse(&request->refusal, KHV_REFUSED_CHANNEL_IN_USE,
				  0);
	scoped_guard(spinlock_irqsave, &channels_lock)
		channels[channel->index] = NULL;
	khv_sbi(KHV_SBI_CHANNEL_DESTROY, channel->index, 0, 0);
	khv_memory_free(info.memory.base, claimed_size(info.memory));
	kfree(channel);
	module_put(THIS_MODULE);
	return 0;
}

int khv_channel_request(unsigned int cmd, void *request)
{
	return cmd == KHV_IOCTL_CREATE_CHANNEL ? create(request) :
						 destroy(request);
}

int khv_channel_join(struct khv_guest *guest, struct khv_join_channel *request)
{
	struct khv_channel_file *channel = find(request->name);
	struct sbiret ret;
	int err;

	if (!guest->creator)
		return khv_refuse(&request->refusal, KHV_REFUSED_STATE,
				  khv_guest_state(guest, NULL));
	if (!channel)
		return khv_refuse(&request->refusal, KHV_REFUSED_NO_CHANNEL, 0);
	ret = khv_sbi(KHV_SBI_CHANNEL_JOIN, channel->index, guest->number,
		      request->read_only);
	if (ret.error)
		return khv_refuse(&request->refusal, (u32)ret.value,
				  ret.value >> 32);
	request->memory = channel->record.memory;
	if (!khv_is_vm(guest))
		return 0;
	err = khv_vm_add_channel(guest->vm, &request->memory,
				 &request->refusal);
	guest->spoilt |= !!err;
	return err;
}

void khv_channels_list(struct khv_channels *list)
{
	for (u32 i = 0; i < KHV_MAX_CHANNELS; i++) {
		if (channels[i])
			khv_channel_file_describe(channels[i],
						  &list->channels[i]);
	}
}

/* Takes over the channels that an earlier root left with the firmware. */
void khv_channels_adopt(void)
{
	for (u32 i = 0; i < KHV_MAX_CHANNELS; i++) {
		if (!firmware_has_channel(i))
			continue;
		khv_memory_claim(record_of(i)->memory.base,
				 claimed_size(record_of(i)->memory), false);
		if (publish(i))
			pr_err("cannot take over channel %u\n", i);
	}
}
