/* SPDX-License-Identifier: GPL-2.0-or-later */
#ifndef KHV_H
#define KHV_H

#include <blk.h>
#include <linux/sizes.h>

/* Where in memory Linux runs. Below that is room for extlinux.conf. */
#define KERNEL_OFFSET SZ_2M

/* A place that may hold a file system. */
struct volume {
	struct blk_desc *disk;
	int partition; /* 0 is the whole disk */
};

/*
 * Each of these boots what it finds on the volume. If that fails, it returns
 * true. If it finds nothing, it returns false.
 */
bool try_efi(const struct volume *volume);
bool try_extlinux(const struct volume *volume);

#endif
