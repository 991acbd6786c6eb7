// SPDX-License-Identifier: GPL-2.0
/*
 * From the firmware's doorbell to daemons' eventfds. It is an interrupt that
 * the device tree names, or else an MSI or an IPI. Firmware that has none is polled.
 */

#include "khv.h"

#include <linux/delay.h>
#include <linux/eventfd.h>
#include <linux/interrupt.h>
#include <linux/kthread.h>
#include <linux/module.h>
#include <linux/of_irq.h>

static unsigned int poll_us = 500;
module_param(poll_us, uint, 0644);
MODULE_PARM_DESC(
	poll_us,
	"Microseconds between looks at the guests, if the firmware has no doorbell");

static DEFINE_SPINLOCK(doorbell_lock);
static struct khv_guest *listeners[KHV_MAX_GUESTS + 1];
static unsigned long listening;
static DECLARE_WAIT_QUEUE_HEAD(first_listener);
static unsigned int irq;
static bool is_message;
static struct task_struct *poller;

static void wake_slot(struct khv_guest *guest, u32 index)
{
	/* The exchange in answer orders this after the firmware's push. */
	unsigned long fifo = READ_ONCE(khv_slot_page(guest, index)->fifo), bit;
	struct khv_slot *slot = &guest->slots[index];

	for_each_set_bit(bit, &fifo, ARRAY_SIZE(slot->wakes)) {
		if (slot->wakes[bit])
			eventfd_signal(slot->wakes[bit]);
	}
}

static void answer(void)
{
	unsigned long number, index;

	guard(spinlock_irqsave)(&doorbell_lock);
	for_each_set_bit(number, &listening, ARRAY_SIZE(listeners)) {
		struct khv_guest *guest = listeners[number];
		/*
		 * Pairs with khv_ring in the firmware: what it sets after this,
		 * it rings for.
		 */
		unsigned long pending = xchg(&guest->page->pending, 0);

		for_each_set_bit(index, &pending, KHV_MAX_SLOTS)
			wake_slot(guest, index);
		if (pending & KHV_PENDING_PAGES && khv_is_vm(guest))
			khv_vm_wants_pages(guest->vm);
		if (KHV_HAS_CHANNELS && pending & KHV_PENDING_CHANNELS)
			khv_channels_rung();
		if (pending & KHV_PENDING_STATE)
			khv_guest_changed(guest);
	}
}

static irqreturn_t rung(int irq, void *unused)
{
	answer();
	return IRQ_HANDLED;
}

static int poll_guests(void *unused)
{
	while (!kthread_should_stop()) {
		unsigned int period = max(READ_ONCE(poll_us), 10u);

		wait_event_idle(first_listener,
				READ_ONCE(listening) || kthread_should_stop());
		answer();
		usleep_range_state(period, period + period / 4, TASK_IDLE);
	}
	return 0;
}

void khv_doorbell_listen(u32 number, struct khv_guest *guest)
{
	scoped_guard(spinlock_irqsave, &doorbell_lock) {
		listeners[number] = guest;
		__assign_bit(number, &listening, guest);
	}
	wake_up(&first_listener);
	/*
	 * A guest that we take over may have rung long ago, and would never
	 * ring again.
	 */
	answer();
}

/* Takes over the caller's reference to the eventfd. */
void khv_doorbell_set_wake(struct khv_slot *slot, u32 bit,
			   struct eventfd_ctx *eventfd)
{
	scoped_guard(spinlock_irqsave, &doorbell_lock)
		swap(slot->wakes[bit], eventfd);
	if (eventfd)
		eventfd_ctx_put(eventfd);
}

bool khv_doorbell_is_interrupt(void)
{
	return !poller;
}

int khv_doorbell_init(struct device_node *node)
{
	bool has_ipi = khv_all_features() & KHV_FEATURE_LAYOUT;
	u64 address;

	/* The firmware's tree may have another doorbell than ours, or none. */
	if (!of_property_read_u64(node, "khv,doorbell", &address) &&
	    (!has_ipi ||
	     address == khv_sbi(KHV_SBI_LAYOUT, KHV_LIST_DOORBELL, 0, 0).value))
		irq = irq_of_parse_and_map(node, 0);
	if (irq) {
		/* An earlier root may have asked for an IPI. */
		khv_sbi(KHV_SBI_RING_BY_IPI, -1, 0, 0);
		return request_irq(irq, rung, 0, "khv", NULL);
	}
	is_message = KHV_HAS_IMSIC && khv_message_init(rung);
	if (is_message)
		return 0;
	if (has_ipi)
		return khv_ipi_init(answer);

	poller = kthread_run(poll_guests, NULL, "khv-doorbell");
	if (IS_ERR(poller))
		return PTR_ERR(poller);
	sched_set_fifo_low(poller);
	return 0;
}

void khv_doorbell_exit(void)
{
	if (irq)
		free_irq(irq, NULL);
	else if (KHV_HAS_IMSIC && is_message)
		khv_message_exit();
	else if (poller)
		kthread_stop(poller);
	else
		khv_ipi_exit();
}
