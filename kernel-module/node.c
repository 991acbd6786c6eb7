// SPDX-License-Identifier: GPL-2.0
/*
 * /dev/khvN: one guest's memory, log, status and slots, and nothing of any
 * other.
 */

#include "khv.h"

#include <linux/anon_inodes.h>
#include <linux/io.h>
#include <linux/mm.h>
#include <linux/module.h>
#include <linux/sched/signal.h>
#include <linux/slab.h>
#include <linux/unaligned.h>

/* Pages mapped by one fault. Images and buffers are mostly touched in order. */
#define FAULT_AHEAD 32

struct node_file {
	struct khv_guest *guest;
	int changes_seen;
};

static struct khv_guest *guest_of(struct file *file)
{
	return ((struct node_file *)file->private_data)->guest;
}

static int node_open(struct inode *inode, struct file *file)
{
	/*
	 * misc_open holds the lock that misc_deregister takes, so the guest is
	 * still there.
	 */
	struct khv_guest *guest =
		container_of(file->private_data, struct khv_guest, node);
	struct node_file *own = kzalloc(sizeof(*own), GFP_KERNEL);

	if (!own)
		return -ENOMEM;
	kref_get(&guest->ref);
	own->guest = guest;
	own->changes_seen = atomic_read(&guest->changes);
	file->private_data = own;
	file->f_mapping = guest->anchor->f_mapping;
	return 0;
}

static int node_release(struct inode *inode, struct file *file)
{
	struct khv_guest *guest = guest_of(file);

	scoped_guard(mutex, &guest->mutex) {
		int slot = khv_slot_of(guest, file);

		if (slot >= 0)
			khv_slot_release(guest, slot);
		if (KHV_HAS_DEBUGGING && guest->debugger == file &&
		    !guest->destroyed)
			khv_debug_end(guest);
	}
	khv_guest_put(guest);
	kfree(file->private_data);
	return 0;
}

static bool read_digest(struct khv_guest *guest, u8 *digest)
{
	for (int word = 0; word < 8; word++) {
		struct sbiret ret =
			khv_sbi(KHV_SBI_GUEST_DIGEST, guest->number, word, 0);

		if (ret.error)
			return false;
		put_unaligned_be32(ret.value, digest + 4 * word);
	}
	return true;
}

static int status(struct file *file, struct khv_status *out)
{
	struct node_file *own = file->private_data;
	struct khv_guest *guest = own->guest;
	struct khv_records *records = guest->records;

	/*
	 * Pairs with khv_guest_changed. Before looking, so that a change
	 * meanwhile is reported again.
	 */
	WRITE_ONCE(own->changes_seen, atomic_read_acquire(&guest->changes));
	out->state = khv_guest_state(guest, &out->stop_reason);
	if (!records->committed)
		out->state = KHV_STATE_CREATING;
	khv_harts_of(guest->number, &out->reserved_harts, &out->running_harts);
	out->min_harts = hweight64(out->reserved_harts);
	out->max_harts = records->max_harts;
	out->memory_base = records->memory_base;
	out->memory_size = records->memory_size;
	out->shared_size = records->memory_size - records->private_size -
			   records->unsealed_size;
	out->sealed = !!records->private_size;
	out->measured = out->sealed && read_digest(guest, out->digest);
	out->cluster = records->cluster;
	out->window_base = records->cluster ? KHV_VM_WINDOW_BASE : khv_control;
	out->starts = records->starts;
	for (u32 slot = 0; slot < KHV_MAX_SLOTS; slot++)
		khv_slot_info(guest, slot, &out->slots[slot]);
	return 0;
}

static int pages_request(struct khv_guest *guest, unsigned int cmd,
			 void *request)
{
	if (!khv_is_vm(guest))
		return khv_refuse(request, KHV_REFUSED_NO_CLUSTER, 0);
	if (cmd == KHV_IOCTL_USAGE)
		return khv_vm_usage(guest->vm, request);
	if (cmd == KHV_IOCTL_ALLOW)
		return khv_vm_allow(guest->vm, request);
	return khv_vm_move_pages(guest->vm, request);
}

static int node_request(struct file *file, unsigned int cmd, void *request)
{
	struct khv_guest *guest = guest_of(file);

	if (guest->destroyed)
		return -ENODEV;
	if (cmd != KHV_IOCTL_STATUS && cmd != KHV_IOCTL_USAGE &&
	    cmd != KHV_IOCTL_HELD && !(file->f_mode & FMODE_WRITE))
		return -EBADF;

	switch (cmd) {
	case KHV_IOCTL_STATUS:
		return status(file, request);
	case KHV_IOCTL_ATTACH:
		return khv_slot_attach(guest, file, request);
	case KHV_IOCTL_BIND:
		return khv_slot_bind(guest, file, request);
	case KHV_IOCTL_USAGE:
	case KHV_IOCTL_ALLOW:
	case KHV_IOCTL_MOVE_PAGES:
		return pages_request(guest, cmd, request);
	case KHV_IOCTL_FUNCTION:
		if (khv_require(KHV_FEATURE_PASS_THROUGH, request) ||
		    !KHV_HAS_PASS_THROUGH)
			return -ECANCELED;
		return khv_function_request(guest, request);
	case KHV_IOCTL_HOLD:
	case KHV_IOCTL_HELD:
	case KHV_IOCTL_DEBUGGER:
		if (khv_require(KHV_FEATURE_DEBUGGING, request) ||
		    !KHV_HAS_DEBUGGING)
			return -ECANCELED;
		return khv_debug_request(guest, file, cmd, request);
	}
	return -ENOTTY;
}

static long node_ioctl(struct file *file, unsigned int cmd, unsigned long arg)
{
	return khv_ioctl(file, cmd, arg, &guest_of(file)->mutex, node_request);
}

static __poll_t node_poll(struct file *file, poll_table *table)
{
	struct node_file *own = file->private_data;

	poll_wait(file, &own->guest->changed, table);
	if (READ_ONCE(own->guest->destroyed))
		return EPOLLHUP;
	return atomic_read(&own->guest->changes) !=
			       READ_ONCE(own->changes_seen) ?
		       EPOLLIN :
		       0;
}

static loff_t node_llseek(struct file *file, loff_t offset, int whence)
{
	struct khv_guest *guest = guest_of(file);

	guard(mutex)(&guest->mutex);
	if (guest->destroyed)
		return -ENODEV;
	return fixed_size_llseek(file, offset, whence,
				 guest->records->memory_size);
}

static phys_addr_t physical(struct khv_guest *guest, u64 offset)
{
	if (offset >= KHV_MAP_GUEST_PAGE)
		return virt_to_phys(guest->block) + offset - KHV_MAP_GUEST_PAGE;
	return guest->records->memory_base + offset;
}

/* Ordinary pages, not raw frames: O_DIRECT and io_uring have to pin them. */
static int insert_pages(struct vm_fault *vmf)
{
	struct khv_guest *guest = guest_of(vmf->vma->vm_file);
	unsigned long count = min_t(unsigned long, FAULT_AHEAD,
				    PFN_DOWN(vmf->vma->vm_end - vmf->address));
	u64 offset = PFN_PHYS(vmf->pgoff);
	struct page *pages[FAULT_AHEAD];

	/*
	 * Inserted under the lock, so that none appears after the mappings are
	 * revoked.
	 */
	guard(rwsem_read)(&guest->mapping_sem);
	if (guest->revoked || (offset < guest->records->private_size &&
			       !khv_guest_is_idle(guest)))
		return -EFAULT;
	if (khv_is_vm(guest) && offset < KHV_MAP_GUEST_PAGE)
		return khv_vm_insert(guest->vm, vmf, pages, count);
	for (unsigned long i = 0; i < count; i++)
		pages[i] = pfn_to_page(
			PHYS_PFN(physical(guest, offset + PFN_PHYS(i))));
	return vm_insert_pages(vmf->vma, vmf->address, pages, &count);
}

/*
 * The cluster has no frame for the page yet, so the access faults again after a
 * pause. The process's memory map is unlocked meanwhile wherever the caller
 * allows it, or all who look at that process would wait too.
 */
static vm_fault_t await_frame(struct vm_fault *vmf)
{
	bool may_unlock = vmf->flags & FAULT_FLAG_ALLOW_RETRY;

	if (vmf->flags & FAULT_FLAG_RETRY_NOWAIT)
		return VM_FAULT_RETRY;
	if (may_unlock)
		release_fault_lock(vmf);
	schedule_timeout_killable(KHV_FRAME_RETRY);
	return may_unlock ? VM_FAULT_RETRY : VM_FAULT_NOPAGE;
}

static vm_fault_t node_fault(struct vm_fault *vmf)
{
	int err = insert_pages(vmf);

	if (err == -EAGAIN && !fatal_signal_pending(current))
		return await_frame(vmf);
	/* Insertion stops at the first page that is mapped already. */
	if (!err || err == -EBUSY)
		return VM_FAULT_NOPAGE;
	return vmf_error(err);
}

static const struct vm_operations_struct node_vm_ops = {
	.fault = node_fault,
};

static bool within(struct vm_area_struct *vma, u64 offset, u64 size)
{
	u64 first = vma->vm_pgoff - PFN_DOWN(offset);

	return first < PFN_DOWN(size) &&
	       vma_pages(vma) <= PFN_DOWN(size) - first;
}

static int node_mmap(struct file *file, struct vm_area_struct *vma)
{
	struct khv_guest *guest = guest_of(file);
	int slot;

	guard(mutex)(&guest->mutex);
	if (guest->destroyed)
		return -ENODEV;
	if (!(vma->vm_flags & VM_MAYSHARE))
		return -EINVAL;

	slot = khv_slot_of(guest, file);
	if (within(vma, KHV_MAP_GUEST_PAGE, PAGE_SIZE) ||
	    within(vma, KHV_MAP_HARTS, KHV_MAP_SLOTS - KHV_MAP_HARTS)) {
		if (vma->vm_flags & VM_WRITE)
			return -EACCES;
		vm_flags_clear(vma, VM_MAYWRITE);
	} else if (!within(vma, KHV_MAP_MEMORY, guest->records->memory_size) &&
		   !(KHV_HAS_DEBUGGING &&
		     within(vma, KHV_MAP_HELD, KHV_MAP_HARTS - KHV_MAP_HELD)) &&
		   !(slot >= 0 &&
		     within(vma, KHV_MAP_SLOTS + slot * KHV_SLOT_SIZE,
			    KHV_SLOT_SIZE))) {
		return -EINVAL;
	}
	vm_flags_set(vma, VM_MIXEDMAP | VM_DONTEXPAND | VM_DONTDUMP);
	vma->vm_ops = &node_vm_ops;
	return 0;
}

static const struct file_operations node_fops = {
	.owner = THIS_MODULE,
	.open = node_open,
	.release = node_release,
	.unlocked_ioctl = node_ioctl,
	.poll = node_poll,
	.llseek = node_llseek,
	.mmap = node_mmap,
};

static const struct file_operations anchor_fops = {
	.owner = THIS_MODULE,
};

int khv_node_register(struct khv_guest *guest)
{
	/*
	 * All mappings of the guest must be in one address space, so that they
	 * can be revoked. That of a device node will not do: there can be many
	 * nodes, and the file system of any one of them can be unmounted while
	 * the guest lives. So the guest has an inode of its own.
	 */
	struct file *anchor = anon_inode_create_getfile(
		"[khv-guest]", &anchor_fops, NULL, O_RDWR, NULL);

	if (IS_ERR(anchor))
		return PTR_ERR(anchor);
	guest->anchor = anchor;
	snprintf(guest->name, sizeof(guest->name), "khv%hhu",
		 (u8)guest->number);
	guest->node = (struct miscdevice){
		.minor = MISC_DYNAMIC_MINOR,
		.name = guest->name,
		.mode = 0600,
		.fops = &node_fops,
	};
	return misc_register(&guest->node);
}

bool khv_node_mapped(struct khv_guest *guest)
{
	return mapping_mapped(guest->anchor->f_mapping);
}

/* A size of 0 means all that follows. */
void khv_node_unmap(struct khv_guest *guest, u64 offset, u64 size)
{
	/* A guest whose creation failed has none. */
	if (guest->anchor)
		unmap_mapping_range(guest->anchor->f_mapping, offset, size, 1);
}

void khv_node_revoke(struct khv_guest *guest)
{
	scoped_guard(rwsem_write, &guest->mapping_sem)
		guest->revoked = true;
	khv_node_unmap(guest, 0, 0);
}
