// SPDX-License-Identifier: GPL-2.0
/* A VM guest's page map, and how pages leave and enter it. */

#include "vm.h"

#include <linux/iopoll.h>

static bool has_frame(u32 entry)
{
	return entry > KHV_VM_PAGE_LAZY;
}

static void set_entry(struct khv_vm *vm, u32 page, u32 entry)
{
	vm->holes += (entry == KHV_VM_PAGE_HOLE) -
		     (vm->map[page] == KHV_VM_PAGE_HOLE);
	vm->lazy += (entry == KHV_VM_PAGE_LAZY) -
		    (vm->map[page] == KHV_VM_PAGE_LAZY);
	vm->map[page] = entry;
	/*
	 * Pairs with GStage::backing: the frame is zeroed before the guest can
	 * have it.
	 */
	smp_store_release(&((u32 *)phys_to_virt(vm->layout.map))[page], entry);
}

void khv_vm_set_allowance(struct khv_vm *vm, u64 wanted)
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
		khv_vm_set_allowance(vm, vm->held + 1);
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

/*
 * Backing a whole chunk takes frames that nobody has asked for yet. Images fit
 * into a guest's minimum, so while they are loaded that much must stay within
 * reach.
 */
static bool may_back_ahead(struct khv_vm *vm)
{
	u32 room = vm->allowance + vm->cluster->unpromised - vm->held;

	return room >= min(vm->minimum + CHUNK, vm->lazy) ||
	       !khv_guest_is_idle(vm->guest);
}

/*
 * Backs a lazy page, and if it can the rest of its chunk. False if the page
 * stays lazy for want of a frame.
 */
static bool touch(struct khv_vm *vm, u32 page)
{
	u32 first = round_down(page, CHUNK);

	if (vm->map[page] != KHV_VM_PAGE_LAZY)
		return true;
	if (!back(vm, page))
		return false;
	vm->waiting = false;
	if (!may_back_ahead(vm))
		return true;
	for (u32 at = page; at < first + CHUNK; at++) {
		if (vm->map[at] == KHV_VM_PAGE_LAZY)
			back(vm, at);
	}
	for (u32 at = page; at-- > first;) {
		if (vm->map[at] == KHV_VM_PAGE_LAZY)
			back(vm, at);
	}
	return true;
}

static void report_wait(struct khv_vm *vm)
{
	if (!vm->waiting)
		pr_info_ratelimited(
			"guest %u waits for memory: its cluster has none left\n",
			vm->guest->number);
	vm->waiting = true;
}

/*
 * Once the allowance covers the lazy pages, they are backed, and the guest
 * needs the root no more.
 */
static void back_lazy_if_covered(struct khv_vm *vm)
{
	for (u32 page = 0; vm->lazy && vm->held + vm->lazy <= vm->allowance;
	     page++)
		touch(vm, page);
}

void khv_vm_serve_wants(struct work_struct *work)
{
	struct khv_vm *vm =
		container_of(to_delayed_work(work), struct khv_vm, want);
	bool served = true;

	guard(mutex)(&vm->cluster->mutex);
	for (u32 hart = 0; hart < vm->layout.hart_count; hart++) {
		/* The doorbell orders this after the store in await_frame. */
		u64 page = READ_ONCE(vm->shared->harts[hart].wanted) - 1;

		if (page < vm->pages && !touch(vm, page))
			served = false;
	}
	/* The kick orders the page map before the load in await_frame. */
	if (xchg(&vm->shared->starved, !served))
		khv_sbi(KHV_SBI_GUEST_KICK, vm->guest->number, 0, 0);
	/*
	 * The hart waits in the hypervisor until some guest of the cluster has
	 * freed a frame.
	 */
	if (!served && !khv_guest_is_idle(vm->guest)) {
		report_wait(vm);
		queue_delayed_work(system_highpri_wq, &vm->want,
				   KHV_FRAME_RETRY);
	}
}

void khv_vm_wants_pages(struct khv_vm *vm)
{
	mod_delayed_work(system_highpri_wq, &vm->want, 0);
}

/*
 * Maps up to count pages from this one into a process, with the dummy page for
 * holes. Returns -EAGAIN if the process has to wait for a frame.
 */
int khv_vm_insert(struct khv_vm *vm, struct vm_fault *vmf, struct page **pages,
		  unsigned long count)
{
	u32 *entries = vm->map + vmf->pgoff;
	unsigned long n = 0;

	/*
	 * Held to the end: a page that changes is unmapped afterwards, and must
	 * be found mapped.
	 */
	guard(mutex)(&vm->cluster->mutex);
	/* Reading alone, as for a core file, costs the cluster no frame. */
	if (vmf->vma->vm_flags & VM_WRITE && !touch(vm, vmf->pgoff)) {
		if (!khv_guest_is_idle(vm->guest)) {
			report_wait(vm);
			return -EAGAIN;
		}
		/*
		 * A stopped guest's daemons must be able to finish, and a
		 * loader must not hang. So the write is dropped, and the guest
		 * cannot start until it has been prepared again.
		 */
		set_entry(vm, vmf->pgoff, KHV_VM_PAGE_HOLE);
		vm->lost_writes = true;
	}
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
	/*
	 * Pairs with the swap in GStage::refresh, after which the map is read.
	 */
	smp_store_release(
		&((u32 *)phys_to_virt(vm->layout.stale))[page / CHUNK], 1);
}

static bool harts_caught_up(struct khv_vm *vm)
{
	for (u32 hart = 0; hart < vm->layout.hart_count; hart++) {
		/*
		 * Pairs with Vcpu::catch_up and step_aside: the hart's accesses
		 * to old frames are done.
		 */
		u64 seen = smp_load_acquire(&vm->shared->harts[hart].seen);

		/* A hart that was stopped by force has not said so. */
		if (seen && seen != vm->generation)
			return khv_guest_is_idle(vm->guest);
	}
	return true;
}

/* A hart that is held catches up only when it goes on. */
static bool has_held_harts(struct khv_vm *vm)
{
	struct sbiret ret =
		khv_sbi(KHV_SBI_GUEST_HELD, vm->guest->number, 1, 0);

	return !ret.error && (u32)ret.value;
}

/* Waits until no hart has a translation from before now, or one is held. */
static int shoot_down(struct khv_vm *vm)
{
	bool done;
	int err;

	/*
	 * Pairs with the load in Vcpu::catch_up: the stale flags are visible.
	 */
	smp_store_release(&vm->shared->generation, ++vm->generation);
	/* Pairs with Vcpu::catch_up. */
	smp_mb();
	khv_sbi(KHV_SBI_GUEST_KICK, vm->guest->number, 0, 0);
	err = read_poll_timeout(harts_caught_up, done,
				done || has_held_harts(vm), 50,
				10 * USEC_PER_SEC, false, vm);
	return err ?: done ? 0 : -EBUSY;
}

/*
 * The leaving frames are in no G-stage table and no mapping. Frees those that
 * no I/O has pinned.
 */
static void free_unpinned(struct khv_vm *vm)
{
	u32 kept = 0;

	guard(mutex)(&vm->cluster->mutex);
	for (u32 i = 0; i < vm->leaving_count; i++) {
		if (khv_memory_referenced(PFN_PHYS(vm->leaving[i]),
					  PAGE_SIZE)) {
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
	/* The frames then stay, as pinned ones do, until a later request. */
	return err == -EBUSY ? 0 : err;
}

static int move_run(struct khv_vm *vm, u32 action, struct khv_run run,
		    struct khv_refusal *refusal)
{
	int err = 0;

	scoped_guard(mutex, &vm->cluster->mutex) {
		for (u32 page = run.first; !err && page < run.first + run.count;
		     page++) {
			if (action == KHV_PAGES_GIVE_UP)
				make_hole(vm, page);
			else if (vm->map[page] == KHV_VM_PAGE_HOLE &&
				 !back(vm, page))
				err = khv_refuse(refusal,
						 KHV_REFUSED_CLUSTER_FULL, 0);
		}
	}
	/* The frame goes, or the dummy page does. */
	if (run.count)
		khv_node_unmap(vm->guest, PFN_PHYS(run.first),
			       PFN_PHYS(run.count));
	return err;
}

int khv_vm_move_pages(struct khv_vm *vm, struct khv_move_pages *request)
{
	bool giving = request->action == KHV_PAGES_GIVE_UP;
	int err = 0;

	if ((!giving && request->action != KHV_PAGES_TAKE_BACK) ||
	    request->count > KHV_MAX_RUNS)
		return khv_refuse(&request->refusal, KHV_REFUSED_ARGUMENT, 0);
	for (u32 i = 0; i < request->count; i++) {
		if ((u64)request->runs[i].first + request->runs[i].count >
		    vm->pages)
			return khv_refuse(&request->refusal, KHV_REFUSED_RANGE,
					  request->runs[i].first);
	}

	if (giving && vm->pinned)
		return khv_refuse(&request->refusal, KHV_REFUSED_NOT_PINNED, 0);

	if (!giving)
		err = let_go(vm);
	for (u32 i = 0; !err && i < request->count; i++)
		err = move_run(vm, request->action, request->runs[i],
			       &request->refusal);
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
	khv_vm_set_allowance(vm, request->pages);
	back_lazy_if_covered(vm);
	request->pages = vm->allowance;
	return err;
}

int khv_vm_usage(struct khv_vm *vm, struct khv_usage *usage)
{
	guard(mutex)(&vm->cluster->mutex);
	*usage = (struct khv_usage){
		.minimum = vm->minimum,
		.allowance = vm->allowance,
		.held = vm->held,
		.pinned = vm->leaving_count,
		.holes = vm->holes,
		.lazy = vm->lazy,
		.unpromised = vm->cluster->unpromised,
		.exits = READ_ONCE(vm->shared->exits),
	};
	for (u32 page = 0; page < vm->pages; page++)
		usage->extents +=
			has_frame(vm->map[page]) &&
			(!page || vm->map[page - 1] + 1 != vm->map[page]);
	return 0;
}

/*
 * Takes every page from a guest that does not run. Returns whether every frame
 * is free.
 */
bool khv_vm_strip(struct khv_vm *vm)
{
	struct khv_refusal ignored;

	move_run(vm, KHV_PAGES_GIVE_UP, (struct khv_run){ 0, vm->pages },
		 &ignored);
	free_unpinned(vm);
	return !vm->leaving_count;
}

void khv_vm_make_lazy(struct khv_vm *vm)
{
	guard(mutex)(&vm->cluster->mutex);
	vm->lost_writes = false;
	for (u32 page = 0; page < vm->pages; page++)
		set_entry(vm, page, KHV_VM_PAGE_LAZY);
	back_lazy_if_covered(vm);
}

/* A guest boots with an empty balloon, so one that has holes starts over. */
void khv_vm_prepare(struct khv_vm *vm)
{
	if (!vm->holes && !vm->lost_writes)
		return;
	/* Its creator would not load it again, so it must stay refused. */
	if (vm->lost_writes && !vm->guest->records->starts)
		return;
	khv_vm_strip(vm);
	khv_vm_make_lazy(vm);
	khv_node_unmap(vm->guest, 0, PFN_PHYS(vm->pages));
}
