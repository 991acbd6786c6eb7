// SPDX-License-Identifier: GPL-2.0-or-later
/* Finds an EFI boot loader on a FAT volume, and starts it. */

#include <efi_loader.h>
#include <fs.h>
#include <vsprintf.h>

#include "khv.h"

#define REMOVABLE "/EFI/BOOT/BOOTRISCV64.EFI"

/*
 * What installers put into /EFI/VENDOR. A machine would find these through its
 * boot variables, but a guest has none.
 */
static const char *const installed[] = {
	"shimriscv64.efi",
	"grubriscv64.efi",
	"systemd-bootriscv64.efi",
};

/* Each file operation closes the file system, so this comes before each. */
static bool open_fat(const struct volume *volume)
{
	if (fs_set_blk_dev_with_part(volume->disk, volume->partition))
		return false;
	if (fs_get_type() == FS_TYPE_FAT)
		return true;
	fs_close();
	return false;
}

static efi_status_t start(const struct volume *volume, const char *path)
{
	struct efi_device_path *device, *file;
	efi_handle_t image;
	efi_status_t status;

	status = efi_init_obj_list();
	if (status == EFI_SUCCESS)
		status = efi_install_fdt(EFI_FDT_USE_INTERNAL);
	if (status != EFI_SUCCESS)
		return status;

	device = efi_dp_from_part(volume->disk, volume->partition);
	file   = device ? efi_dp_from_file(device, path) : NULL;
	efi_free_pool(device);
	if (!file)
		return EFI_OUT_OF_RESOURCES;
	status = EFI_CALL(
		efi_load_image(false, efi_root, file, NULL, 0, &image));
	efi_free_pool(file);
	return status == EFI_SUCCESS ? do_bootefi_exec(image, NULL) : status;
}

static bool try_file(const struct volume *volume, const char *path)
{
	efi_status_t status;

	if (!open_fat(volume) || !fs_exists(path))
		return false;
	printf("Starting %s from disk %d, partition %d\n", path,
	       volume->disk->devnum, volume->partition);
	status = start(volume, path);
	if (status == EFI_OUT_OF_RESOURCES)
		printf("%s does not fit. Give the guest more memory.\n", path);
	else
		printf("%s did not boot: EFI status %lu\n", path,
		       status & ~EFI_ERROR_MASK);
	return true;
}

bool try_efi(const struct volume *volume)
{
	bool found = try_file(volume, REMOVABLE);
	struct fs_dir_stream *vendors;
	struct fs_dirent *vendor;
	char path[sizeof(vendor->name) + 32];

	vendors = open_fat(volume) ? fs_opendir("/EFI") : NULL;
	if (!vendors)
		return found;
	while ((vendor = fs_readdir(vendors))) {
		if (vendor->type != FS_DT_DIR || vendor->name[0] == '.')
			continue;
		for (int i = 0; i < ARRAY_SIZE(installed); i++) {
			snprintf(path, sizeof(path), "/EFI/%s/%s", vendor->name,
				 installed[i]);
			found |= try_file(volume, path);
		}
	}
	fs_closedir(vendors);
	return found;
}
