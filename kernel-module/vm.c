// SPDX-License-Identifier: GPL-2.0
/*
 * Making and starting a VM guest: the tables that its hypervisor and its
 * devices are given.
 */

#include "vm.h"

#include <linux/sizes.h>
#include <linux/slab.h>

/* For its channels, its interrupt files, and the registers of devices that it owns. */
#define DEVICE_TABLES 10

struct device_tables {
	struct khv_stage2 stage2;
	void *next, *end;
};

static void *next_device_table(struct khv_stage2 *stage2)
{
	struct device_tables *tables =
		container_of(stage2, struct device_tables, stage2);

	if (tables->next == tables->end)
		return NULL;
	tables->next += PAGE_SIZE;
	return tables->next - PAGE_SIZE;
}

/*
 * The hypervisor maps only memory. Devices' registers and channels are mapped here, once for
 * each start. The tables are built apart and then copied in, as building reads
 * back what it wrote.
 */
static bool map_extras(struct khv_vm *vm)
{
	size_t size = KHV_VM_ROOT_SIZE + DEVICE_TABLES * PAGE_SIZE;
	u32 count = vm->extra_count + vm->guest->file_count;
	u64 *copy __free(kfree) = count ? kzalloc(size, GFP_KERNEL) : NULL;
	struct device_tables tables = {
		{ copy, next_device_table },
		(void *)copy + KHV_VM_ROOT_SIZE,
		(void *)copy + size,
	};
	u64 moved = (virt_to_pfn(vm->tables) - virt_to_pfn(copy)) << 10;

	if (!copy)
		return !count;
	for (struct khv_file *file = vm->guest->files;
	     file < vm->guest->files + vm->guest->file_count; file++) {
		if (!khv_stage2_map(&tables.stage2, file->address,
				    file->physical, PAGE_SIZE))
			return false;
	}
	for (struct khv_extra *extra = vm->extras;
	     extra < vm->extras + vm->extra_count; extra++) {
		if (!khv_stage2_map(&tables.stage2, extra->address,
				    extra->range.base, extra->range.size))
			return false;
	}
	/* An entry with no permission bit points to a table. */
	for (size_t i = 0; i < size / sizeof(u64); i++)
		((u64 *)vm->tables)[i] =
			copy[i] + ((copy[i] & 0xf) == 1 ? moved : 0);
	return true;
}

static int add_extra(struct khv_vm *vm, u64 address, struct khv_range range,
		     struct khv_refusal *refusal)
{
	/*
	 * The hypervisor owns the root table's entries for the guest's memory.
	 */
	u64 end = round_up(KHV_VM_MEMORY_BASE + PFN_PHYS(vm->pages), SZ_1G);
	u64 start =
		vm->guest->file_count ? KHV_VM_FILES_BASE : KHV_VM_WINDOW_BASE;
	bool taken = address < end && address + range.size > start;

	for (u32 i = 0; i < vm->extra_count; i++)
		taken |= address < vm->extras[i].address +
					   vm->extras[i].range.size &&
			 address + range.size > vm->extras[i].address;
	if (taken || vm->extra_count == ARRAY_SIZE(vm->extras))
		return khv_refuse(refusal, KHV_REFUSED_RANGE, address);
	vm->extras[vm->extra_count++] = (struct khv_extra){ address, range };
	return map_extras(vm) ?
		       0 :
		       khv_refuse(refusal, KHV_REFUSED_CLUSTER_TABLES, 0);
}

int khv_vm_add_registers(struct khv_vm *vm, struct khv_range range,
			 struct khv_refusal *refusal)
{
	return add_extra(vm, range.base, range, refusal);
}

/*
 * Turns a channel's base into the guest's address for it. Whole grains need the
 * fewest tables. The hart's PMP has the exact size, and whether it may write.
 */
int khv_vm_add_channel(struct khv_vm *vm, struct khv_range *memory,
		       struct khv_refusal *refusal)
{
	struct khv_range grains = { memory->base,
				    round_up(memory->size, KHV_MEMORY_GRAIN) };

	memory->base = KHV_VM_CHANNELS_BASE + vm->channels_size;
	vm->channels_size += grains.size;
	return add_extra(vm, memory->base, grains, refusal);
}

/*
 * Where a byte of the guest's memory is, if its page has a frame. Only a request
 * that holds the guest's mutex takes a frame away.
 */
void *khv_vm_address(struct khv_vm *vm, u64 offset)
{
	u32 frame = READ_ONCE(vm->map[PFN_DOWN(offset)]);

	return frame > KHV_VM_PAGE_LAZY ?
		       phys_to_virt(PFN_PHYS(frame)) + offset_in_page(offset) :
		       NULL;
}

/*
 * A device cannot wait for a page, so its guest has them all, and keeps them.
 */
int khv_vm_pin(struct khv_vm *vm, struct khv_refusal *refusal)
{
	guard(mutex)(&vm->guest->mutex);
	guard(mutex)(&vm->cluster->mutex);
	if (vm->holes || vm->lazy || (vm->minimum && vm->minimum != vm->pages))
		return khv_refuse(refusal, KHV_REFUSED_NOT_PINNED, 0);
	vm->minimum = vm->pages;
	vm->pinned = true;
	return 0;
}

/* Maps a pinned guest's memory as the guest sees it. */
bool khv_vm_map_all(struct khv_vm *vm, khv_mapper *map, void *tables)
{
	for (u32 first = 0, end; first < vm->pages; first = end) {
		for (end = first + 1;
		     end < vm->pages && vm->map[end] == vm->map[end - 1] + 1;)
			end++;
		if (!map(tables, KHV_VM_MEMORY_BASE + PFN_PHYS(first),
			 PFN_PHYS(vm->map[first]), PFN_PHYS(end - first)))
			return false;
	}
	return true;
}

int khv_vm_check_traits(struct khv_vm *vm, u32 traits,
			struct khv_refusal *refusal)
{
	u32 *image = phys_to_virt(vm->cluster->ranges[0].base);

	if ((traits & KHV_TRAIT_VIRT &&
	     image[1] != KHV_HYPERVISOR_KNOWS_VIRT) ||
	    (traits & (KHV_TRAIT_PCI | KHV_TRAIT_IMSIC) &&
	     image[4] != KHV_HYPERVISOR_KNOWS_PCI))
		return khv_refuse(refusal, KHV_REFUSED_NO_HYPERVISOR, 0);
	return 0;
}

/* Turns a start of the guest into a start of the hypervisor. */
int khv_vm_aim(struct khv_vm *vm, u64 *entry, u64 *argument,
	       struct khv_refusal *refusal)
{
	u32 traits = vm->guest->page->traits;

	if (khv_vm_check_traits(vm, traits, refusal))
		return -ECANCELED;
	if (*entry - KHV_VM_MEMORY_BASE >= PFN_PHYS(vm->pages))
		return khv_refuse(refusal, KHV_REFUSED_RANGE, *entry);

	guard(mutex)(&vm->cluster->mutex);
	if (vm->lost_writes)
		return khv_refuse(refusal, KHV_REFUSED_CLUSTER_FULL,
				  PFN_PHYS(vm->cluster->unpromised));
	vm->waiting = false;
	memset(vm->tables, 0, vm->tables_size);
	if (!map_extras(vm))
		return -ENOMEM;
	memcpy(phys_to_virt(vm->layout.map), vm->map, vm->pages * sizeof(u32));
	memset32(phys_to_virt(vm->layout.stale), 1, vm->pages / CHUNK);
	*vm->shared = vm->layout;
	vm->shared->traits = traits;
	vm->shared->generation = vm->generation = 1;
	vm->shared->harts[0] =
		(struct khv_vm_hart){ .entry = *entry, .argument = *argument };
	*entry = vm->cluster->ranges[0].base;
	*argument = virt_to_phys(vm->shared);
	return 0;
}

/* Places the tables one after the other from base, and returns their size. */
static size_t lay_out(struct khv_vm *vm, phys_addr_t base)
{
	struct khv_vm_page *layout = &vm->layout;
	u32 chunks = vm->pages / CHUNK;

	layout->pages = vm->pages;
	layout->hart_count =
		min_t(u32, num_possible_cpus(), KHV_MAX_GUEST_HARTS);
	layout->root = base;
	layout->stacks =
		base + KHV_VM_ROOT_SIZE + (DEVICE_TABLES + 1) * PAGE_SIZE;
	layout->middle =
		layout->stacks + layout->hart_count * KHV_VM_STACK_SIZE;
	layout->leaves = layout->middle + PAGE_ALIGN(chunks * sizeof(u64));
	layout->map = layout->leaves + vm->pages * sizeof(u64);
	layout->stale = layout->map + vm->pages * sizeof(u32);
	return layout->stale + chunks * sizeof(u32) - base;
}

static void vm_free(struct khv_vm *vm)
{
	if (vm->dummy)
		__free_page(vm->dummy);
	kvfree(vm->map);
	kvfree(vm->leaving);
	kfree(vm);
}

static int reserve(struct khv_vm *vm, u32 allowance,
		   struct khv_refusal *refusal)
{
	struct khv_cluster *cluster = vm->cluster;

	guard(mutex)(&cluster->mutex);
	if (allowance > cluster->unpromised)
		return khv_refuse(refusal, KHV_REFUSED_CLUSTER_FULL,
				  PFN_PHYS(cluster->unpromised));
	vm->tables_size = lay_out(vm, 0);
	vm->tables = khv_tables_take(cluster, vm->tables_size);
	if (!vm->tables)
		return khv_refuse(refusal, KHV_REFUSED_CLUSTER_TABLES,
				  vm->tables_size);
	lay_out(vm, virt_to_phys(vm->tables));
	vm->shared = phys_to_virt(vm->layout.stacks) - PAGE_SIZE;
	khv_vm_set_allowance(vm, allowance);
	return 0;
}

int khv_vm_create(struct khv_guest *guest, struct khv_create *request)
{
	struct khv_cluster *cluster = khv_cluster(request->cluster);
	u64 at_first = request->min_memory ? request->min_memory :
					     request->memory_size;
	struct khv_vm *vm;
	int err;

	if (!cluster)
		return khv_refuse(&request->refusal, KHV_REFUSED_NO_CLUSTER,
				  request->cluster);
	if (request->memory_size > KHV_VM_MEMORY_MAX ||
	    at_first > request->memory_size || !PAGE_ALIGNED(at_first) ||
	    (request->flags & KHV_CREATE_FIXED_BASE &&
	     request->memory_base != KHV_VM_MEMORY_BASE))
		return khv_refuse(&request->refusal, KHV_REFUSED_ARGUMENT, 0);
	vm = kzalloc(sizeof(*vm), GFP_KERNEL);
	if (!vm)
		return -ENOMEM;

	INIT_DELAYED_WORK(&vm->want, khv_vm_serve_wants);
	vm->guest = guest;
	vm->cluster = cluster;
	vm->pages = vm->holes = PFN_DOWN(request->memory_size);
	vm->minimum = PFN_DOWN(request->min_memory);
	vm->map = kvcalloc(vm->pages, sizeof(u32), GFP_KERNEL);
	vm->leaving = kvcalloc(vm->pages, sizeof(u32), GFP_KERNEL);
	vm->dummy = alloc_page(GFP_KERNEL | __GFP_ZERO);
	if (vm->map && vm->leaving && vm->dummy)
		err = reserve(vm, PFN_DOWN(at_first), &request->refusal);
	else
		err = -ENOMEM;
	if (err) {
		vm_free(vm);
		return err;
	}
	khv_vm_make_lazy(vm);
	request->memory_base = KHV_VM_MEMORY_BASE;
	guest->vm = vm;
	return 0;
}

/*
 * Frees a destroyed guest's frames, and returns true with the last. Pinned ones
 * take another call.
 */
bool khv_vm_reclaim(struct khv_vm *vm)
{
	bool done;

	cancel_delayed_work_sync(&vm->want);
	done = khv_vm_strip(vm);
	scoped_guard(mutex, &vm->cluster->mutex) {
		vm->minimum = 0;
		khv_vm_set_allowance(vm, 0);
		if (done)
			khv_tables_give(vm->cluster, vm->tables,
					vm->tables_size);
	}
	if (done) {
		vm->guest->vm = NULL;
		vm_free(vm);
	}
	return done;
}
