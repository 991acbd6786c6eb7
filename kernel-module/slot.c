// SPDX-License-Identifier: GPL-2.0
/* Device slots: who holds each, and the eventfds that become its interrupts. */

#include "khv.h"

#include <linux/delay.h>
#include <linux/eventfd.h>
#include <linux/file.h>
#include <linux/pid.h>
#include <linux/sched/signal.h>

/*
 * A daemon that resets waits for its I/O, which a slow disk can take a while
 * over.
 */
#define SETTLE_TIMEOUT (30 * HZ)

int khv_slot_of(struct khv_guest *guest, struct file *file)
{
	for (int i = 0; i < KHV_MAX_SLOTS; i++) {
		if (guest->slots[i].holder == file)
			return i;
	}
	return -1;
}

static bool has_device(struct khv_guest *guest, u32 index)
{
	return READ_ONCE(khv_slot_page(guest, index)->kind) != KHV_SLOT_EMPTY;
}

static void empty(struct khv_guest *guest, u32 index)
{
	memset(khv_slot_page(guest, index), 0, KHV_SLOT_SIZE);
	memset(guest->records->identities[index], 0, KHV_IDENTITY_SIZE);
}

static u32 find(struct khv_guest *guest, const char *identity)
{
	u32 index = 0;

	while (index < KHV_MAX_SLOTS &&
	       strcmp(guest->records->identities[index], identity))
		index++;
	return index;
}

/*
 * A stopped guest's device whose daemon has gone would be removed by the next
 * start anyway.
 */
static u32 find_vacant(struct khv_guest *guest, bool idle)
{
	u32 index = 0;

	while (index < KHV_MAX_SLOTS && (guest->slots[index].holder ||
					 (!idle && has_device(guest, index))))
		index++;
	return index;
}

int khv_slot_attach(struct khv_guest *guest, struct file *file,
		    struct khv_attach *request)
{
	struct khv_refusal *refusal = &request->refusal;
	u32 index = request->slot;
	bool idle = khv_guest_is_idle(guest), same;

	if (!guest->records->committed)
		return khv_refuse(refusal, KHV_REFUSED_STATE,
				  KHV_STATE_CREATING);
	if (!request->identity[0] ||
	    !memchr(request->identity, 0, KHV_IDENTITY_SIZE) ||
	    (index >= KHV_MAX_SLOTS && index != KHV_SLOT_ANY) ||
	    khv_slot_of(guest, file) >= 0)
		return khv_refuse(refusal, KHV_REFUSED_ARGUMENT, index);

	if (index == KHV_SLOT_ANY) {
		index = find(guest, request->identity);
		if (index == KHV_MAX_SLOTS)
			index = find_vacant(guest, idle);
		if (index == KHV_MAX_SLOTS)
			return khv_refuse(refusal, KHV_REFUSED_NO_SLOT,
					  KHV_MAX_SLOTS);
	}
	if (guest->slots[index].holder)
		return khv_refuse(refusal, KHV_REFUSED_SLOT_HELD, index);
	same = !strcmp(guest->records->identities[index], request->identity);
	if (!same && !idle && has_device(guest, index))
		return khv_refuse(refusal, KHV_REFUSED_SLOT_OTHER, index);

	request->slot = index;
	request->resumed = same && has_device(guest, index);
	if (!request->resumed) {
		empty(guest, index);
		strscpy(guest->records->identities[index], request->identity,
			KHV_IDENTITY_SIZE);
		khv_slot_page(guest, index)->arrival =
			++guest->records->arrivals;
	}
	WRITE_ONCE(guest->slots[index].holder, file);
	guest->slots[index].pid = get_pid(task_tgid(current));
	khv_guest_changed(guest);
	return 0;
}

/* Does what the message says now, and returns that. */
static u32 send(struct khv_irqfd *irqfd)
{
	struct khv_guest *guest = irqfd->guest;
	u32 message = irqfd->message ? READ_ONCE(*irqfd->message) : 0;

	/* Pairs with the daemon's swap: it sees this bit, or we see it unmask. */
	if (message & KHV_MESSAGE_MASKED)
		message = atomic_fetch_or(KHV_MESSAGE_PENDING,
					  (atomic_t *)irqfd->message);
	if (message & KHV_MESSAGE_MASKED)
		return message | KHV_MESSAGE_PENDING;
	if (!(message >> KHV_MESSAGE_FILE_SHIFT)) {
		khv_sbi(KHV_SBI_GUEST_INJECT, guest->number,
			KHV_SOURCE_SLOTS + irqfd->slot, irqfd->bits);
	} else if (KHV_HAS_IMSIC) {
		khv_files_send(guest, message);
		atomic64_inc((atomic64_t *)&guest->page->interrupts);
		atomic64_inc((atomic64_t *)&khv_slot_page(guest, irqfd->slot)
				     ->interrupts);
	}
	return message;
}

static void inject(struct khv_irqfd *irqfd)
{
	u32 sent = send(irqfd);

	/* If the guest has moved the vector meanwhile, nobody may heed the old one. */
	mb();
	if (irqfd->message && READ_ONCE(*irqfd->message) != sent)
		send(irqfd);
}

/* Runs inside the daemon's write, with the eventfd's lock held. */
static int irqfd_written(wait_queue_entry_t *wait, unsigned int mode, int sync,
			 void *key)
{
	struct khv_irqfd *irqfd = container_of(wait, struct khv_irqfd, wait);
	u64 count;

	if (key_to_poll(key) & EPOLLIN) {
		eventfd_ctx_do_read(irqfd->eventfd, &count);
		inject(irqfd);
	}
	return 0;
}

static void irqfd_queue(struct file *file, wait_queue_head_t *queue,
			poll_table *table)
{
	add_wait_queue(queue,
		       &container_of(table, struct khv_irqfd, table)->wait);
}

static void irqfd_unbind(struct khv_irqfd *irqfd)
{
	u64 count;

	if (!irqfd->eventfd)
		return;
	eventfd_ctx_remove_wait_queue(irqfd->eventfd, &irqfd->wait, &count);
	eventfd_ctx_put(irqfd->eventfd);
	irqfd->eventfd = NULL;
}

static int bind_interrupt(struct khv_guest *guest, u32 index, u32 bit,
			  int message, int fd)
{
	struct khv_irqfd *irqfd =
		&guest->slots[index].irqfds[message < 0 ? bit : 2 + message];
	struct file *file = eventfd_fget(fd);

	if (IS_ERR(file))
		return PTR_ERR(file);
	irqfd_unbind(irqfd);
	irqfd->eventfd = eventfd_ctx_fileget(file);
	irqfd->guest = guest;
	irqfd->slot = index;
	irqfd->message =
		message < 0 ? NULL :
			      &khv_slot_page(guest, index)->messages[message];
	irqfd->bits = BIT(bit);
	init_waitqueue_func_entry(&irqfd->wait, irqfd_written);
	init_poll_funcptr(&irqfd->table, irqfd_queue);
	if (vfs_poll(file, &irqfd->table) & EPOLLIN)
		inject(irqfd);
	fput(file);
	return 0;
}

static int bind_wake(struct khv_guest *guest, u32 index, u32 bit, int fd)
{
	struct eventfd_ctx *eventfd = eventfd_ctx_fdget(fd);

	if (IS_ERR(eventfd))
		return PTR_ERR(eventfd);
	khv_doorbell_set_wake(&guest->slots[index], bit, eventfd);
	/*
	 * Its doorbell rang while nobody listened, and will not ring again. The
	 * doorbell's lock orders the two: an answer sees the eventfd, or we see
	 * the bit that it was for.
	 */
	if (READ_ONCE(khv_slot_page(guest, index)->fifo) & BIT_ULL(bit))
		eventfd_signal(eventfd);
	return 0;
}

int khv_slot_bind(struct khv_guest *guest, struct file *file,
		  const struct khv_bind *request)
{
	int index = khv_slot_of(guest, file);

	if (index < 0)
		return -ENXIO;
	if (request->what == KHV_BIND_NOTIFY && request->index < KHV_MAX_QUEUES)
		return bind_wake(guest, index, request->index, request->fd);
	if (request->what == KHV_BIND_CONTROL && !request->index)
		return bind_wake(guest, index, KHV_MAX_QUEUES, request->fd);
	if (request->what == KHV_BIND_INTERRUPT && request->index < 2)
		return bind_interrupt(guest, index, request->index, -1,
				      request->fd);
	if (request->what == KHV_BIND_MESSAGE &&
	    request->index <= KHV_MESSAGE_CONFIG)
		return bind_interrupt(guest, index,
				      request->index == KHV_MESSAGE_CONFIG,
				      request->index, request->fd);
	return -EINVAL;
}

void khv_slot_unbind(struct khv_slot *slot)
{
	for (u32 bit = 0; bit < ARRAY_SIZE(slot->wakes); bit++) {
		if (slot->wakes[bit])
			khv_doorbell_set_wake(slot, bit, NULL);
	}
	for (u32 bit = 0; bit < ARRAY_SIZE(slot->irqfds); bit++)
		irqfd_unbind(&slot->irqfds[bit]);
}

void khv_slot_release(struct khv_guest *guest, u32 index)
{
	struct khv_slot *slot = &guest->slots[index];

	khv_slot_unbind(slot);
	put_pid(slot->pid);
	slot->pid = NULL;
	/* A daemon that never became ready leaves no trace. */
	if (!guest->destroyed && !has_device(guest, index))
		empty(guest, index);
	WRITE_ONCE(slot->holder, NULL);
	khv_guest_changed(guest);
}

void khv_slot_info(struct khv_guest *guest, u32 index,
		   struct khv_slot_info *info)
{
	struct khv_slot_page *page = khv_slot_page(guest, index);

	/* Pairs with the daemon's release in State::announce, after the ID. */
	info->kind = smp_load_acquire(&page->kind);
	info->device_id = READ_ONCE(page->device_id);
	info->held = !!guest->slots[index].holder;
	info->pid = pid_vnr(guest->slots[index].pid);
	info->notifies = READ_ONCE(page->notifies);
	info->interrupts = READ_ONCE(page->interrupts);
	memcpy(info->identity, guest->records->identities[index],
	       KHV_IDENTITY_SIZE);
}

static int try_prepare(struct khv_guest *guest, struct khv_refusal *refusal)
{
	guard(mutex)(&guest->mutex);
	if (guest->destroyed)
		return khv_refuse(refusal, KHV_REFUSED_NO_GUEST, guest->number);
	if (!khv_guest_is_idle(guest))
		return khv_refuse(refusal, KHV_REFUSED_STATE,
				  khv_guest_state(guest, NULL));
	for (u32 i = 0; i < KHV_MAX_SLOTS; i++) {
		struct khv_slot_page *page = khv_slot_page(guest, i);

		/*
		 * Pairs with the daemon's release: its last writes to guest
		 * memory are done.
		 */
		if (guest->slots[i].holder &&
		    smp_load_acquire(&page->resets_done) !=
			    READ_ONCE(page->resets))
			return khv_refuse(refusal, KHV_REFUSED_SLOT_UNSETTLED,
					  i);
	}
	for (u32 i = 0; i < KHV_MAX_SLOTS; i++) {
		if (!guest->slots[i].holder && has_device(guest, i))
			empty(guest, i);
	}
	if (KHV_HAS_PASS_THROUGH)
		khv_functions_prepare(guest);
	if (khv_is_vm(guest))
		khv_vm_prepare(guest->vm);
	*refusal = (struct khv_refusal){};
	return 0;
}

int khv_slots_prepare(struct khv_guest *guest, struct khv_prepare *request)
{
	unsigned long deadline = jiffies + SETTLE_TIMEOUT;
	int err;

	if (request->flags)
		return khv_refuse(&request->refusal, KHV_REFUSED_ARGUMENT,
				  request->flags);
	while ((err = try_prepare(guest, &request->refusal)) &&
	       request->refusal.reason == KHV_REFUSED_SLOT_UNSETTLED &&
	       time_before(jiffies, deadline) && !fatal_signal_pending(current))
		msleep(1);
	return err;
}
