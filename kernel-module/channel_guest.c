// SPDX-License-Identifier: GPL-2.0
/*
 * khv-channel.ko: gives a Linux guest a file for each channel in its device
 * tree. Debian's kernel has no generic UIO driver that could.
 */

/* Included, as Kbuild links an object into only one module. */
#include "channel_file.c"

#include <linux/interrupt.h>
#include <linux/of.h>
#include <linux/platform_device.h>
#include <asm/sbi.h>

/* By call, which spares the firmware a page walk and a decoding. */
static u32 access_window(u32 index, u32 offset, u32 value)
{
	bool write = offset == KHV_CHANNEL_RING || offset == KHV_CHANNEL_MASK;

	return sbi_ecall(KHV_SBI_EXTENSION,
			 write ? KHV_SBI_IO_WRITE : KHV_SBI_IO_READ,
			 KHV_WINDOW_CHANNELS + index * KHV_WINDOW_SLOT_SIZE +
				 offset,
			 4, value, 0, 0, 0)
		.value;
}

static irqreturn_t interrupted(int irq, void *channel)
{
	khv_channel_file_rung(channel);
	return IRQ_HANDLED;
}

/* Only unloading leads here, and an open file prevents that. */
static void remove_file(void *channel)
{
	khv_channel_file_remove(channel);
}

static int probe(struct platform_device *platform)
{
	struct resource *memory = platform_get_resource_byname(
		platform, IORESOURCE_MEM, "memory");
	struct device *device = &platform->dev;
	struct khv_channel_file *channel =
		devm_kzalloc(device, sizeof(*channel), GFP_KERNEL);
	int irq = platform_get_irq(platform, 0), err;
	const char *name;

	if (!channel)
		return -ENOMEM;
	if (irq < 0)
		return irq;
	if (!memory ||
	    of_property_read_string(device->of_node, "label", &name) ||
	    of_property_read_u32(device->of_node, "khv,index", &channel->index))
		return -EINVAL;
	strscpy(channel->record.name, name, sizeof(channel->record.name));
	channel->record.memory =
		(struct khv_range){ memory->start, resource_size(memory) };
	channel->access = access_window;
	err = khv_channel_file_add(channel);
	if (!err)
		err = devm_add_action_or_reset(device, remove_file, channel);
	if (!err)
		err = devm_request_irq(device, irq, interrupted, 0,
				       channel->name, channel);
	return err;
}

static const struct of_device_id matches[] = { { .compatible = "khv,channel" },
					       {} };
MODULE_DEVICE_TABLE(of, matches);

static struct platform_driver channel_driver = {
	.probe = probe,
	.driver = {
		.name = "khv-channel",
		.of_match_table = matches,
		.suppress_bind_attrs = true,
	},
};
module_platform_driver(channel_driver);

MODULE_DESCRIPTION("A KHV guest's channels");
MODULE_LICENSE("GPL");
