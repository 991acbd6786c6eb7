// SPDX-License-Identifier: GPL-2.0
/*
 * A VM guest's page map, and how pages leave and enter it.
 *
 * The hypervisor can write all of its cluster, so nothing read from there is trusted: the map that
 * counts is our own, and the hypervisor gets a copy. The cluster's mutex guards both, and all counts.
 */

#include "khv.h"

#include <linux/io.h>
#include <linux/iopoll.h>
#include <linux/mm.h>
#include <linux/sizes.h>
#include <linux/slab.h>

#define CHUNK KHV_VM_CHUNK_PAGES
/* For the registers of devices that the guest owns. */
#define DEVICE_TABLES 8

struct khv_vm {
	struct khv_guest *guest;
	struct khv_cluster *cluster;
	u32 pages, holes, lazy;
	/* The cluster keeps "allowance" frames for the guest, which holds no more than that. */
	u32 minimum, allowance, held;
	bool pinned;	/* a device has its frames, so they stay */
	u32 *map;
	/* Frames of pages that were given up. They count as held until nothing can reach them. */
	u32 *leaving, leaving_count;
	struct page *dummy;
	struct work_struct want;

	struct khv_range registers[KHV_MAX_RANGES];
	u32 register_count;

	u64 generation;
	void *tables;
	size_t tables_size;
	struct khv_vm_page layout;	/* what *shared starts as */
	struct khv_vm_page *shared;
};

static bool has_frame(u32 entry)
{
	return entry > KHV_VM_PAGE_LAZY;
}

static void set_entry(struct khv_vm *vm, u32 page, u32 entry)
{
	vm->holes += (entry == KHV_VM_PAGE_HOLE) - (vm->map[page] == KHV_VM_PAGE_HOLE);
	vm->lazy += (entry == KHV_VM_PAGE_LAZY) - (vm->map[page] == KHV_VM_PAGE_LAZY);
	vm->map[page] = entry;
	/* Pairs with GStage::backing: the frame is zeroed before the guest can have it. */
	smp_store_release(&((u32 *)phys_to_virt(vm->layout.map))[page], entry);
}

static void set_allowance(struct khv_vm *vm, u64 wanted)
{
	u32 most = min(vm->pages, vm->allowance + vm->cluster->unpromised);
	u32 allowance = clamp_t(u64, wanted, max(vm->minimum, vm->held), most);

	vm->cluster->unpromised -= allowance - vm->allowance;
	vm->allowance = allowance;
}

/* Gives a frame to a page that has none, next to its neighbour's if it can. */
static bool back(struct khv_vm *vm, u32 page)
{
	u32 offset = page % CHUNK, wish = 0;

	if (vm->held == vm->allowance)
		set_allowance(vm, vm->held + 1);
	if (vm->held == vm->allowance)
		return false;
	if (offset && has_frame(vm->map[page - 1]))
		wish = vm->map[page - 1] + 1;
	else if (offset < CHUNK - 1 && has_frame(vm->map[page + 1]))
		wish = vm->map[page + 1] - 1;
	vm->held++;
	set_entry(vm, page, khv_frame_take(vm->cluster, wish, offset));
	return true;
}

/* Backs a lazy page, and the rest of its chunk. If there is no frame for it, it becomes a hole. */
static void touch(struct khv_vm *vm, u32 page)
{
	u32 first = round_down(page, CHUNK);

	if (vm->map[page] != KHV_VM_PAGE_LAZY)
		return;
	if (!back(vm, page))
		set_entry(vm, page, KHV_VM_PAGE_HOLE);
	for (u32 at = page; at < first + CHUNK; at++) {
		if (vm->map[at] == KHV_VM_PAGE_LAZY)
			back(vm, at);
	}
	for (u32 at = page; at-- > first;) {
		if (vm->map[at] == KHV_VM_PAGE_LAZY)
			back(vm, at);
	}
}

/* Once the allowance covers the lazy pages, they are backed, and the guest needs the root no more. */
static void back_lazy_if_covered(struct khv_vm *vm)
{
	for (u32 page = 0; vm->lazy && vm->held + vm->lazy <= vm->allowance; page++)
		touch(vm, page);
}

static void serve_wants(struct work_struct *work)
{
	struct khv_vm *vm = container_of(work, struct khv_vm, want);

	guard(mutex)(&vm->cluster->mutex);
	for (u32 hart = 0; hart < vm->layout.hart_count; hart++) {
		/* The doorbell orders this after the store in await_frame. */
		u64 page = READ_ONCE(vm->shared->harts[hart].wanted) - 1;

		if (page < vm->pages)
			touch(vm, page);
	}
}

void khv_vm_wants_pages(struct khv_vm *vm)
{
	queue_work(system_highpri_wq, &vm->want);
}

/* Maps up to count pages from this one into a process, with the dummy page for holes. */
int khv_vm_insert(struct khv_vm *vm, struct vm_fault *vmf, struct page **pages, unsigned long count)
{
	u32 *entries = vm->map + vmf->pgoff;
	unsigned long n = 0;

	/* Held to the end: a page that changes is unmapped afterwards, and must be found mapped. */
	guard(mutex)(&vm->cluster->mutex);
	/* Reading alone, as for a core file, costs the cluster no frame. */
	if (vmf->vma->vm_flags & VM_WRITE)
		touch(vm, vmf->pgoff);
	for (; n < count && has_frame(entries[n]); n++)
		pages[n] = pfn_to_page(entries[n]);
	if (!n)
		pages[n++] = vm->dummy;
	return vm_insert_pages(vmf->vma, vmf->address, pages, &n);
}

static void make_hole(struct khv_vm *vm, u32 page)
{
	if (has_frame(vm->map[page]))
		vm->leaving[vm->leaving_count++] = vm->map[page];
	set_entry(vm, page, KHV_VM_PAGE_HOLE);
	/* Pairs with the swap in GStage::refresh, after which the map is read. */
	smp_store_release(&((u32 *)phys_to_virt(vm->layout.stale))[page / CHUNK], 1);
}

static bool harts_caught_up(struct khv_vm *vm)
{
	for (u32 hart = 0; hart < vm->layout.hart_count; hart++) {
		/* Pairs with Vcpu::catch_up and step_aside: the hart's accesses to old frames are done. */
		u64 seen = smp_load_acquire(&vm->shared->harts[hart].seen);

		/* A hart that was stopped by force has not said so. */
		if (seen && seen != vm->generation)
			return khv_guest_is_idle(vm->guest);
	}
	return true;
}

/* Waits until no hart has a translation from before now. */
static int shoot_down(struct khv_vm *vm)
{
	bool done;

	/* Pairs with the load in Vcpu::catch_up: the stale flags are visible. */
	smp_store_release(&vm->shared->generation, ++vm->generation);
	/* Pairs with Vcpu::catch_up. */
	smp_mb();
	khv_sbi(KHV_SBI_GUEST_KICK, vm->guest->number, 0, 0);
	return read_poll_timeout(harts_caught_up, done, done, 50, 10 * USEC_PER_SEC, false, vm);
}

/* The leaving frames are in no G-stage table and no mapping. Frees those that no I/O has pinned. */
static void free_unpinned(struct khv_vm *vm)
{
	u32 kept = 0;

	guard(mutex)(&vm->cluster->mutex);
	for (u32 i = 0; i < vm->leaving_count; i++) {
		if (khv_memory_referenced(PFN_PHYS(vm->leaving[i]), PAGE_SIZE)) {
			vm->leaving[kept++] = vm->leaving[i];
		} else {
			khv_frame_give(vm->cluster, vm->leaving[i]);
			vm->held--;
		}
		cond_resched();
	}
	vm->leaving_count = kept;
}

static int let_go(struct khv_vm *vm)
{
	int err = vm->leaving_count ? shoot_down(vm) : 0;

	if (!err)
		free_unpinned(vm);
	return err;
}

static int move_run(struct khv_vm *vm, u32 action, struct khv_run run, struct khv_refusal *refusal)
{
	int err = 0;

	scoped_guard(mutex, &vm->cluster->mutex) {
		for (u32 page = run.first; !err && page < run.first + run.count; page++) {
			if (action == KHV_PAGES_GIVE_UP)
				make_hole(vm, page);
			else if (vm->map[page] == KHV_VM_PAGE_HOLE && !back(vm, page))
				err = khv_refuse(refusal, KHV_REFUSED_CLUSTER_FULL, 0);
		}
	}
	/* The frame goes, or the dummy page does. */
	if (run.count)
		khv_node_unmap(vm->guest, PFN_PHYS(run.first), PFN_PHYS(run.count));
	return err;
}

int khv_vm_move_pages(struct khv_vm *vm, struct khv_move_pages *request)
{
	bool giving = request->action == KHV_PAGES_GIVE_UP;
	int err = 0;

	if ((!giving && request->action != KHV_PAGES_TAKE_BACK) || request->count > KHV_MAX_RUNS)
		return khv_refuse(&request->refusal, KHV_REFUSED_ARGUMENT, 0);
	for (u32 i = 0; i < request->count; i++) {
		if ((u64)request->runs[i].first + request->runs[i].count > vm->pages)
			return khv_refuse(&request->refusal, KHV_REFUSED_RANGE, request->runs[i].first);
	}

	if (giving && vm->pinned)
		return khv_refuse(&request->refusal, KHV_REFUSED_NOT_PINNED, 0);

	if (!giving)
		err = let_go(vm);
	for (u32 i = 0; !err && i < request->count; i++)
		err = move_run(vm, request->action, request->runs[i], &request->refusal);
	if (giving)
		err = let_go(vm);
	guard(mutex)(&vm->cluster->mutex);
	back_lazy_if_covered(vm);
	return err;
}

int khv_vm_allow(struct khv_vm *vm, struct khv_allow *request)
{
	int err = let_go(vm);

	guard(mutex)(&vm->cluster->mutex);
	set_allowance(vm, request->pages);
	back_lazy_if_covered(vm);
	request->pages = vm->allowance;
	return err;
}

void khv_vm_usage(struct khv_vm *vm, struct khv_usage *usage)
{
	guard(mutex)(&vm->cluster->mutex);
	*usage = (struct khv_usage){
		.minimum = vm->minimum, .allowance = vm->allowance, .held = vm->held,
		.pinned = vm->leaving_count, .holes = vm->holes, .lazy = vm->lazy,
		.unpromised = vm->cluster->unpromised, .exits = READ_ONCE(vm->shared->exits),
	};
	for (u32 page = 0; page < vm->pages; page++)
		usage->extents += has_frame(vm->map[page]) && (!page || vm->map[page - 1] + 1 != vm->map[page]);
}

/* Takes every page from a guest that does not run. Returns whether every frame is free. */
static bool strip(struct khv_vm *vm)
{
	struct khv_refusal ignored;

	move_run(vm, KHV_PAGES_GIVE_UP, (struct khv_run){ 0, vm->pages }, &ignored);
	free_unpinned(vm);
	return !vm->leaving_count;
}

static void make_lazy(struct khv_vm *vm)
{
	guard(mutex)(&vm->cluster->mutex);
	for (u32 page = 0; page < vm->pages; page++)
		set_entry(vm, page, KHV_VM_PAGE_LAZY);
	back_lazy_if_covered(vm);
}

/* A guest boots with an empty balloon, so one that has holes starts over. */
void khv_vm_prepare(struct khv_vm *vm)
{
	if (!vm->holes)
		return;
	strip(vm);
	make_lazy(vm);
	khv_node_unmap(vm->guest, 0, PFN_PHYS(vm->pages));
}

struct device_tables {
	struct khv_stage2 stage2;
	void *next, *end;
};

static void *next_device_table(struct khv_stage2 *stage2)
{
	struct device_tables *tables = container_of(stage2, struct device_tables, stage2);

	return tables->next == tables->end ? NULL : (tables->next += PAGE_SIZE) - PAGE_SIZE;
}

/*
 * The hypervisor maps only memory. Devices' registers are mapped here, once for each start. The
 * tables are built apart and then copied in, as building reads back what it wrote.
 */
static bool map_registers(struct khv_vm *vm)
{
	size_t size = KHV_VM_ROOT_SIZE + DEVICE_TABLES * PAGE_SIZE;
	u64 *copy __free(kfree) = vm->register_count ? kzalloc(size, GFP_KERNEL) : NULL;
	struct device_tables tables = {
		{ copy, next_device_table }, (void *)copy + KHV_VM_ROOT_SIZE, (void *)copy + size,
	};
	u64 moved = (virt_to_pfn(vm->tables) - virt_to_pfn(copy)) << 10;

	if (!copy)
		return !vm->register_count;
	for (struct khv_range *range = vm->registers; range < vm->registers + vm->register_count; range++) {
		if (!khv_stage2_map(&tables.stage2, range->base, range->base, range->size))
			return false;
	}
	/* An entry with no permission bit points to a table. */
	for (size_t i = 0; i < size / sizeof(u64); i++)
		((u64 *)vm->tables)[i] = copy[i] + ((copy[i] & 0xf) == 1 ? moved : 0);
	return true;
}

int khv_vm_add_registers(struct khv_vm *vm, struct khv_range range, struct khv_refusal *refusal)
{
	/* The hypervisor owns the root table's entries for the guest's memory. */
	u64 end = round_up(KHV_VM_MEMORY_BASE + PFN_PHYS(vm->pages), SZ_1G);

	if ((range.base < end && range.base + range.size > KHV_VM_WINDOW_BASE) ||
	    vm->register_count == KHV_MAX_RANGES)
		return khv_refuse(refusal, KHV_REFUSED_RANGE, range.base);
	vm->registers[vm->register_count++] = range;
	return map_registers(vm) ? 0 : khv_refuse(refusal, KHV_REFUSED_CLUSTER_TABLES, 0);
}

/* A device cannot wait for a page, so its guest has them all, and keeps them. */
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
bool khv_vm_map_all(struct khv_vm *vm, struct khv_stage2 *tables)
{
	for (u32 first = 0, end; first < vm->pages; first = end) {
		for (end = first + 1; end < vm->pages && vm->map[end] == vm->map[end - 1] + 1;)
			end++;
		if (!khv_stage2_map(tables, KHV_VM_MEMORY_BASE + PFN_PHYS(first), PFN_PHYS(vm->map[first]),
				    PFN_PHYS(end - first)))
			return false;
	}
	return true;
}

/* Turns a start of the guest into a start of the hypervisor. */
int khv_vm_aim(struct khv_vm *vm, u64 *entry, u64 *argument, struct khv_refusal *refusal)
{
	if (*entry - KHV_VM_MEMORY_BASE >= PFN_PHYS(vm->pages))
		return khv_refuse(refusal, KHV_REFUSED_RANGE, *entry);

	guard(mutex)(&vm->cluster->mutex);
	memset(vm->tables, 0, vm->tables_size);
	if (!map_registers(vm))
		return -ENOMEM;
	memcpy(phys_to_virt(vm->layout.map), vm->map, vm->pages * sizeof(u32));
	memset32(phys_to_virt(vm->layout.stale), 1, vm->pages / CHUNK);
	*vm->shared = vm->layout;
	vm->shared->generation = vm->generation = 1;
	vm->shared->harts[0] = (struct khv_vm_hart){ .entry = *entry, .argument = *argument };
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
	layout->hart_count = min_t(u32, num_possible_cpus(), KHV_MAX_GUEST_HARTS);
	layout->root = base;
	layout->stacks = base + KHV_VM_ROOT_SIZE + (DEVICE_TABLES + 1) * PAGE_SIZE;
	layout->middle = layout->stacks + layout->hart_count * KHV_VM_STACK_SIZE;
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

static int reserve(struct khv_vm *vm, u32 allowance, struct khv_refusal *refusal)
{
	struct khv_cluster *cluster = vm->cluster;

	guard(mutex)(&cluster->mutex);
	if (allowance > cluster->unpromised)
		return khv_refuse(refusal, KHV_REFUSED_CLUSTER_FULL, PFN_PHYS(cluster->unpromised));
	vm->tables_size = lay_out(vm, 0);
	vm->tables = khv_tables_take(cluster, vm->tables_size);
	if (!vm->tables)
		return khv_refuse(refusal, KHV_REFUSED_CLUSTER_TABLES, vm->tables_size);
	lay_out(vm, virt_to_phys(vm->tables));
	vm->shared = phys_to_virt(vm->layout.stacks) - PAGE_SIZE;
	set_allowance(vm, allowance);
	return 0;
}

int khv_vm_create(struct khv_guest *guest, struct khv_create *request)
{
	struct khv_cluster *cluster = khv_cluster(request->cluster);
	u64 at_first = request->min_memory ?: request->memory_size;
	struct khv_vm *vm;
	int err;

	if (!cluster)
		return khv_refuse(&request->refusal, KHV_REFUSED_NO_CLUSTER, request->cluster);
	if (request->memory_size > KHV_VM_MEMORY_MAX || at_first > request->memory_size ||
	    !PAGE_ALIGNED(at_first) ||
	    (request->flags & KHV_CREATE_FIXED_BASE && request->memory_base != KHV_VM_MEMORY_BASE))
		return khv_refuse(&request->refusal, KHV_REFUSED_ARGUMENT, 0);
	vm = kzalloc(sizeof(*vm), GFP_KERNEL);
	if (!vm)
		return -ENOMEM;

	INIT_WORK(&vm->want, serve_wants);
	vm->guest = guest;
	vm->cluster = cluster;
	vm->pages = vm->holes = PFN_DOWN(request->memory_size);
	vm->minimum = PFN_DOWN(request->min_memory);
	vm->map = kvcalloc(vm->pages, sizeof(u32), GFP_KERNEL);
	vm->leaving = kvcalloc(vm->pages, sizeof(u32), GFP_KERNEL);
	vm->dummy = alloc_page(GFP_KERNEL | __GFP_ZERO);
	err = vm->map && vm->leaving && vm->dummy ? 0 : -ENOMEM;
	err = err ?: reserve(vm, PFN_DOWN(at_first), &request->refusal);
	if (err) {
		vm_free(vm);
		return err;
	}
	make_lazy(vm);
	request->memory_base = KHV_VM_MEMORY_BASE;
	guest->vm = vm;
	return 0;
}

/* Frees a destroyed guest's frames, and returns true with the last. Pinned ones take another call. */
bool khv_vm_reclaim(struct khv_vm *vm)
{
	bool done;

	cancel_work_sync(&vm->want);
	done = strip(vm);
	scoped_guard(mutex, &vm->cluster->mutex) {
		vm->minimum = 0;
		set_allowance(vm, 0);
		if (done)
			khv_tables_give(vm->cluster, vm->tables, vm->tables_size);
	}
	if (done) {
		vm->guest->vm = NULL;
		vm_free(vm);
	}
	return done;
}
