// SPDX-License-Identifier: GPL-2.0-or-later
/*
 * The order in which a guest's disks are searched (docs/disk-boot.md).
 *
 * U-Boot's own search passes over the partitions that are not marked bootable,
 * and knows no EFI program but the one for removable media.
 */

#include <command.h>
#include <dm.h>
#include <hang.h>
#include <part.h>

#include "khv.h"

static bool try_each_volume(struct blk_desc *disk,
			    bool (*try)(const struct volume *))
{
	struct volume volume = { disk, 0 };
	struct udevice *child;
	bool found = false;

	/* Probing the disk has made a device of each partition. */
	device_foreach_child(child, disk->bdev) {
		struct disk_part *part = dev_get_uclass_plat(child);

		if (device_get_uclass_id(child) != UCLASS_PARTITION)
			continue;
		volume.partition = part->partnum;
		found |= try(&volume);
	}
	return volume.partition ? found : try(&volume);
}

static int do_bootdisk(struct cmd_tbl *cmdtp, int flag, int argc,
		       char *const argv[])
{
	struct udevice *device;
	bool found = false;
	int disks  = 0;

	/* They were bound in the order of their slots. */
	uclass_foreach_dev_probe(UCLASS_BLK, device) {
		struct blk_desc *disk = dev_get_uclass_plat(device);

		disks++;
		found |= try_each_volume(disk, try_efi);
		found |= try_each_volume(disk, try_extlinux);
	}

	if (found)
		puts("\nCannot boot: all that was found on the disks has failed, as shown above.\n");
	else if (disks)
		puts("\nNothing to boot: no disk has an EFI boot loader or an extlinux.conf.\n"
		     "Check the image's format, or give the guest a kernel.\n");
	else
		puts("\nNothing to boot: the guest has no disk. Give it a disk or a kernel.\n");
	return CMD_RET_FAILURE;
}

U_BOOT_CMD(bootdisk, 1, 0, do_bootdisk, "boot the first disk that can", "");

static int do_crash(struct cmd_tbl *cmdtp, int flag, int argc,
		    char *const argv[])
{
	hang();
}

U_BOOT_CMD(crash, 1, 0, do_crash, "end the guest as crashed", "");
