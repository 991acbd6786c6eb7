// SPDX-License-Identifier: GPL-2.0
/* Loading, and /dev/khv. */

#include "khv.h"

#include <linux/module.h>
#include <linux/slab.h>
#include <linux/uaccess.h>

struct khv_guest *khv_guests[KHV_MAX_GUESTS + 1];
DEFINE_MUTEX(khv_mutex);

/*
 * The module loads even where no guest can run, so that the tools can say why.
 */
static struct khv_refusal problem;
static u32 pmp_entries;
static u64 firmware_features;
static struct miscdevice khv_device;

/* How every request about one guest begins. */
struct about {
	struct khv_refusal refusal;
	u32 guest;
};

static void describe(struct khv_info *info)
{
	*info = (struct khv_info){ .problem = problem,
				   .abi_version = KHV_ABI_VERSION };
	if (problem.reason)
		return;
	info->pmp_entries = pmp_entries;
	info->doorbell = khv_doorbell_is_interrupt();
	info->window_base = khv_control;
	khv_memory_info(info);
	khv_for_each_guest(guest)
		info->guests |= guest->destroyed ? 0 : BIT(guest->number);
}

u64 khv_all_features(void)
{
	u64 bits = firmware_features &
		   ~(u64)(KHV_FEATURE_VM_GUESTS | KHV_FEATURE_PASS_THROUGH);

	if (KHV_HAS_VM_GUESTS)
		bits |= KHV_FEATURE_VM_GUESTS;
	if (KHV_HAS_PASS_THROUGH)
		bits |= KHV_FEATURE_PASS_THROUGH;
	if (!KHV_HAS_CHANNELS)
		bits &= ~(u64)KHV_FEATURE_CHANNELS;
	if (!KHV_HAS_DEBUGGING)
		bits &= ~(u64)KHV_FEATURE_DEBUGGING;
	if (!KHV_HAS_IMSIC)
		bits &= ~(u64)KHV_FEATURE_IMSIC;
	return bits;
}

int khv_require(u64 feature, struct khv_refusal *refusal)
{
	return khv_all_features() & feature ?
		       0 :
		       khv_refuse(refusal, KHV_REFUSED_NOT_BUILT, feature);
}

/* Waits on daemons, so other guests' requests must not wait on it. */
static int prepare(struct khv_guest *guest, struct khv_prepare *request)
{
	int err;

	kref_get(&guest->ref);
	mutex_unlock(&khv_mutex);
	err = khv_slots_prepare(guest, request);
	khv_guest_put(guest);
	mutex_lock(&khv_mutex);
	return err;
}

/*
 * A user's buffer is copied without the lock. It can lie in a VM guest's page
 * that waits for a frame, which only another request would free.
 */
static void *fetch_note(struct khv_commit *request)
{
	void *note;

	if (request->length > KHV_NOTE_SIZE)
		return ERR_PTR(khv_refuse(&request->refusal,
					  KHV_REFUSED_ARGUMENT,
					  request->length));
	mutex_unlock(&khv_mutex);
	note = vmemdup_user(u64_to_user_ptr(request->note), request->length);
	mutex_lock(&khv_mutex);
	return note;
}

static int read_note(struct khv_guest *guest, struct khv_read_note *request)
{
	u32 length = min_t(u32, guest->records->note_length, KHV_NOTE_SIZE),
	    room = request->length;
	void *note __free(kvfree) =
		kvmemdup(guest->records->note, length, GFP_KERNEL);
	unsigned long missed;

	request->length = length;
	if (room < length)
		return khv_refuse(&request->refusal, KHV_REFUSED_ARGUMENT,
				  length);
	if (!note)
		return -ENOMEM;
	mutex_unlock(&khv_mutex);
	missed = copy_to_user(u64_to_user_ptr(request->note), note, length);
	mutex_lock(&khv_mutex);
	return missed ? -EFAULT : 0;
}

static int guest_request(struct file *file, unsigned int cmd, void *request)
{
	void *note __free(kvfree) = NULL;
	struct about *about = request;
	struct khv_guest *guest = NULL;

	if (cmd == KHV_IOCTL_COMMIT)
		note = fetch_note(request);
	if (IS_ERR(note))
		return PTR_ERR(note);
	if (about->guest <= KHV_MAX_GUESTS)
		guest = khv_guests[about->guest];
	if (!guest || guest->destroyed)
		return khv_refuse(request, KHV_REFUSED_NO_GUEST, about->guest);
	if (cmd == KHV_IOCTL_READ_NOTE)
		return read_note(guest, request);
	if (guest->creator &&
	    (guest->creator != file || cmd == KHV_IOCTL_START))
		return khv_refuse(request, KHV_REFUSED_STATE,
				  KHV_STATE_CREATING);

	switch (cmd) {
	case KHV_IOCTL_COMMIT:
		return khv_guest_commit(guest, request, note);
	case KHV_IOCTL_PREPARE:
		return prepare(guest, request);
	case KHV_IOCTL_START:
		return khv_guest_start(guest, request);
	case KHV_IOCTL_STOP:
		return khv_guest_stop(guest, request);
	case KHV_IOCTL_ADD_DEVICE:
		if (!KHV_HAS_PASS_THROUGH)
			return khv_refuse(request, KHV_REFUSED_NOT_BUILT,
					  KHV_FEATURE_PASS_THROUGH);
		return khv_device_add(guest, request);
	case KHV_IOCTL_JOIN_CHANNEL:
		if (khv_require(KHV_FEATURE_CHANNELS, request) ||
		    !KHV_HAS_CHANNELS)
			return -ECANCELED;
		return khv_channel_join(guest, request);
	case KHV_IOCTL_ADD_FILES:
		if (khv_require(KHV_FEATURE_IMSIC, request) || !KHV_HAS_IMSIC)
			return -ECANCELED;
		return khv_files_add(guest, request);
	case KHV_IOCTL_SET_WATCHDOG:
		guest->page->watchdog =
			((struct khv_set_watchdog *)request)->milliseconds;
		return khv_require(KHV_FEATURE_WATCHDOG, request);
	case KHV_IOCTL_RESIZE:
		return khv_guest_resize(guest, request);
	}
	return khv_guest_destroy(guest, request);
}

static int board_request(struct file *file, unsigned int cmd, void *request)
{
	switch (cmd) {
	case KHV_IOCTL_INFO:
		describe(request);
		return 0;
	case KHV_IOCTL_FEATURES:
		((struct khv_features *)request)->bits = khv_all_features();
		return 0;
	case KHV_IOCTL_LAYOUT:
		*(struct khv_layout *)request = khv_layout;
		return 0;
	case KHV_IOCTL_CLUSTERS:
		memset(request, 0, sizeof(struct khv_clusters));
		if (KHV_HAS_VM_GUESTS)
			khv_clusters_list(request);
		return 0;
	case KHV_IOCTL_CHANNELS:
		memset(request, 0, sizeof(struct khv_channels));
		if (KHV_HAS_CHANNELS)
			khv_channels_list(request);
		return 0;
	case KHV_IOCTL_HARTS:
		return problem.reason ? -EOPNOTSUPP : khv_harts_list(request);
	}
	if (problem.reason)
		return khv_refuse(request, problem.reason, problem.detail);

	switch (cmd) {
	case KHV_IOCTL_TOUCH:
		return khv_touch(request);
	case KHV_IOCTL_CLOCKS:
		return KHV_HAS_PASS_THROUGH ? khv_device_clocks(request) :
					      -ENOTTY;
	case KHV_IOCTL_SET_POOL:
		return khv_harts_set_pool(request);
	case KHV_IOCTL_CREATE:
		return khv_guest_create(file, request);
	case KHV_IOCTL_CREATE_CLUSTER:
	case KHV_IOCTL_DESTROY_CLUSTER:
		if (!KHV_HAS_VM_GUESTS)
			return khv_refuse(request, KHV_REFUSED_NOT_BUILT,
					  KHV_FEATURE_VM_GUESTS);
		if (cmd == KHV_IOCTL_CREATE_CLUSTER)
			return khv_cluster_create(khv_device.this_device,
						  request);
		return khv_cluster_destroy(request);
	case KHV_IOCTL_CREATE_CHANNEL:
	case KHV_IOCTL_DESTROY_CHANNEL:
		if (khv_require(KHV_FEATURE_CHANNELS, request) ||
		    !KHV_HAS_CHANNELS)
			return -ECANCELED;
		return khv_channel_request(cmd, request);
	case KHV_IOCTL_JOIN_CHANNEL:
	case KHV_IOCTL_SET_WATCHDOG:
	case KHV_IOCTL_COMMIT:
	case KHV_IOCTL_READ_NOTE:
	case KHV_IOCTL_PREPARE:
	case KHV_IOCTL_START:
	case KHV_IOCTL_STOP:
	case KHV_IOCTL_DESTROY:
	case KHV_IOCTL_RESIZE:
	case KHV_IOCTL_ADD_DEVICE:
	case KHV_IOCTL_ADD_FILES:
		return guest_request(file, cmd, request);
	}
	return -ENOTTY;
}

/*
 * For both kinds of node. "handle" runs under the lock, on a copy that then
 * goes back.
 */
long khv_ioctl(struct file *file, unsigned int cmd, unsigned long arg,
	       struct mutex *lock,
	       int (*handle)(struct file *file, unsigned int cmd,
			     void *request))
{
	void *request __free(kfree) = kzalloc(
		_IOC_SIZE(cmd) + sizeof(struct khv_refusal), GFP_KERNEL);
	int err;

	if (_IOC_TYPE(cmd) != _IOC_TYPE(KHV_IOCTL_INFO))
		return -ENOTTY;
	if (!request)
		return -ENOMEM;
	if (copy_from_user(request, (void __user *)arg, _IOC_SIZE(cmd)))
		return -EFAULT;
	/* Every other request begins with its refusal, or is all output. */
	if (cmd != KHV_IOCTL_BIND)
		memset(request, 0, sizeof(struct khv_refusal));
	if (mutex_lock_killable(lock))
		return -EINTR;
	err = handle(file, cmd, request);
	mutex_unlock(lock);
	if (err != -ENOTTY &&
	    copy_to_user((void __user *)arg, request, _IOC_SIZE(cmd)))
		return -EFAULT;
	return err;
}

static long board_ioctl(struct file *file, unsigned int cmd, unsigned long arg)
{
	return khv_ioctl(file, cmd, arg, &khv_mutex, board_request);
}

/* A creator that dies half-way leaves nothing behind. */
static int khv_release(struct inode *inode, struct file *file)
{
	struct khv_destroy request = {};

	guard(mutex)(&khv_mutex);
	khv_for_each_guest(guest) {
		if (guest->creator == file)
			khv_guest_destroy(guest, &request);
	}
	return 0;
}

static const struct file_operations khv_fops = {
	.owner = THIS_MODULE,
	.unlocked_ioctl = board_ioctl,
	.release = khv_release,
};

static struct miscdevice khv_device = {
	.minor = MISC_DYNAMIC_MINOR,
	.name = "khv",
	.mode = 0600,
	.fops = &khv_fops,
};

static struct khv_refusal probe_firmware(void)
{
	struct sbiret ret;

	if (sbi_probe_extension(KHV_SBI_EXTENSION) <= 0)
		return (struct khv_refusal){ KHV_REFUSED_NO_FIRMWARE };
	ret = khv_sbi(KHV_SBI_VERSION, 0, 0, 0);
	if (ret.error)
		return (struct khv_refusal){ KHV_REFUSED_CALLER };
	if (ret.value != KHV_ABI_VERSION)
		return (struct khv_refusal){ KHV_REFUSED_ABI_VERSION,
					     ret.value };
	/* Firmware that lacks this call has no optional feature. */
	ret = khv_sbi(KHV_SBI_FEATURES, 0, 0, 0);
	firmware_features = ret.error ? 0 : ret.value;
	ret = khv_sbi(KHV_SBI_PROBE, 0, 0, 0);
	if (ret.error)
		return (struct khv_refusal){ ret.value };
	pmp_entries = ret.value;
	return (struct khv_refusal){};
}

/*
 * Sets the pool up, unless it returns a reason why no guest can be managed
 * here.
 */
static struct khv_refusal probe_board(struct device_node *node)
{
	struct khv_refusal refusal = probe_firmware();

	if (refusal.reason)
		return refusal;
	refusal = khv_layout_init(node);
	if (refusal.reason)
		return refusal;
	if (khv_memory_init())
		return (struct khv_refusal){ KHV_REFUSED_NO_POOL };
	refusal = khv_guests_check_inherited();
	if (refusal.reason)
		khv_memory_exit();
	return refusal;
}

/*
 * An earlier root may have left the IOMMU running on tables in the pool's last
 * grain. A guest that was given that memory could steer every device's DMA.
 */
static void avoid_iommu_tables(void)
{
	struct device_node *iommu __free(device_node) =
		of_find_compatible_node(NULL, NULL, "riscv,iommu");

	if (iommu)
		khv_memory_claim(khv_memory_last_grain(), KHV_MEMORY_GRAIN,
				 false);
}

static int start_parts(void)
{
	struct device_node *node __free(device_node) =
		of_find_compatible_node(NULL, NULL, "khv,root");
	int err;

	problem = probe_board(node);
	if (problem.reason) {
		pr_warn("no guest can run here (reason %llu): run khv doctor\n",
			problem.reason);
		return 0;
	}

	err = khv_harts_init();
	if (err)
		goto exit_memory;
	err = khv_doorbell_init(node);
	if (err)
		goto exit_harts;
	if (KHV_HAS_PASS_THROUGH) {
		khv_iommu_init();
		khv_domain_init();
	} else {
		avoid_iommu_tables();
	}
	return 0;

exit_harts:
	khv_harts_exit();
exit_memory:
	khv_memory_exit();
	return err;
}

static void stop_parts(void)
{
	if (problem.reason)
		return;
	if (KHV_HAS_PASS_THROUGH)
		khv_dma_exit();
	khv_doorbell_exit();
	khv_harts_exit();
	khv_memory_exit();
}

static int __init khv_init(void)
{
	int err = start_parts();

	if (err)
		return err;
	guard(mutex)(&khv_mutex);
	err = misc_register(&khv_device);
	if (err) {
		stop_parts();
	} else if (!problem.reason) {
		if (KHV_HAS_CHANNELS)
			khv_channels_adopt();
		khv_guests_adopt();
		if (KHV_HAS_PASS_THROUGH)
			khv_dma_watch();
	}
	return err;
}

/*
 * Each guest, cluster and channel holds a reference to the module, so there is none now.
 */
static void __exit khv_exit(void)
{
	struct khv_set_pool none = {};

	misc_deregister(&khv_device);
	khv_guests_exit();
	if (!problem.reason) {
		guard(mutex)(&khv_mutex);
		khv_harts_set_pool(&none);
	}
	stop_parts();
}

module_init(khv_init);
module_exit(khv_exit);
MODULE_DESCRIPTION("Lends harts and memory to KHV guests");
MODULE_LICENSE("GPL");
