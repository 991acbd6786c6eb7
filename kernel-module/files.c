// SPDX-License-Identifier: GPL-2.0
/* A guest's interrupt files, to which its daemons' interrupts go in one store. */

#include "khv.h"

#include <linux/io.h>

void khv_files_unmap(struct khv_guest *guest)
{
	while (guest->file_count)
		iounmap(guest->files[--guest->file_count].mapped);
}

/* Takes up the files that the firmware has given the guest, if any. */
int khv_files_map(struct khv_guest *guest)
{
	for (u32 i = 0; i < KHV_MAX_GUEST_HARTS; i++) {
		struct sbiret ret =
			khv_sbi(KHV_SBI_GUEST_FILES, guest->number, i, 0);
		struct khv_file *file = &guest->files[i];

		if (ret.error || !ret.value)
			break;
		file->physical = file->address = ret.value;
		if (guest->records->cluster)
			file->address = KHV_VM_FILES_BASE + i * PAGE_SIZE;
		file->mapped = ioremap(file->physical, PAGE_SIZE);
		if (!file->mapped)
			return -ENOMEM;
		guest->page->files[i] = file->address;
		guest->file_count++;
	}
	return 0;
}

/* Before any device, whose fence is to let its MSIs through. */
int khv_files_add(struct khv_guest *guest, struct khv_add_files *request)
{
	struct khv_refusal *refusal = &request->refusal;
	int err;

	if (request->flags)
		return khv_refuse(refusal, KHV_REFUSED_ARGUMENT,
				  request->flags);
	if (!guest->creator || !list_empty(&guest->devices))
		return khv_refuse(refusal, KHV_REFUSED_STATE,
				  khv_guest_state(guest, NULL));
	if (khv_is_vm(guest) &&
	    khv_vm_check_traits(guest->vm, KHV_TRAIT_IMSIC, refusal))
		return -ECANCELED;
	err = khv_ask(refusal, 0, KHV_SBI_GUEST_FILES, guest->number,
		      KHV_FILES_GIVE, 0);
	if (err)
		return err;
	err = khv_files_map(guest);
	guest->spoilt |= !!err;
	return err;
}

/* The message is a daemon's word, so it can name any file. */
void khv_files_send(struct khv_guest *guest, u32 message)
{
	u32 index = (message >> KHV_MESSAGE_FILE_SHIFT) - 1;

	/* writel orders the daemon's stores to the ring before it. */
	if (index < guest->file_count)
		writel(message & KHV_MESSAGE_IDENTITY,
		       guest->files[index].mapped);
}
