// SPDX-License-Identifier: GPL-2.0
/* Making, running and destroying guests. */

#include "khv.h"

#include <linux/delay.h>
#include <linux/file.h>
#include <linux/io.h>
#include <linux/module.h>
#include <linux/slab.h>
#include <linux/timekeeping.h>
#include <linux/uaccess.h>

/*
 * Harts leave at their next trap exit, so this passes only if the machine is
 * broken.
 */
#define STOP_TIMEOUT (10 * HZ)
/*
 * How long daemons get to finish and go before their mappings are taken away.
 */
#define HANG_UP_GRACE (2 * HZ)

static void reclaim_lingering(struct work_struct *work);
static DECLARE_DELAYED_WORK(reclaim_work, reclaim_lingering);

static void guest_free(struct kref *ref)
{
	struct khv_guest *guest = container_of(ref, struct khv_guest, ref);

	if (guest->anchor)
		fput(guest->anchor);
	kvfree(guest);
}

void khv_guest_put(struct khv_guest *guest)
{
	kref_put(&guest->ref, guest_free);
}

u32 khv_guest_state(struct khv_guest *guest, u32 *stop_reason)
{
	struct sbiret ret = khv_sbi(KHV_SBI_GUEST_STATE, guest->number, 0, 0);

	if (stop_reason)
		*stop_reason = ret.error ? KHV_STOP_NONE : ret.value >> 8;
	return ret.error ? KHV_STATE_NONE : ret.value & 0xff;
}

bool khv_guest_is_idle(struct khv_guest *guest)
{
	u32 state = khv_guest_state(guest, NULL);

	return state != KHV_STATE_RUNNING && state != KHV_STATE_STOPPING;
}

static bool firmware_has_guest(u32 number)
{
	return !khv_sbi(KHV_SBI_GUEST_STATE, number, 0, 0).error;
}

static void *block_of(u32 number)
{
	return phys_to_virt(khv_control + (number - 1) * KHV_BLOCK_SIZE);
}

static struct khv_guest *guest_alloc(u32 number)
{
	struct khv_guest *guest = kvzalloc(sizeof(*guest), GFP_KERNEL);

	if (!guest)
		return NULL;
	kref_init(&guest->ref);
	mutex_init(&guest->mutex);
	INIT_LIST_HEAD(&guest->devices);
	init_rwsem(&guest->mapping_sem);
	init_waitqueue_head(&guest->changed);
	guest->number = number;
	guest->block = block_of(number);
	guest->page = guest->block + KHV_BLOCK_GUEST_PAGE;
	guest->records = guest->block + KHV_BLOCK_RECORDS;
	return guest;
}

static int guest_publish(struct khv_guest *guest)
{
	int err = khv_node_register(guest);

	if (err)
		return err;
	__module_get(THIS_MODULE);
	khv_guests[guest->number] = guest;
	khv_doorbell_listen(guest->number, guest);
	return 0;
}

/*
 * Undoes as much as was done. A bare-metal guest has the partition of its own
 * number.
 */
static void leave_firmware(struct khv_guest *guest)
{
	if (KHV_HAS_PASS_THROUGH)
		khv_devices_block(guest);
	if (KHV_HAS_IMSIC)
		khv_files_unmap(guest);
	khv_harts_release(guest, 0);
	khv_sbi(KHV_SBI_GUEST_DESTROY, guest->number, 0, 0);
	khv_sbi(KHV_SBI_PARTITION_CLEAR, guest->number, 0, 0);
	if (KHV_HAS_PASS_THROUGH)
		khv_devices_return(guest);
	/* We no longer listen to the doorbell in this guest's name. */
	if (KHV_HAS_CHANNELS)
		khv_channels_rung();
}

static bool are_traits(u32 bits)
{
	u32 known =
		khv_all_features() & KHV_FEATURE_TRAITS ? KHV_TRAITS_ALL : 0;

	if (!(khv_all_features() & KHV_FEATURE_DEBUGGING))
		known &= ~KHV_TRAIT_PAUSED;
	if (!(khv_all_features() & KHV_FEATURE_PCI))
		known &= ~(KHV_TRAIT_PCI | KHV_TRAIT_VIRTIO_PCI);
	return !(bits & ~known);
}

static int check_create(struct khv_create *request)
{
	u32 seal = request->flags & (KHV_CREATE_SEALED | KHV_CREATE_SEAL_OFF);
	struct khv_refusal *refusal = &request->refusal;
	struct khv_guest *existing;

	if (request->hart_ids)
		request->min_harts = hweight64(request->hart_ids);
	if (request->guest > KHV_MAX_GUESTS ||
	    (u16)request->flags & ~(KHV_CREATE_FIXED_BASE | seal) ||
	    !are_traits(request->flags >> KHV_CREATE_TRAITS_SHIFT) ||
	    hweight32(seal) > 1 || (request->shared_size && !seal) ||
	    request->shared_size > request->memory_size ||
	    request->shared_size % KHV_MEMORY_GRAIN || !request->min_harts ||
	    request->min_harts > request->max_harts ||
	    request->max_harts > KHV_MAX_GUEST_HARTS || !request->memory_size ||
	    request->memory_size % KHV_MEMORY_GRAIN ||
	    (request->min_memory && !request->cluster))
		return khv_refuse(refusal, KHV_REFUSED_ARGUMENT, 0);

	if (!request->guest) {
		do
			request->guest++;
		while (request->guest < KHV_MAX_GUESTS &&
		       khv_guests[request->guest]);
	}
	existing = khv_guests[request->guest];
	if (existing && existing->destroyed)
		return khv_refuse(refusal, KHV_REFUSED_GUEST_LINGERS,
				  request->guest);
	/*
	 * The firmware alone has a guest that we failed to adopt, whose block
	 * must not be touched.
	 */
	if (existing || firmware_has_guest(request->guest))
		return khv_refuse(refusal, KHV_REFUSED_GUEST_EXISTS,
				  request->guest);
	return 0;
}

static int take_memory(struct khv_guest *guest, struct khv_create *request)
{
	struct khv_range range = { request->memory_base, request->memory_size };
	u64 private = request->memory_size - request->shared_size;
	int err;

	if (request->cluster) {
		if (!KHV_HAS_VM_GUESTS)
			return khv_refuse(&request->refusal,
					  KHV_REFUSED_NOT_BUILT,
					  KHV_FEATURE_VM_GUESTS);
		return khv_vm_create(guest, request);
	}
	err = khv_memory_find(&range, request->flags & KHV_CREATE_FIXED_BASE,
			      &request->refusal);
	if (err)
		return err;
	/* One of the root's PMP entries then closes it, and not two. */
	if ((request->flags & (KHV_CREATE_SEALED | KHV_CREATE_SEAL_OFF)) &&
	    !(request->flags & KHV_CREATE_FIXED_BASE) && is_power_of_2(private))
		range.base = khv_memory_find_aligned(range.size, private) ?:
				     range.base;
	err = khv_ask(&request->refusal, range.base, KHV_SBI_PARTITION_ADD,
		      guest->number, range.base, range.size);
	if (err)
		return err;
	khv_memory_claim(range.base, range.size, true);
	request->memory_base = range.base;
	return 0;
}

/* False while a page is still pinned, as by I/O in flight. */
static bool free_memory(struct khv_guest *guest)
{
	u64 base = guest->records->memory_base,
	    size = guest->records->memory_size;

	if (guest->records->cluster)
		return !khv_is_vm(guest) || khv_vm_reclaim(guest->vm);
	if (khv_memory_referenced(base, size))
		return false;
	khv_memory_free(base, size);
	return true;
}

/*
 * Makes the firmware's side of a guest. After a failure, leave_firmware undoes
 * it.
 */
static int enter_firmware(struct khv_guest *guest, struct khv_create *request)
{
	struct khv_refusal *refusal = &request->refusal;
	struct khv_records *records = guest->records;
	u32 number = guest->number;
	u32 partition =
		records->cluster ? KHV_MAX_GUESTS + records->cluster : number;
	int err;

	err = khv_ask(refusal, number, KHV_SBI_GUEST_CREATE, number, partition,
		      0);
	if (err)
		return err;
	err = khv_ask(refusal, 0, KHV_SBI_GUEST_LIMIT, number,
		      records->max_harts, records->limit_flags);
	if (err)
		return err;
	if (request->flags & KHV_CREATE_SEALED) {
		err = khv_ask(refusal, 0, KHV_SBI_GUEST_SEAL, number,
			      request->shared_size, 0);
		if (err)
			return err;
	}
	return khv_harts_reserve(guest, request->min_harts, request->hart_ids,
				 refusal);
}

int khv_guest_create(struct file *creator, struct khv_create *request)
{
	struct khv_records *records;
	struct khv_guest *guest;
	int err = check_create(request);
	u32 number = request->guest;

	if (err)
		return err;
	guest = guest_alloc(number);
	if (!guest)
		return -ENOMEM;
	err = take_memory(guest, request);
	if (err) {
		khv_guest_put(guest);
		return err;
	}

	guest->creator = creator;
	records = guest->records;
	memset(guest->block, 0, KHV_BLOCK_SIZE);
	records->version = KHV_RECORDS_VERSION;
	records->memory_base = request->memory_base;
	records->memory_size = request->memory_size;
	records->cluster = request->cluster;
	if (request->flags & KHV_CREATE_SEALED)
		records->private_size =
			request->memory_size - request->shared_size;
	if (request->flags & KHV_CREATE_SEAL_OFF)
		records->unsealed_size =
			request->memory_size - request->shared_size;
	guest->page->features = khv_all_features();
	guest->page->traits = request->flags >> KHV_CREATE_TRAITS_SHIFT;
	records->max_harts = request->max_harts;
	records->limit_flags = request->hart_ids ? KHV_LIMIT_PINNED : 0;

	err = enter_firmware(guest, request);
	if (!err)
		err = guest_publish(guest);
	if (err) {
		leave_firmware(guest);
		free_memory(guest);
		khv_guest_put(guest);
	}
	return err;
}

int khv_guest_commit(struct khv_guest *guest, struct khv_commit *request,
		     const void *note)
{
	if (guest->spoilt)
		return khv_refuse(&request->refusal, KHV_REFUSED_STATE,
				  KHV_STATE_CREATING);

	guard(mutex)(&guest->mutex);
	memcpy(guest->records->note, note, request->length);
	guest->records->note_length = request->length;
	guest->records->committed = true;
	guest->creator = NULL;
	khv_guest_changed(guest);
	return 0;
}

/*
 * A kernel that touches what its PMP denies oopses, so nothing may be left that
 * leads there.
 */
static int let_go_of_private(struct khv_guest *guest,
			     struct khv_refusal *refusal)
{
	u64 size = guest->records->private_size;

	if (!size)
		return 0;
	khv_node_unmap(guest, 0, size);
	if (khv_memory_referenced(guest->records->memory_base, size))
		return khv_refuse(refusal, KHV_REFUSED_PAGES_PINNED, 0);
	return 0;
}

/*
 * The firmware starts the PLIC afresh, and writes only the words of its mirror
 * that it uses.
 */
static void clear_mirror(struct khv_guest *guest)
{
	void *mirror = phys_to_virt(khv_control + KHV_MIRRORS +
				    (guest->number - 1) * KHV_MIRROR_STRIDE);

	khv_scrub_page(mirror + KHV_MIRROR_ENABLES);
	for (u64 at = 0; at < KHV_MIRROR_STRIDE; at += PAGE_SIZE)
		khv_scrub_page(mirror + KHV_MIRROR_CONTEXTS + at);
}

int khv_guest_start(struct khv_guest *guest, struct khv_start *request)
{
	u64 entry = request->entry, argument = request->argument;
	int err;

	if (!are_traits(request->flags))
		return khv_refuse(&request->refusal, KHV_REFUSED_ARGUMENT,
				  request->flags);
	if (request->flags & KHV_TRAIT_IMSIC && !guest->file_count)
		return khv_refuse(&request->refusal, KHV_REFUSED_NO_FILES, 0);
	/*
	 * Slots are emptied under this mutex, on the strength of the guest not
	 * running.
	 */
	guard(mutex)(&guest->mutex);
	if (!khv_guest_is_idle(guest))
		return khv_refuse(&request->refusal, KHV_REFUSED_STATE,
				  khv_guest_state(guest, NULL));
	if (!khv_is_vm(guest) && !guest->records->private_size)
		clear_mirror(guest);
	memset(guest->block + KHV_BLOCK_HARTS, 0,
	       KHV_BLOCK_SERIAL - KHV_BLOCK_HARTS);
	if (KHV_HAS_DEBUGGING)
		khv_debug_forget(guest);
	guest->page->traits = request->flags;
	guest->page->date = ktime_get_real_ns();
	guard(rwsem_write)(&guest->mapping_sem);
	if (khv_is_vm(guest))
		err = khv_vm_aim(guest->vm, &entry, &argument,
				 &request->refusal);
	else
		err = let_go_of_private(guest, &request->refusal);
	if (err)
		return err;
	err = khv_ask(&request->refusal, entry, KHV_SBI_GUEST_START,
		      guest->number, entry, argument);
	if (err)
		return err;
	guest->records->starts++;
	khv_guest_changed(guest);
	return 0;
}

static int force_stop(struct khv_guest *guest, struct khv_refusal *refusal)
{
	int err = khv_ask(refusal, 0, KHV_SBI_GUEST_STOP, guest->number, 0, 0);

	if (!err && !wait_event_timeout(guest->changed,
					khv_guest_is_idle(guest), STOP_TIMEOUT))
		return khv_refuse(refusal, KHV_REFUSED_STATE,
				  KHV_STATE_STOPPING);
	return err;
}

int khv_guest_stop(struct khv_guest *guest, struct khv_stop *request)
{
	if (request->flags == KHV_STOP_FLAG_FORCE)
		return force_stop(guest, &request->refusal);
	if (request->flags)
		return khv_refuse(&request->refusal, KHV_REFUSED_ARGUMENT,
				  request->flags);
	return khv_ask(&request->refusal, 0, KHV_SBI_GUEST_INJECT,
		       guest->number, KHV_SOURCE_POWER_BUTTON, 0);
}

static int set_limit(struct khv_guest *guest, u32 max_harts,
		     struct khv_refusal *refusal)
{
	u64 reserved, running;

	khv_harts_of(guest->number, &reserved, &running);
	return khv_ask(refusal, hweight64(running), KHV_SBI_GUEST_LIMIT,
		       guest->number, max_harts, guest->records->limit_flags);
}

int khv_guest_resize(struct khv_guest *guest, struct khv_resize *request)
{
	u32 old_max = guest->records->max_harts;
	struct khv_refusal ignored;
	int err;

	if (request->flags || !request->min_harts ||
	    request->min_harts > request->max_harts ||
	    request->max_harts > KHV_MAX_GUEST_HARTS)
		return khv_refuse(&request->refusal, KHV_REFUSED_ARGUMENT, 0);
	if (guest->file_count && (request->min_harts != guest->file_count ||
				  request->max_harts != guest->file_count))
		return khv_refuse(&request->refusal, KHV_REFUSED_HAS_FILES, 0);

	/*
	 * Lower the maximum first and raise it last, so that a refusal can
	 * always be undone.
	 */
	err = set_limit(guest, min(old_max, request->max_harts),
			&request->refusal);
	if (!err)
		err = khv_harts_reserve(guest, request->min_harts, 0,
					&request->refusal);
	if (!err) {
		khv_harts_release(guest, request->min_harts);
		guest->records->max_harts = request->max_harts;
	}
	set_limit(guest, guest->records->max_harts, &ignored);
	return err;
}

/* Takes back a destroyed guest's memory and number, now or later. */
static bool reclaim(struct khv_guest *guest)
{
	if (khv_memory_referenced(virt_to_phys(guest->block), KHV_BLOCK_SIZE) ||
	    !free_memory(guest)) {
		schedule_delayed_work(&reclaim_work, HZ / 10);
		return false;
	}
	memset(guest->block, 0, KHV_BLOCK_SIZE);
	khv_guests[guest->number] = NULL;
	khv_guest_put(guest);
	module_put(THIS_MODULE);
	return true;
}

static void reclaim_lingering(struct work_struct *work)
{
	guard(mutex)(&khv_mutex);
	khv_for_each_guest(guest) {
		if (guest->destroyed)
			reclaim(guest);
	}
}

static bool in_use(struct khv_guest *guest)
{
	for (u32 i = 0; i < KHV_MAX_SLOTS; i++) {
		if (READ_ONCE(guest->slots[i].holder))
			return true;
	}
	return khv_node_mapped(guest);
}

/*
 * After this, no open file reaches the firmware's guest of that number, or its
 * block.
 */
static void hang_up(struct khv_guest *guest)
{
	unsigned long deadline = jiffies + HANG_UP_GRACE;

	misc_deregister(&guest->node);
	scoped_guard(mutex, &guest->mutex) {
		guest->destroyed = true;
		for (u32 i = 0; i < KHV_MAX_SLOTS; i++)
			khv_slot_unbind(&guest->slots[i]);
	}
	khv_doorbell_listen(guest->number, NULL);
	khv_guest_changed(guest);
	while (in_use(guest) && time_before(jiffies, deadline))
		msleep(1);
	khv_node_revoke(guest);
}

int khv_guest_destroy(struct khv_guest *guest, struct khv_destroy *request)
{
	int err = force_stop(guest, &request->refusal);

	if (err)
		return err;
	guest->creator = NULL;
	hang_up(guest);
	leave_firmware(guest);
	request->lingers = !reclaim(guest);
	return 0;
}

/*
 * Tells why this module cannot manage the guests that an earlier root left, if
 * it cannot. It must then keep out of the pool altogether, because it cannot
 * tell what those guests use of it.
 */
struct khv_refusal khv_guests_check_inherited(void)
{
	for (u32 channel = 0; !KHV_HAS_CHANNELS && channel < KHV_MAX_CHANNELS;
	     channel++) {
		if (!khv_sbi(KHV_SBI_CHANNEL_ACCESS, channel,
			     KHV_CHANNEL_MEMBER, 0)
			     .error)
			return (struct khv_refusal){ KHV_REFUSED_NOT_BUILT,
						     KHV_FEATURE_CHANNELS };
	}
	for (u32 number = 1; number <= KHV_MAX_GUESTS; number++) {
		struct khv_records *records =
			block_of(number) + KHV_BLOCK_RECORDS;

		if (!firmware_has_guest(number))
			continue;
		/* Version 0 has the same fields as version 1. */
		if (records->version > KHV_RECORDS_VERSION)
			return (struct khv_refusal){ KHV_REFUSED_LATER_RECORDS,
						     records->version };
		/*
		 * We could not take the guest's memory away from its devices at
		 * its end.
		 */
		if (records->fences_dma && !KHV_HAS_PASS_THROUGH)
			return (struct khv_refusal){ KHV_REFUSED_NOT_BUILT,
						     KHV_FEATURE_PASS_THROUGH };
		if (!KHV_HAS_IMSIC &&
		    ((struct khv_guest_page *)block_of(number))->files[0])
			return (struct khv_refusal){ KHV_REFUSED_NOT_BUILT,
						     KHV_FEATURE_IMSIC };
	}
	return (struct khv_refusal){};
}

/*
 * Takes over the guests that an earlier root left with the firmware. VM guests'
 * page maps went with that root, as did its IOMMU driver's tables, so those guests end here.
 */
void khv_guests_adopt(void)
{
	for (u32 number = 1; number <= KHV_MAX_GUESTS; number++) {
		struct khv_guest *guest;

		if (!firmware_has_guest(number))
			continue;
		guest = guest_alloc(number);
		if (guest)
			guest->page->features = khv_all_features();
		if (guest && guest->records->cluster)
			guest->records->memory_size = 0;
		if (!guest || (KHV_HAS_IMSIC && khv_files_map(guest)) ||
		    guest_publish(guest)) {
			pr_err("cannot take over guest %u\n", number);
			if (guest && KHV_HAS_IMSIC)
				khv_files_unmap(guest);
			if (guest)
				khv_guest_put(guest);
			continue;
		}
		khv_memory_claim(guest->records->memory_base,
				 guest->records->memory_size, false);
	}
	/* Only now, as any of the others can inherit a debt of harts. */
	khv_for_each_guest(guest) {
		struct khv_destroy request = {};

		if (!guest->records->committed || guest->records->cluster ||
		    guest->records->fenced_by_linux)
			khv_guest_destroy(guest, &request);
		else if (KHV_HAS_DEBUGGING && guest->records->debugged)
			khv_debug_end(guest);
	}
	/* The firmware refuses this for those in use. */
	for (u32 partition = 1; partition <= KHV_MAX_GUESTS + KHV_MAX_CLUSTERS;
	     partition++)
		khv_sbi(KHV_SBI_PARTITION_CLEAR, partition, 0, 0);
}

void khv_guests_exit(void)
{
	cancel_delayed_work_sync(&reclaim_work);
}
