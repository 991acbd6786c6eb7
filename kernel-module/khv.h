/* SPDX-License-Identifier: GPL-2.0 */
/*
 * khv.ko: the root's side of KHV. Mechanism only; the khv command has the
 * policy.
 *
 * Locks, in order: khv_mutex (which guests exist, memory, harts), a guest's
 * mutex (its slots and records), its mapping_sem, its cluster's mutex, and the
 * doorbell's spinlock.
 */

#ifndef KHV_H
#define KHV_H

#define pr_fmt(fmt) "khv: " fmt

#include <linux/interrupt.h>
#include <linux/kref.h>
#include <linux/miscdevice.h>
#include <linux/mutex.h>
#include <linux/of.h>
#include <linux/poll.h>
#include <linux/rwsem.h>
#include <linux/workqueue.h>
#include <asm/sbi.h>

#include "khv_abi.h"

/*
 * The build options. Each call into an optional file stands behind a test of
 * its option, so the compiler drops the call when the file is left out.
 */
#define KHV_HAS_VM_GUESTS    IS_ENABLED(CONFIG_KHV_VM_GUESTS)
#define KHV_HAS_PASS_THROUGH IS_ENABLED(CONFIG_KHV_PASS_THROUGH)
#define KHV_HAS_CHANNELS     IS_ENABLED(CONFIG_KHV_CHANNELS)
#define KHV_HAS_DEBUGGING    IS_ENABLED(CONFIG_KHV_DEBUGGING)
#define KHV_HAS_IMSIC	     IS_ENABLED(CONFIG_KHV_IMSIC)

/*
 * How often a hart or a process that waits for a frame of a full cluster tries
 * again.
 */
#define KHV_FRAME_RETRY (HZ / 100)

struct vm_fault;

struct khv_irqfd {
	struct eventfd_ctx *eventfd;
	wait_queue_entry_t wait;
	poll_table table;
	struct khv_guest *guest;
	u32 slot, bits;
	u32 *message; /* in the slot's page, if it is one */
};

struct khv_slot {
	struct file *holder;
	struct pid *pid;
	/*
	 * One for each bit of the FIFO. Changed under the doorbell's lock too.
	 */
	struct eventfd_ctx *wakes[KHV_MAX_QUEUES + 1];
	/* One for each bit of InterruptStatus, and then each message. */
	struct khv_irqfd irqfds[2 + KHV_MESSAGE_CONFIG + 1];
};

struct khv_guest {
	struct kref ref;
	u32 number;
	void *block;
	struct khv_guest_page *page;
	struct khv_records *records;
	struct khv_vm *vm;    /* of a VM guest */
	struct file *creator; /* until it is committed */
	struct file *debugger;
	/* A device or a channel was added half-way, so it cannot be committed. */
	bool spoilt;
	struct list_head devices;
	u64 *dma_tables;
	u64 dma_faults_logged;
	/* Its harts' interrupt files, and where it has each. */
	struct khv_file {
		u64 address, physical;
		void __iomem *mapped;
	} files[KHV_MAX_GUEST_HARTS];
	u32 file_count;
	bool destroyed; /* set under khv_mutex and its own */

	struct mutex mutex;
	struct khv_slot slots[KHV_MAX_SLOTS];
	atomic_t changes;
	wait_queue_head_t changed;

	struct rw_semaphore mapping_sem;
	/* Its address space holds every mapping of the guest. */
	struct file *anchor;
	bool revoked;

	struct miscdevice node;
	char name[8];
};

struct khv_cluster {
	u32 number;
	char name[KHV_CLUSTER_NAME_SIZE];
	struct khv_range ranges[KHV_MAX_RANGES];
	u32 frames;
	u32 arena; /* the first frames are the hypervisor's */

	struct mutex mutex;
	unsigned long *used;
	u32 lowest_free; /* no guest's frame below this is free */
	u32 free, unpromised;
};

struct khv_stage2 {
	u64 *root;
	/* A zeroed page, or NULL. */
	void *(*new_table)(struct khv_stage2 *tables);
};

/* What can confine a device's DMA, and its name for the device. */
struct khv_fence {
	enum {
		KHV_FENCE_NONE,
		KHV_FENCE_IOMMU,
		KHV_FENCE_DOMAIN,
		KHV_FENCE_IOPMP
	} kind;
	u32 id;
	struct iommu_domain *domain;
	bool claimed; /* from Linux's IOMMU driver */
};

/* One of the root's devices, while a guest owns it. */
struct khv_device {
	struct list_head link;
	struct device *device;
	bool had_driver, enabled, has_interrupt;
	struct khv_fence fence;
	struct khv_range claimed[KHV_DEVICE_RANGES];
	u32 bars[KHV_DEVICE_RANGES]; /* a PCI function's, as the root set them */
	u64 reset_after;	     /* this many of its guest's starts */
	struct clk_bulk_data *clocks;
	int clock_count;
	struct reset_control *resets;
};

/* Maps a range that overlaps none mapped before into some kind of tables. */
typedef bool khv_mapper(void *tables, u64 address, u64 physical, u64 size);

/*
 * Indexed by number. A destroyed guest stays until its memory is back in the
 * pool.
 */
extern struct khv_guest *khv_guests[KHV_MAX_GUESTS + 1];
extern struct mutex khv_mutex;

#define khv_for_each_guest(guest)                         \
	for (struct khv_guest **at_ = khv_guests, *guest; \
	     at_ <= khv_guests + KHV_MAX_GUESTS; at_++)   \
		if (!(guest = *at_)) {                    \
		} else

static inline struct sbiret khv_sbi(int function, u64 a0, u64 a1, u64 a2)
{
	return sbi_ecall(KHV_SBI_EXTENSION, function, a0, a1, a2, 0, 0, 0);
}

static __always_inline bool khv_is_vm(const struct khv_guest *guest)
{
	return KHV_HAS_VM_GUESTS && guest->vm;
}

static inline struct khv_slot_page *khv_slot_page(struct khv_guest *guest,
						  u32 slot)
{
	return guest->block + KHV_BLOCK_SLOTS + slot * KHV_SLOT_SIZE;
}

static inline void khv_guest_changed(struct khv_guest *guest)
{
	/*
	 * Pairs with the acquire in node.c: whoever sees the count sees the
	 * change.
	 */
	smp_mb__before_atomic();
	atomic_inc(&guest->changes);
	wake_up_all(&guest->changed);
}

static inline int khv_refuse(struct khv_refusal *refusal, u64 reason,
			     u64 detail)
{
	*refusal = (struct khv_refusal){ reason, detail };
	return -ECANCELED;
}

/* Calls the firmware. If it refuses, detail goes with its reason. */
static inline int khv_ask(struct khv_refusal *refusal, u64 detail, int function,
			  u64 a0, u64 a1, u64 a2)
{
	struct sbiret ret = khv_sbi(function, a0, a1, a2);

	return ret.error ? khv_refuse(refusal, ret.value, detail) : 0;
}

/* main.c */
u64 khv_all_features(void);
int khv_require(u64 feature, struct khv_refusal *refusal);
long khv_ioctl(struct file *file, unsigned int cmd, unsigned long arg,
	       struct mutex *lock,
	       int (*handle)(struct file *file, unsigned int cmd,
			     void *request));

/* guest.c. All but the first three and the last two need khv_mutex. */
void khv_guest_put(struct khv_guest *guest);
u32 khv_guest_state(struct khv_guest *guest, u32 *stop_reason);
bool khv_guest_is_idle(struct khv_guest *guest);
int khv_guest_create(struct file *creator, struct khv_create *request);
int khv_guest_commit(struct khv_guest *guest, struct khv_commit *request,
		     const void *note);
int khv_guest_start(struct khv_guest *guest, struct khv_start *request);
int khv_guest_stop(struct khv_guest *guest, struct khv_stop *request);
int khv_guest_resize(struct khv_guest *guest, struct khv_resize *request);
int khv_guest_destroy(struct khv_guest *guest, struct khv_destroy *request);
void khv_guests_adopt(void);
struct khv_refusal khv_guests_check_inherited(void);
void khv_guests_exit(void);

/* harts.c. Those that move harts need khv_mutex. */
int khv_harts_init(void);
void khv_harts_exit(void);
int khv_hart_of(unsigned int cpu);
int khv_harts_list(struct khv_harts *list);
void khv_harts_of(u32 guest, u64 *reserved, u64 *running);
int khv_harts_set_pool(struct khv_set_pool *request);
int khv_harts_reserve(struct khv_guest *guest, u32 count, u64 ids,
		      struct khv_refusal *refusal);
void khv_harts_release(struct khv_guest *guest, u32 keep);

/* layout.c */
extern struct khv_layout khv_layout;
struct khv_refusal khv_layout_init(struct device_node *node);
int khv_touch(struct khv_touch *request);

/* memory.c. Those that look at the pool need khv_mutex. */
extern phys_addr_t khv_control;
int khv_memory_init(void);
void khv_memory_exit(void);
void khv_memory_info(struct khv_info *info);
int khv_memory_find(struct khv_range *range, bool fixed,
		    struct khv_refusal *refusal);
u64 khv_memory_find_aligned(u64 size, u64 align);
u64 khv_memory_last_grain(void);
void khv_scrub_page(void *page);
void khv_memory_claim(u64 base, u64 size, bool scrub);
void khv_memory_free(u64 base, u64 size);
bool khv_memory_referenced(phys_addr_t base, u64 size);

/* cluster.c. Frames and tables need the cluster's mutex, the rest khv_mutex. */
u32 khv_frame_take(struct khv_cluster *cluster, u32 wish, u32 offset);
void khv_frame_give(struct khv_cluster *cluster, u32 frame);
void *khv_tables_take(struct khv_cluster *cluster, size_t size);
void khv_tables_give(struct khv_cluster *cluster, void *tables, size_t size);
struct khv_cluster *khv_cluster(u64 number);
int khv_cluster_create(struct device *device,
		       struct khv_create_cluster *request);
int khv_cluster_destroy(struct khv_destroy_cluster *request);
void khv_clusters_list(struct khv_clusters *list);

/* channel.c. All but the first need khv_mutex. */
void khv_channels_rung(void);
int khv_channel_request(unsigned int cmd, void *request);
int khv_channel_join(struct khv_guest *guest, struct khv_join_channel *request);
void khv_channels_list(struct khv_channels *list);
void khv_channels_adopt(void);

/* debug.c. All need the guest's mutex. */
int khv_debug_request(struct khv_guest *guest, struct file *file,
		      unsigned int cmd, void *request);
void khv_debug_forget(struct khv_guest *guest);
void khv_debug_end(struct khv_guest *guest);

/* device.c. All need khv_mutex. */
int khv_device_clocks(struct khv_clocks *request);
int khv_device_add(struct khv_guest *guest, struct khv_add_device *request);
void khv_devices_block(struct khv_guest *guest);
void khv_devices_return(struct khv_guest *guest);

/* function.c. The last two need the guest's mutex. */
int khv_device_reset(struct khv_device *lent);
void khv_functions_prepare(struct khv_guest *guest);
int khv_function_request(struct khv_guest *guest, struct khv_function *request);

/* files.c. All but the last need khv_mutex. */
int khv_files_add(struct khv_guest *guest, struct khv_add_files *request);
int khv_files_map(struct khv_guest *guest);
void khv_files_unmap(struct khv_guest *guest);
void khv_files_send(struct khv_guest *guest, u32 message);

/* dma.c, domain.c and iommu.c. All but the ends need khv_mutex. */
struct khv_fence khv_dma_fence_of(struct device *device);
bool khv_dma_map_all(struct khv_guest *guest, khv_mapper *map, void *tables);
int khv_dma_enclose(struct khv_guest *guest, struct khv_device *lent,
		    struct khv_refusal *refusal);
int khv_dma_stop(struct device *device, struct khv_fence fence);
void khv_dma_open(struct khv_device *lent);
void khv_dma_watch(void);
void khv_dma_exit(void);
bool khv_domain_can_fence(struct device *device);
int khv_domain_attach(struct khv_guest *guest, struct khv_device *lent,
		      struct khv_refusal *refusal);
void khv_domain_release(struct khv_device *lent);
void khv_domain_return(struct khv_device *lent);
void khv_domain_init(void);
void khv_domain_exit(void);
void khv_iommu_init(void);
bool khv_iommu_is(const struct device_node *candidate);
int khv_iommu_attach(struct khv_guest *guest, u32 id,
		     struct khv_refusal *refusal);
void khv_iommu_release(struct khv_guest *guest);
void khv_iommu_return(u32 id);
void khv_iommu_collect(void);
void khv_iommu_exit(void);

/* stage2.c */
khv_mapper khv_stage2_map;

/*
 * vm.c and pages.c. The first seven need khv_mutex, and the last six the
 * guest's.
 */
int khv_vm_create(struct khv_guest *guest, struct khv_create *request);
int khv_vm_add_registers(struct khv_vm *vm, struct khv_range range,
			 struct khv_refusal *refusal);
int khv_vm_add_channel(struct khv_vm *vm, struct khv_range *memory,
		       struct khv_refusal *refusal);
int khv_vm_pin(struct khv_vm *vm, struct khv_refusal *refusal);
bool khv_vm_map_all(struct khv_vm *vm, khv_mapper *map, void *tables);
int khv_vm_check_traits(struct khv_vm *vm, u32 traits,
			struct khv_refusal *refusal);
bool khv_vm_reclaim(struct khv_vm *vm);
void khv_vm_wants_pages(struct khv_vm *vm);
int khv_vm_insert(struct khv_vm *vm, struct vm_fault *vmf, struct page **pages,
		  unsigned long count);
void *khv_vm_address(struct khv_vm *vm, u64 offset);
void khv_vm_prepare(struct khv_vm *vm);
int khv_vm_aim(struct khv_vm *vm, u64 *entry, u64 *argument,
	       struct khv_refusal *refusal);
int khv_vm_move_pages(struct khv_vm *vm, struct khv_move_pages *request);
int khv_vm_allow(struct khv_vm *vm, struct khv_allow *request);
int khv_vm_usage(struct khv_vm *vm, struct khv_usage *usage);

/* node.c */
int khv_node_register(struct khv_guest *guest);
bool khv_node_mapped(struct khv_guest *guest);
void khv_node_unmap(struct khv_guest *guest, u64 offset, u64 size);
void khv_node_revoke(struct khv_guest *guest);

/* slot.c. All but khv_slots_prepare need the guest's mutex. */
int khv_slot_of(struct khv_guest *guest, struct file *file);
int khv_slot_attach(struct khv_guest *guest, struct file *file,
		    struct khv_attach *request);
int khv_slot_bind(struct khv_guest *guest, struct file *file,
		  const struct khv_bind *request);
void khv_slot_unbind(struct khv_slot *slot);
void khv_slot_release(struct khv_guest *guest, u32 index);
void khv_slot_info(struct khv_guest *guest, u32 index,
		   struct khv_slot_info *info);
int khv_slots_prepare(struct khv_guest *guest, struct khv_prepare *request);

/* ipi.c */
int khv_ipi_init(void (*rung)(void));
void khv_ipi_exit(void);

/* message.c */
bool khv_message_init(irq_handler_t rung);
void khv_message_exit(void);

/* doorbell.c */
int khv_doorbell_init(struct device_node *node);
void khv_doorbell_exit(void);
bool khv_doorbell_is_interrupt(void);
void khv_doorbell_listen(u32 number, struct khv_guest *guest);
void khv_doorbell_set_wake(struct khv_slot *slot, u32 bit,
			   struct eventfd_ctx *eventfd);

#endif
