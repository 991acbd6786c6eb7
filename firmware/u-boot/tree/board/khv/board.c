// SPDX-License-Identifier: GPL-2.0-or-later
/* A KHV guest as a board. All that U-Boot knows of it is its device tree. */

#include <dm.h>
#include <env.h>
#include <fdtdec.h>
#include <init.h>
#include <nvme.h>
#include <pci.h>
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

/* U-Boot would do this only while it assigns BARs. */
static void enable_pci_disks(void)
{
	struct udevice *function;

	pci_init();
	for (pci_find_first_device(&function); function;
	     pci_find_next_device(&function)) {
		struct pci_child_plat *plat = dev_get_parent_plat(function);

		if (plat->class >> 16 == PCI_BASE_CLASS_STORAGE)
			dm_pci_clrset_config16(function, PCI_COMMAND, 0,
					       PCI_COMMAND_MEMORY |
						       PCI_COMMAND_MASTER);
	}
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
	enable_pci_disks();
	virtio_init();
	nvme_scan_namespace();
	return 0;
}
