/* SPDX-License-Identifier: GPL-2.0 */
/* A channel's file in /dev/khv-channels, for the root and for a Linux guest. */

#ifndef KHV_CHANNEL_FILE_H
#define KHV_CHANNEL_FILE_H

#include <linux/miscdevice.h>
#include <linux/spinlock.h>
#include <linux/wait.h>

#include "khv_abi.h"

#define KHV_CHANNEL_FOLDER "khv-channels/"

struct khv_channel_file {
	/* The owner fills in these three. */
	struct khv_channel_record record;
	u32 index;
	/* Uses a register. The value counts only for those that are written. */
	u32 (*access)(u32 index, u32 offset, u32 value);

	u32 member;
	bool read_only;
	/* The firmware may have rings that we have not taken. */
	unsigned long stale;
	wait_queue_head_t rung;
	spinlock_t lock; /* guards the next two, and each reader's rings */
	struct list_head readers;
	bool closed;

	struct miscdevice node;
	char name[sizeof(KHV_CHANNEL_FOLDER) + KHV_CHANNEL_NAME_SIZE];
};

int khv_channel_file_add(struct khv_channel_file *channel);
int khv_channel_file_remove(struct khv_channel_file *channel);
void khv_channel_file_rung(struct khv_channel_file *channel);
void khv_channel_file_describe(struct khv_channel_file *channel,
			       struct khv_channel_info *info);

#endif
