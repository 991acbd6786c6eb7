// SPDX-License-Identifier: GPL-2.0
/*
 * A channel's file: map it for the memory, write it to ring, and poll or read
 * it to be rung.
 *
 * An interrupt only wakes the readers, and they take the rings. The firmware
 * raises no further interrupt for a peer until then, so a peer that rings
 * without end cannot interrupt Linux more often than a program asks.
 */

#include "channel_file.h"

#include <linux/ctype.h>
#include <linux/fs.h>
#include <linux/mm.h>
#include <linux/module.h>
#include <linux/poll.h>
#include <linux/slab.h>
#include <linux/uaccess.h>

struct reader {
	struct khv_channel_file *channel;
	struct list_head link;
	u32 rings;
};

static u32 use(struct khv_channel_file *channel, u32 offset, u32 value)
{
	return channel->access(channel->index, offset, value);
}

void khv_channel_file_rung(struct khv_channel_file *channel)
{
	set_bit(0, &channel->stale);
	wake_up_interruptible(&channel->rung);
}

/* The reader's rings. If it finds new ones, every reader gets them. */
static u32 collect(struct reader *own, bool clear)
{
	struct khv_channel_file *channel = own->channel;
	struct reader *reader;
	u32 rings = 0;

	guard(spinlock)(&channel->lock);
	if (test_and_clear_bit(0, &channel->stale))
		rings = use(channel, KHV_CHANNEL_TAKE, 0);
	list_for_each_entry(reader, &channel->readers, link)
		reader->rings |= rings;
	rings = own->rings;
	if (clear)
		own->rings = 0;
	return rings;
}

static int channel_open(struct inode *inode, struct file *file)
{
	struct khv_channel_file *channel =
		container_of(file->private_data, struct khv_channel_file, node);
	struct reader *own __free(kfree) = kzalloc(sizeof(*own), GFP_KERNEL);

	if (!own)
		return -ENOMEM;
	guard(spinlock)(&channel->lock);
	if (channel->closed)
		return -ENODEV;
	own->channel = channel;
	list_add(&own->link, &channel->readers);
	file->private_data = no_free_ptr(own);
	return stream_open(inode, file);
}

static int channel_release(struct inode *inode, struct file *file)
{
	struct reader *own = file->private_data;
	struct khv_channel_file *channel = own->channel;

	scoped_guard(spinlock, &channel->lock) {
		list_del(&own->link);
		if (list_empty(&channel->readers)) {
			use(channel, KHV_CHANNEL_MASK, 0);
			set_bit(0, &channel->stale);
		}
	}
	kfree(own);
	return 0;
}

static ssize_t channel_read(struct file *file, char __user *to, size_t size,
			    loff_t *unused)
{
	struct reader *own = file->private_data;
	u32 rings;

	if (size < sizeof(rings))
		return -EINVAL;
	rings = collect(own, true);
	if (!rings && file->f_flags & O_NONBLOCK)
		return -EAGAIN;
	if (!rings && wait_event_interruptible(own->channel->rung,
					       (rings = collect(own, true))))
		return -ERESTARTSYS;
	return copy_to_user(to, &rings, sizeof(rings)) ? -EFAULT :
							 sizeof(rings);
}

/* A member's own bit rings its other open files. */
static ssize_t channel_write(struct file *file, const char __user *from,
			     size_t size, loff_t *unused)
{
	struct reader *own = file->private_data, *reader;
	struct khv_channel_file *channel = own->channel;
	u32 members, self = BIT(channel->member);

	if (size != sizeof(members))
		return -EINVAL;
	if (copy_from_user(&members, from, size))
		return -EFAULT;
	use(channel, KHV_CHANNEL_RING, members);
	guard(spinlock)(&channel->lock);
	if (members & self && !list_is_singular(&channel->readers)) {
		list_for_each_entry(reader, &channel->readers, link)
			reader->rings |= reader == own ? 0 : self;
		wake_up_interruptible(&channel->rung);
	}
	return size;
}

static __poll_t channel_poll(struct file *file, poll_table *table)
{
	struct reader *own = file->private_data;

	poll_wait(file, &own->channel->rung, table);
	return collect(own, false) ? EPOLLIN | EPOLLRDNORM | EPOLLOUT :
				     EPOLLOUT;
}

void khv_channel_file_describe(struct khv_channel_file *channel,
			       struct khv_channel_info *info)
{
	memcpy(info->name, channel->record.name, sizeof(info->name));
	info->memory = channel->record.memory;
	info->member = channel->member;
	for (u32 peer = 0; peer < KHV_MAX_MEMBERS; peer++)
		info->peers[peer] =
			use(channel, KHV_CHANNEL_PEERS + 4 * peer, 0);
}

static long channel_ioctl(struct file *file, unsigned int cmd,
			  unsigned long arg)
{
	struct khv_channel_file *channel =
		((struct reader *)file->private_data)->channel;
	struct khv_channel_info info = {};
	u32 mask;

	switch (cmd) {
	case KHV_IOCTL_DESCRIBE_CHANNEL:
		khv_channel_file_describe(channel, &info);
		return copy_to_user((void __user *)arg, &info, sizeof(info)) ?
			       -EFAULT :
			       0;
	case KHV_IOCTL_MASK_CHANNEL:
		if (!(file->f_mode & FMODE_WRITE))
			return -EBADF;
		if (get_user(mask, (u32 __user *)arg))
			return -EFAULT;
		use(channel, KHV_CHANNEL_MASK, mask);
		khv_channel_file_rung(channel);
		return 0;
	}
	return -ENOTTY;
}

/* By raw frames, so that no I/O can pin the memory beyond the file's life. */
static int channel_mmap(struct file *file, struct vm_area_struct *vma)
{
	struct khv_channel_file *channel =
		((struct reader *)file->private_data)->channel;

	if (!(vma->vm_flags & VM_MAYSHARE))
		return -EINVAL;
	if (vma->vm_flags & (channel->read_only ? VM_EXEC | VM_WRITE : VM_EXEC))
		return -EACCES;
	vm_flags_clear(vma, channel->read_only ? VM_MAYEXEC | VM_MAYWRITE :
						 VM_MAYEXEC);
	return vm_iomap_memory(vma, channel->record.memory.base,
			       channel->record.memory.size);
}

static const struct file_operations channel_fops = {
	.owner = THIS_MODULE,
	.open = channel_open,
	.release = channel_release,
	.read = channel_read,
	.write = channel_write,
	.poll = channel_poll,
	.unlocked_ioctl = channel_ioctl,
	.mmap = channel_mmap,
};

/* It becomes part of a path. */
static bool is_name(const char *name)
{
	size_t length = strnlen(name, KHV_CHANNEL_NAME_SIZE);

	for (size_t i = 0; i < length; i++) {
		if (!isascii(name[i]) ||
		    !(isalpha(name[i]) ||
		      (i && (isdigit(name[i]) || strchr("-_.", name[i])))))
			return false;
	}
	return length && length < KHV_CHANNEL_NAME_SIZE;
}

int khv_channel_file_add(struct khv_channel_file *channel)
{
	if (!is_name(channel->record.name))
		return -EINVAL;
	channel->member = use(channel, KHV_CHANNEL_MEMBER, 0);
	channel->read_only =
		use(channel, KHV_CHANNEL_PEERS + 4 * channel->member, 0) &
		KHV_PEER_READ_ONLY;
	/* An earlier kernel may have left a mask, and rings. */
	use(channel, KHV_CHANNEL_MASK, 0);
	channel->stale = 1;
	init_waitqueue_head(&channel->rung);
	spin_lock_init(&channel->lock);
	INIT_LIST_HEAD(&channel->readers);
	snprintf(channel->name, sizeof(channel->name),
		 KHV_CHANNEL_FOLDER "%.39s", channel->record.name);
	channel->node = (struct miscdevice){
		.minor = MISC_DYNAMIC_MINOR,
		.name = channel->name,
		.mode = 0600,
		.fops = &channel_fops,
	};
	return misc_register(&channel->node);
}

/* Fails while a program has the file open or mapped. */
int khv_channel_file_remove(struct khv_channel_file *channel)
{
	scoped_guard(spinlock, &channel->lock) {
		if (!list_empty(&channel->readers))
			return -EBUSY;
		channel->closed = true;
	}
	misc_deregister(&channel->node);
	return 0;
}
