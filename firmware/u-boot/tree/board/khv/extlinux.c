// SPDX-License-Identifier: GPL-2.0-or-later
/*
 * Boots from a volume's extlinux.conf. U-Boot parses the file and shows its
 * menu. This part loads what it names: the kernel at the start of memory and
 * the initrd right behind it, so that both fit into a guest of any size that
 * can hold them.
 */

#include <command.h>
#include <env.h>
#include <fs.h>
#include <image.h>
#include <lmb.h>
#include <pxe_utils.h>
#include <vsprintf.h>
#include <asm/global_data.h>
#include <asm/unaligned.h>

#include "khv.h"

DECLARE_GLOBAL_DATA_PTR;

#define IMAGE_HEADER 64

/* The header of a kernel that would unpack itself under EFI (zboot-header.S) */
#define ZBOOT_MAGIC  4
#define ZBOOT_OFFSET 8
#define ZBOOT_SIZE   12

struct loader {
	const struct volume *volume;
	ulong kernel; /* where the kernel goes */
	ulong end;    /* of the free memory after that */
};

static int too_large(const char *path)
{
	printf("%s does not fit into the guest's %llu MiB. Give it more memory.\n",
	       path, (u64)gd->ram_size / SZ_1M);
	return -ENOSPC;
}

/* Each file operation closes the file system, so this comes before each. */
static bool open_volume(const struct volume *volume)
{
	return !fs_set_blk_dev_with_part(volume->disk, volume->partition);
}

/* Unpacks a compressed kernel in place, by way of the end of free memory. */
static int unpack(const struct loader *loader, const char *path, ulong size)
{
	u8 *kernel = (u8 *)loader->kernel, *packed = kernel;
	ulong copy, room, end;
	int type;

	if (!memcmp(kernel + ZBOOT_MAGIC, "zimg", 4)) {
		ulong offset = get_unaligned_le32(kernel + ZBOOT_OFFSET);
		ulong length = get_unaligned_le32(kernel + ZBOOT_SIZE);

		if (offset + length > size) {
			printf("%s is cut short\n", path);
			return -EINVAL;
		}
		packed += offset;
		size = length;
	}
	type = image_decomp_type(packed, size);
	if (type <= IH_COMP_NONE)
		return 0;

	copy = ALIGN_DOWN(loader->end - size, 8);
	room = min_t(ulong, copy - loader->kernel, SZ_1G);
	memmove((void *)copy, packed, size);
	if (image_decomp(type, loader->kernel, copy, IH_TYPE_KERNEL, kernel,
			 (void *)copy, size, room, &end)) {
		printf("Cannot unpack %s into %lu MiB: it is damaged, or the guest needs more memory.\n",
		       path, room / SZ_1M);
		return -EINVAL;
	}
	return 0;
}

static int prepare_kernel(const struct loader *loader, const char *path,
			  ulong size)
{
	ulong start;

	/* An entry that has failed must not lend this one its command line. */
	env_set("bootargs", NULL);
	if (size < IMAGE_HEADER) {
		printf("%s is too short for a kernel\n", path);
		return -EINVAL;
	}
	if (unpack(loader, path, size) ||
	    booti_setup(loader->kernel, &start, &size, false))
		return -EINVAL;
	if (start < gd->ram_base || start > loader->end ||
	    size > loader->end - start)
		return too_large(path);
	/* Linux reserves its image in whole huge pages. */
	start = max(start, loader->kernel);
	return env_set_hex("ramdisk_addr_r", ALIGN(start + size, SZ_2M));
}

static int load(struct pxe_context *context, const char *path, char *where,
		ulong *sizep)
{
	const struct loader *loader = context->userdata;
	ulong address		    = hextoul(where, NULL);
	ulong end = address < loader->kernel ? loader->kernel : loader->end;
	loff_t size;

	if (!open_volume(loader->volume) || fs_size(path, &size))
		return -ENOENT;
	/* The parser appends a byte to a configuration file. */
	if (address >= end || (u64)size >= end - address)
		return too_large(path);
	if (!open_volume(loader->volume) || fs_read(path, address, 0, 0, &size))
		return -EIO;
	*sizep = size;
	return address == loader->kernel ? prepare_kernel(loader, path, size)
					 : 0;
}

static bool try_file(const struct volume *volume, const char *path)
{
	struct loader loader   = { volume, gd->ram_base + KERNEL_OFFSET };
	struct cmd_tbl command = { .name = "bootdisk" };
	ulong text	       = loader.kernel - SZ_1M;
	struct pxe_context context;

	if (!open_volume(volume) || !fs_exists(path))
		return false;
	printf("Reading %s from disk %d, partition %d\n", path,
	       volume->disk->devnum, volume->partition);
	loader.end = loader.kernel + lmb_get_free_size(loader.kernel);
	env_set_hex("kernel_addr_r", loader.kernel);
	if (pxe_setup_ctx(&context, &command, load, &loader, true, path, false,
			  false))
		return true;
	if (get_pxe_file(&context, path, text) > 0)
		pxe_process(&context, text, false);
	pxe_destroy_ctx(&context);
	return true;
}

bool try_extlinux(const struct volume *volume)
{
	return try_file(volume, "/extlinux/extlinux.conf") ||
	       try_file(volume, "/boot/extlinux/extlinux.conf");
}
