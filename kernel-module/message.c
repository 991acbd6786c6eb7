// SPDX-License-Identifier: GPL-2.0
/*
 * The doorbell of a board with IMSICs: the firmware stores an MSI into the file
 * of one of the root's harts, which takes no trap for it.
 */

#include "khv.h"

#include <linux/interrupt.h>
#include <linux/irqdomain.h>
#include <linux/msi.h>
#include <linux/platform_device.h>

static irq_handler_t handler;
static struct platform_device *device;
static unsigned int irq;
static bool is_aimed;

/* For a ring that went to the CPU which had the message before. */
static void look(struct work_struct *work)
{
	unsigned int own = READ_ONCE(irq);

	/* Linux 6.12 drops a message while another CPU is in the handler. */
	if (own)
		synchronize_irq(own);
	handler(own, NULL);
}

static DECLARE_WORK(look_work, look);

/* Linux calls this whenever it moves the interrupt, as from a CPU that is lent. */
static void aim(struct msi_desc *unused, struct msi_msg *message)
{
	u64 file = (u64)message->address_hi << 32 | message->address_lo;

	is_aimed =
		!khv_sbi(KHV_SBI_RING_BY_MESSAGE, file, message->data, 0).error;
	schedule_work(&look_work);
}

static struct irq_domain *find_imsics(void)
{
	for (struct device_node *node = NULL;
	     (node = of_find_compatible_node(node, NULL, "riscv,imsics"));) {
		struct irq_domain *domain =
			irq_find_matching_host(node, DOMAIN_BUS_PLATFORM_MSI);

		if (domain) {
			of_node_put(node);
			return domain;
		}
	}
	return NULL;
}

void khv_message_exit(void)
{
	if (irq)
		free_irq(irq, NULL);
	WRITE_ONCE(irq, 0);
	/* Neither the work nor the firmware may use the vector once it is free. */
	cancel_work_sync(&look_work);
	khv_sbi(KHV_SBI_RING_BY_IPI, -1, 0, 0);
	if (device->dev.msi.data)
		platform_device_msi_free_irqs_all(&device->dev);
	platform_device_unregister(device);
	cancel_work_sync(&look_work);
}

/* False if the board has no such doorbell. */
bool khv_message_init(irq_handler_t rung)
{
	struct irq_domain *imsics = find_imsics();
	int cpu;

	if (!imsics || !(khv_all_features() & KHV_FEATURE_IMSIC))
		return false;
	/* Linux could move the interrupt to a hart that the firmware cannot ring. */
	for_each_possible_cpu(cpu)
		if (khv_hart_of(cpu) < 0)
			return false;
	handler = rung;
	device = platform_device_register_simple("khv-doorbell",
						 PLATFORM_DEVID_NONE, NULL, 0);
	if (IS_ERR(device))
		return false;
	dev_set_msi_domain(&device->dev, imsics);
	if (!platform_device_msi_init_and_alloc_irqs(&device->dev, 1, aim))
		irq = msi_get_virq(&device->dev, 0);
	if (irq && request_irq(irq, rung, 0, "khv", NULL))
		irq = 0;
	if (!irq || !is_aimed)
		khv_message_exit();
	return irq;
}
