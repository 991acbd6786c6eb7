// SPDX-License-Identifier: GPL-2.0
/* Loading, and /dev/khv. */

#include "khv.h"

#include <linux/module.h>
#include <linux/slab.h>
#include <linux/uaccess.h>

struct khv_guest *khv_guests[KHV_MAX_GUESTS + 1];
DEFINE_MUTEX(khv_mutex);

/* The module loads even where no guest can run, so that the tools can say why. */
static struct khv_refusal problem;
static u32 pmp_entries;
static struct miscdevice khv_device;

union khv_request {
	struct khv_refusal refusal;
	/* How every request about one guest begins. */
	struct {
		struct khv_refusal refusal;
		u32 guest;
	} about;
	struct khv_info info;
	struct khv_harts harts;
	struct khv_set_pool set_pool;
	struct khv_create create;
	struct khv_commit commit;
	struct khv_read_note read_note;
	struct khv_prepare prepare;
	struct khv_start start;
	struct khv_stop stop;
	struct khv_destroy destroy;
	struct khv_resize resize;
	struct khv_add_device add_device;
	struct khv_create_cluster create_cluster;
	struct khv_destroy_cluster destroy_cluster;
	struct khv_clusters clusters;
};

int khv_refuse(struct khv_refusal *refusal, u64 reason, u64 detail)
{
	*refusal = (struct khv_refusal){ reason, detail };
	switch (reason) {
	case KHV_REFUSED_NO_FIRMWARE ... KHV_REFUSED_NO_PMP:
	case KHV_REFUSED_NO_FENCE:
	case KHV_REFUSED_NO_H ... KHV_REFUSED_NO_HYPERVISOR:
		return -EOPNOTSUPP;
	case KHV_REFUSED_ARGUMENT:
	case KHV_REFUSED_RANGE:
	case KHV_REFUSED_HART_UNUSABLE:
		return -EINVAL;
	case KHV_REFUSED_NO_GUEST:
	case KHV_REFUSED_NO_CLUSTER:
	case KHV_REFUSED_NO_DEVICE:
		return -ENOENT;
	case KHV_REFUSED_GUEST_EXISTS:
	case KHV_REFUSED_CLUSTER_EXISTS:
		return -EEXIST;
	case KHV_REFUSED_NO_MEMORY:
	case KHV_REFUSED_PMP_ENTRIES:
	case KHV_REFUSED_NO_HARTS:
	case KHV_REFUSED_ROOT_PMP:
	case KHV_REFUSED_NO_SLOT:
	case KHV_REFUSED_FENCE_FULL:
	case KHV_REFUSED_CLUSTER_FULL ... KHV_REFUSED_CLUSTER_TABLES:
		return -ENOSPC;
	case KHV_REFUSED_SEALED:
		return -EPERM;
	}
	return -EBUSY;
}

/* Calls the firmware. If it refuses, detail goes with its reason. */
int khv_ask(struct khv_refusal *refusal, u64 detail, int function, u64 a0, u64 a1, u64 a2)
{
	struct sbiret ret = khv_sbi(function, a0, a1, a2);

	return ret.error ? khv_refuse(refusal, ret.value, detail) : 0;
}

static void describe(struct khv_info *info)
{
	struct khv_guest *guest;

	*info = (struct khv_info){ .problem = problem, .abi_version = KHV_ABI_VERSION };
	if (problem.reason)
		return;
	info->pmp_entries = pmp_entries;
	info->doorbell = khv_doorbell_is_interrupt();
	info->window_base = khv_control;
	khv_memory_info(info);
	khv_for_each_guest(guest, n)
		info->guests |= guest->destroyed ? 0 : BIT(n);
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

static int guest_request(struct file *file, unsigned int cmd, union khv_request *request)
{
	u32 number = request->about.guest;
	struct khv_guest *guest = number <= KHV_MAX_GUESTS ? khv_guests[number] : NULL;

	if (!guest || guest->destroyed)
		return khv_refuse(&request->refusal, KHV_REFUSED_NO_GUEST, number);
	if (cmd == KHV_IOCTL_READ_NOTE)
		return khv_guest_read_note(guest, &request->read_note);
	if (guest->creator && (guest->creator != file || cmd == KHV_IOCTL_START))
		return khv_refuse(&request->refusal, KHV_REFUSED_STATE, KHV_STATE_CREATING);

	switch (cmd) {
	case KHV_IOCTL_COMMIT:
		return khv_guest_commit(guest, &request->commit);
	case KHV_IOCTL_PREPARE:
		return prepare(guest, &request->prepare);
	case KHV_IOCTL_START:
		return khv_guest_start(guest, &request->start);
	case KHV_IOCTL_STOP:
		return khv_guest_stop(guest, &request->stop);
	case KHV_IOCTL_ADD_DEVICE:
		return khv_device_add(guest, &request->add_device);
	case KHV_IOCTL_RESIZE:
		return khv_guest_resize(guest, &request->resize);
	}
	return khv_guest_destroy(guest, &request->destroy);
}

static int dispatch(struct file *file, unsigned int cmd, union khv_request *request)
{
	request->refusal = (struct khv_refusal){};
	switch (cmd) {
	case KHV_IOCTL_INFO:
		describe(&request->info);
		return 0;
	case KHV_IOCTL_HARTS:
		if (problem.reason)
			return -EOPNOTSUPP;
		for (u32 hart = 0; hart < KHV_MAX_HARTS; hart++)
			request->harts.harts[hart] = khv_hart_info(hart);
		return 0;
	case KHV_IOCTL_CLUSTERS:
		khv_clusters_list(&request->clusters);
		return 0;
	}
	if (problem.reason)
		return khv_refuse(&request->refusal, problem.reason, problem.detail);

	switch (cmd) {
	case KHV_IOCTL_SET_POOL:
		return khv_harts_set_pool(&request->set_pool);
	case KHV_IOCTL_CREATE:
		return khv_guest_create(file, &request->create);
	case KHV_IOCTL_CREATE_CLUSTER:
		return khv_cluster_create(khv_device.this_device, &request->create_cluster);
	case KHV_IOCTL_DESTROY_CLUSTER:
		return khv_cluster_destroy(&request->destroy_cluster);
	case KHV_IOCTL_COMMIT:
	case KHV_IOCTL_READ_NOTE:
	case KHV_IOCTL_PREPARE:
	case KHV_IOCTL_START:
	case KHV_IOCTL_STOP:
	case KHV_IOCTL_DESTROY:
	case KHV_IOCTL_RESIZE:
	case KHV_IOCTL_ADD_DEVICE:
		return guest_request(file, cmd, request);
	}
	return -ENOTTY;
}

static long khv_ioctl(struct file *file, unsigned int cmd, unsigned long arg)
{
	union khv_request *request __free(kfree) = kzalloc(sizeof(*request), GFP_KERNEL);
	size_t size = _IOC_SIZE(cmd);
	int err;

	if (!request)
		return -ENOMEM;
	if (_IOC_TYPE(cmd) != _IOC_TYPE(KHV_IOCTL_INFO) || size > sizeof(*request))
		return -ENOTTY;
	if (copy_from_user(request, (void __user *)arg, size))
		return -EFAULT;
	if (mutex_lock_killable(&khv_mutex))
		return -EINTR;
	err = dispatch(file, cmd, request);
	mutex_unlock(&khv_mutex);
	if (err != -ENOTTY && copy_to_user((void __user *)arg, request, size))
		return -EFAULT;
	return err;
}

/* A creator that dies half-way leaves nothing behind. */
static int khv_release(struct inode *inode, struct file *file)
{
	struct khv_destroy request = {};
	struct khv_guest *guest;

	guard(mutex)(&khv_mutex);
	khv_for_each_guest(guest, n) {
		if (guest->creator == file)
			khv_guest_destroy(guest, &request);
	}
	return 0;
}

static const struct file_operations khv_fops = {
	.owner		= THIS_MODULE,
	.unlocked_ioctl	= khv_ioctl,
	.release	= khv_release,
};

static struct miscdevice khv_device = {
	.minor	= MISC_DYNAMIC_MINOR,
	.name	= "khv",
	.mode	= 0600,
	.fops	= &khv_fops,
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
		return (struct khv_refusal){ KHV_REFUSED_ABI_VERSION, ret.value };
	ret = khv_sbi(KHV_SBI_PROBE, 0, 0, 0);
	if (ret.error)
		return (struct khv_refusal){ ret.value };
	pmp_entries = ret.value;
	return (struct khv_refusal){};
}

static int start_parts(void)
{
	struct device_node *node __free(device_node) = of_find_compatible_node(NULL, NULL, "khv,root");
	int err;

	problem = probe_firmware();
	if (!problem.reason && khv_memory_init(node))
		problem.reason = KHV_REFUSED_NO_POOL;
	if (problem.reason) {
		pr_warn("no guest can run here (reason %llu): run khv doctor\n", problem.reason);
		return 0;
	}

	err = khv_harts_init();
	if (!err) {
		err = khv_doorbell_init(node);
		if (!err) {
			khv_iommu_init();
			return 0;
		}
		khv_harts_exit();
	}
	khv_memory_exit();
	return err;
}

static void stop_parts(void)
{
	if (problem.reason)
		return;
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
		khv_guests_adopt();
		khv_dma_watch();
	}
	return err;
}

/* Each guest and cluster holds a reference to the module, so there is none now. */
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
