// SPDX-License-Identifier: GPL-2.0-or-later
/* A KHV guest as a board. All that U-Boot knows of it is its device tree. */

#include <env.h>
#include <fdtdec.h>
#include <init.h>
#include <virtio_types.h>
#include <virtio.h>
#include <asm/global_data.h>

#include "khv.h"

DECLARE_GLOBAL_DATA_PTR;

void *board_fdt_blob_setup(int *err)
{
	*err = 0;
	return (void *)(ulong)gd->arch.firmware_fdt_addr;
}

int board_init(void)
{
	return 0;
}

int board_late_init(void)
{
	/* U-Boot has moved to the end of memory by now. */
	env_set_hex("kernel_addr_r", gd->ram_base + KERNEL_OFFSET);
	env_set_hex("loadaddr", gd->ram_base + KERNEL_OFFSET);
	/*
	 * U-Boot reads a GPT's 32 sectors again for every file that it opens
	 * and every partition that there might be. So let the cache hold them.
	 */
	blkcache_configure(32, 64);
	virtio_init();
	return 0;
}
