/* SPDX-License-Identifier: BSD-2-Clause */
/*
 * Any sequence of calls by the root and by guests, of device accesses and
 * interrupts, and of writes by the root to the pages that it shares with the
 * firmware.
 */

#include <sys/mman.h>

#include "input.h"
#include "iopmp_model.h"

#define GUESTS	     3
#define DEVICES	     0x10000000ULL
#define RESET_DEVICE 0x100000ULL

static struct khv_state at_boot, before;
static struct mock mock_at_boot;
/* The daemon that answers while a hart waits, if any does. */
static struct khv_guest *served;
/* Whom each requester of the IOPMP has been given to. */
static struct khv_guest *requesters[IOPMP_RRIDS];

/*
 * A hart that asks for a fence waits for the others, which have no threads
 * here.
 */
void __real_khv_machine_kick(struct khv_hart *hart);
void __wrap_khv_machine_kick(struct khv_hart *hart)
{
	__real_khv_machine_kick(hart);
	khv_serve_fences(hart);
}

static void daemon_answers(void)
{
	for (u32 slot = 0; served && slot < KHV_MAX_SLOTS; slot++)
		khv_slot_page(served, slot)->reply =
			khv_slot_page(served, slot)->request;
}

static u64 window_offset(void)
{
	static const u32 plic[] = { 0,	    0x1000,   0x2000,
				    0x2080, 0x200000, 0x201000 };

	switch (below(8)) {
	case 5:
		/* The APLIC. */
		return (u32[]){ 0,	0x1c00, 0x1d00, 0x1e00,
				0x1f00, 0x2000, 0x3000 }[below(7)] +
		       4 * below(65);
	case 6:
		return KHV_WINDOW_BARS +
		       below(KHV_MAX_SLOTS + 1) * KHV_WINDOW_SLOT_SIZE +
		       take(1);
	case 7:
		return KHV_WINDOW_PCI + (below(33) << 15) + take(1);
	case 3:
		return (below(4) ? KHV_WINDOW_CHANNELS : KHV_WINDOW_WATCHDOG) +
		       below(2) * KHV_WINDOW_SLOT_SIZE + 4 * below(36);
	case 0:
		return KHV_WINDOW_SLOTS +
		       below(KHV_MAX_SLOTS + 1) * KHV_WINDOW_SLOT_SIZE +
		       take(1);
	case 1:
		return plic[below(COUNT(plic))] + 4 * below(32);
	case 2:
		return take(3);
	}
	return take(8);
}

static u64 value(void)
{
	switch (below(10)) {
	case 0 ... 2:
		return below(GUESTS + 1);
	case 3:
		return take(1);
	case 4:
		return -take(1);
	case 5:
		return take(8);
	case 6:
		return below(8) * KHV_MEMORY_GRAIN;
	case 7:
		return mock.pool + (below(POOL_SIZE / MIB + 2) - 1ULL) * MIB -
		       below(3);
	case 8:
		return (below(2) ? DEVICES : 0) + below(16) * 4096;
	}
	return (u64[]){ khv.control, FIRMWARE, RESET_DEVICE, IOPMP_BASE,
			KHV_BIT(56) }[below(5)] +
	       below(2) * DEVICES;
}

static void root_call(u64 function, u64 a0, u64 a1, u64 a2)
{
	struct khv_result result;

	memcpy(&before, &khv, sizeof(khv));
	result = khv_root_call(
		function, (u64[6]){ a0, a1, a2, value(), value(), value() });
	if (!result.error && function == KHV_SBI_GUEST_ADD_REQUESTER)
		requesters[a1] = &khv.guests[a0 - 1];
	for (u32 id = 0; id < IOPMP_RRIDS; id++) {
		if (requesters[id] && !requesters[id]->state)
			requesters[id] = NULL;
	}
	if (result.error)
		EQUAL(memcmp(before.harts, khv.harts, sizeof(khv.harts)), 0);
	khv_for_each_guest(guest) {
		const struct khv_guest *was =
			&before.guests[guest - khv.guests];

		/*
		 * Nothing that the root does affects a guest that is shut, but
		 * an interrupt.
		 */
		if (!result.error && !was->shut)
			continue;
		CHECK(guest->state == was->state &&
		      guest->running == was->running &&
		      guest->max_harts == was->max_harts &&
		      guest->shut == was->shut &&
		      guest->private_size == was->private_size &&
		      guest->routed == was->routed &&
		      guest->hold == was->hold &&
		      guest->channel_count == was->channel_count &&
		      guest->devices.count == was->devices.count &&
		      guest->partition == was->partition);
		khv_for_each_hart(hart)
			CHECK(before.harts[khv_hart_id(hart)].reserved_for !=
				      guest ||
			      hart->reserved_for == guest);
	}
	for (u32 i = 0; result.error && i < KHV_MAX_PARTITIONS; i++)
		EQUAL(khv.partitions[i].count, before.partitions[i].count);
}

static void any_root_call(void)
{
	u64 function = below(4) ? KHV_SBI_GUEST_CREATE + below(20) : take(1);
	u64 a0 = value(), a1 = value();

	root_call(function, a0, a1, value());
}

/*
 * The calls of "khv create", which chance would take long to find in their
 * order.
 */
static void create_guest(void)
{
	u64 guest     = 1 + below(GUESTS),
	    partition = below(4) ? guest : KHV_MAX_GUESTS + 1;

	root(KHV_SBI_PARTITION_ADD, partition, memory_of(guest),
	     (1 + below(2)) * KHV_MEMORY_GRAIN);
	root(KHV_SBI_GUEST_CREATE, guest, partition, 0);
	if (below(2)) {
		u64 channel = below(3);

		root(KHV_SBI_CHANNEL_CREATE, channel,
		     memory_of(GUESTS + 1 + channel), (1 + below(4)) * 4096);
		root(KHV_SBI_CHANNEL_JOIN, channel, guest, below(2));
	}
	root(KHV_SBI_GUEST_LIMIT, guest, 3, below(2));
	root(KHV_SBI_HART_MOVE, guest, KHV_KEEPER_ROOT, guest);
	root(KHV_SBI_HART_MOVE, GUESTS + 1, KHV_KEEPER_ROOT, KHV_KEEPER_POOL);
	if (below(3))
		return;
	root(KHV_SBI_GUEST_LIMIT, guest, 1, 0);
	if (!root(KHV_SBI_GUEST_FILES, guest, KHV_FILES_GIVE, 0))
		khv.guests[guest - 1].page->traits =
			KHV_TRAIT_IMSIC | KHV_TRAIT_PCI;
}

static void guest_call(struct khv_hart *self)
{
	static const u64 extensions[] = {
		HSM,  IPI,  RFENCE,   RESET,	  CONSOLE, KHV_SBI_EXTENSION,
		0x01, 0x10, 0x504d55, 0x54494d45, 4,	   5,
		6,    7,    8,
	};
	u64 extension =
		    below(16) ? extensions[below(COUNT(extensions))] : take(4),
	    args[6];
	u64 function = below(8) ? below(8) + (extension == KHV_SBI_EXTENSION) *
						     KHV_SBI_IO_READ
				: value();
	struct khv_result result;

	mock.satp = below(2) * ((8ULL + below(3)) << 60 | value() >> 12);
	for (u32 i = 0; i < COUNT(args); i++)
		args[i] = value();
	if (khv_root_may_call(extension, function, args) &&
	    extension == CONSOLE && function < 2) {
		khv_for_each_guest(guest)
			CHECK(!guest->shut ||
			      !khv_partition_overlaps(guest->partition, args[1],
						      args[0]));
	}
	if (khv_guest_call(self, extension, function, args, &result) ==
	    KHV_HART_STOPS)
		khv_hart_leave(self);
}

static void guest_access(struct khv_hart *self)
{
	u64 offset = window_offset(), width = below(4) ? 4 : below(9);
	bool write = below(2);
	u32 data   = below(2) ? take(1) : take(4);

	if (!below(4) &&
	    !khv_mirror_find(self->runs,
			     khv.control + KHV_MIRRORS + offset +
				     below(GUESTS) * KHV_MIRROR_STRIDE,
			     &offset))
		return;
	if (khv_window_access(self, offset, width, write, &data))
		CHECK(offset < KHV_WINDOW_SIZE &&
		      (write || width == 4 || data < KHV_BIT(8 * width)));
}

/* Whether the address is in the files of a hart that is kept for the guest. */
static bool has_file(const struct khv_guest *guest, u64 address)
{
	u64 id = (address - FILE_OF(0)) / khv.file_stride;

	return guest->files.count && id < HARTS &&
	       khv.harts[id].reserved_for == guest;
}

/* The marks by which one guest may ring another, on the channels of both. */
static u64 doorbells(const struct khv_guest *from, const struct khv_guest *to)
{
	u32 sender = khv_guest_number(from), receiver = khv_guest_number(to);
	u64 marks = 0;

	for (u32 i = 0; i < KHV_MAX_CHANNELS; i++) {
		const struct khv_channel *channel = &before.channels[i];

		if (channel->members & KHV_BIT(sender) &&
		    channel->members & KHV_BIT(receiver))
			marks |= KHV_BIT(
				KHV_POST_EDGE(KHV_SOURCE_CHANNELS +
					      channel->index[receiver]));
	}
	return marks;
}

/* A guest may ring another. It changes nothing else of it, nor who owns what. */
static void guest_step(struct khv_hart *self, void (*step)(struct khv_hart *))
{
	struct khv_guest *own = self->runs;

	if (!own)
		return;
	served = below(2) ? own : NULL;
	memcpy(&before, &khv, sizeof(khv));
	mock.messages = 0;
	step(self);
	CHECK(!mock.messages || has_file(own, mock.file));
	EQUAL(memcmp(before.partitions, khv.partitions, sizeof(khv.partitions)),
	      0);
	khv_for_each_guest(guest) {
		struct khv_guest *was = &before.guests[guest - khv.guests];

		was->posted |= guest->posted & doorbells(own, guest);
		CHECK(guest == own || !memcmp(guest, was, sizeof(*guest)));
	}
	khv_for_each_hart(hart) {
		struct khv_hart *was = &before.harts[khv_hart_id(hart)];
		const struct khv_guest *user =
			was->runs ? was->runs : was->reserved_for;

		/* A channel's member may be rung. */
		if (user && doorbells(own, user))
			was->events |= hart->events & KHV_EVENT_PLIC;
		if (was->place <= KHV_HART_ROOT || (user && user != own))
			EQUAL(memcmp(hart, was, sizeof(*hart)), 0);
	}
}

static void serve(struct khv_hart *self)
{
	if (!khv_serve(self))
		khv_hart_leave(self);
}

static void root_scribbles(struct khv_guest *guest)
{
	struct khv_slot_page *page;

	if (!guest->state)
		return;
	page	   = khv_slot_page(guest, below(KHV_MAX_SLOTS));
	page->kind = below(5);
	page->bar  = below(KHV_MAX_SLOTS + 2);
	((u64 *)(below(2) ? (void *)page : (void *)guest->page))[below(8)] =
		value();
}

static bool owns(const struct khv_guest *guest, u64 address)
{
	return khv_partition_contains(guest->partition, address, 1) ||
	       khv_partition_contains(&guest->devices, address, 1);
}

static bool writes_channel(const struct khv_guest *guest, u64 address)
{
	for (u32 i = 0; i < KHV_MAX_CHANNELS; i++) {
		const struct khv_channel *channel = &khv.channels[i];
		u32 bits = channel->peers[khv_guest_number(guest)];

		if (address - channel->memory.base < channel->memory.size)
			return bits & KHV_PEER_MEMBER &&
			       !(bits & KHV_PEER_READ_ONLY);
	}
	return false;
}

/*
 * At this address, each plan opens what its guest owns; and no two guests own
 * it.
 */
static void check_address(u64 address)
{
	const struct khv_guest *owner = NULL;
	bool hidden		      = false;
	struct khv_pmp plan;

	khv_for_each_guest(guest) {
		if (!guest->state)
			continue;
		khv_guest_plan(guest, &plan);
		khv_mirror_plan(guest, &plan);
		CHECK(plan.count <= khv.pmp_entries);
		/* What the pmpaddr registers can hold. */
		for (u32 i = 0; i < plan.count; i++)
			plan.address[i] %= KHV_BIT(54);
		EQUAL(pmp_allows(&plan, address % KHV_BIT(56)),
		      owns(guest, address % KHV_BIT(56)) ||
			      (has_file(guest, address % KHV_BIT(56)) &&
			       khv_partition_contains(&guest->files.pages,
						      address % KHV_BIT(56),
						      1)) ||
			      writes_channel(guest, address % KHV_BIT(56)));
		if (!owns(guest, address))
			continue;
		CHECK(address - khv.control >= KHV_CONTROL_SIZE &&
		      address - FIRMWARE >= MIB);
		CHECK(!khv_channels_overlap(address, 1));
		CHECK(!khv_partition_contains(&khv.guarded, address, 1));
		CHECK(!khv_partition_contains(&khv.iopmp, address, 1));
		CHECK(!owner ||
		      (owner->partition == guest->partition &&
		       khv_is_vm(guest) &&
		       khv_partition_contains(guest->partition, address, 1)));
		owner = guest;
	}
	khv_root_plan(&plan, false);
	CHECK(plan.count <= khv.pmp_entries);
	if (owner && owner->shut) {
		u64 offset = address - owner->partition->ranges[0].base;

		hidden = offset < owner->private_size ||
			 offset >= owner->partition->ranges[0].size;
		EQUAL(pmp_allows(&plan, address), !hidden);
	}
	for (u32 id = 0; id < IOPMP_RRIDS; id++) {
		if (iopmp_allows(id, address, 1, true))
			CHECK(requesters[id] ? requesters[id] == owner
					     : !hidden);
	}
}

static void check_edges(const struct khv_partition *partition)
{
	for (u32 i = 0; i < partition->count; i++) {
		struct khv_range range = partition->ranges[i];

		check_address(range.base - 1);
		check_address(range.base);
		check_address(range.base + range.size - 1);
		check_address(range.base + range.size);
	}
}

static void check_plans(void)
{
	for (u32 id = 0; id < HARTS; id++)
		check_address(FILE_OF(id));
	for (u32 i = 0; i < KHV_MAX_CHANNELS; i++) {
		if (khv.channels[i].members)
			check_edges(&(struct khv_partition){
				1, { khv.channels[i].memory } });
	}
	khv_for_each_guest(guest) {
		if (guest->state) {
			check_edges(guest->partition);
			check_edges(&guest->devices);
		}
	}
}

/* Whatever came before, the root gets every hart and interrupt back. */
static void wind_up(void)
{
	khv_for_each_hart(hart) {
		if (hart->runs)
			khv_hart_leave(hart);
	}
	khv_for_each_guest(guest) {
		if (guest->state)
			EQUAL(root(KHV_SBI_GUEST_DESTROY,
				   khv_guest_number(guest), 0, 0),
			      0);
	}
	for (u32 id = 0; id < HARTS; id++) {
		if (khv.harts[id].place != KHV_HART_ROOT)
			EQUAL(root(KHV_SBI_HART_MOVE, id, KHV_KEEPER_POOL,
				   KHV_KEEPER_ROOT),
			      0);
	}
	for (u32 irq = 0; irq < COUNT(mock.irqs); irq++)
		CHECK(!mock.irqs[irq].taken);
}

static void boot(void)
{
	if (!at_boot.control) {
		mock_reset();
		mock.meanwhile = daemon_answers;
		khv.guarded =
			(struct khv_partition){ 1, { { RESET_DEVICE, 4096 } } };
		/* NAPOT over everything. */
		khv_pmp_entry(&khv.root_pmp, 0x18 | KHV_PMP_RWX,
			      KHV_BIT(54) - 1);
		khv.iopmp = (struct khv_partition){ 2,
						    { { IOPMP_BASE, 0x2000 },
						      { IOPMP_BASE - 0x1000,
							0x1000 } } };
		memcpy(&at_boot, &khv, sizeof(khv));
		mock_at_boot = mock;
	}
	memcpy(&khv, &at_boot, sizeof(khv));
	mock   = mock_at_boot;
	served = NULL;
	memset(requesters, 0, sizeof(requesters));
	iopmp_reset(4, 20);
	CHECK(khv_iopmp_start());
	EQUAL(madvise((void *)khv.control, KHV_CONTROL_SIZE, MADV_DONTNEED), 0);
}

int LLVMFuzzerTestOneInput(const u8 *data, size_t size)
{
	boot();
	input = (struct input){ data, size };
	for (u32 step = 0; step < 100 && input.left; step++) {
		u32 kind = below(10), number = 1 + below(GUESTS);
		struct khv_hart *hart = &khv.harts[below(HARTS)];

		if (kind == 0)
			create_guest();
		else if (kind == 1)
			root_call(KHV_SBI_GUEST_START, number,
				  memory_of(number), 0);
		else if (kind <= 3)
			any_root_call();
		else if (kind == 4)
			root_scribbles(&khv.guests[number - 1]);
		else if (kind == 5)
			khv_device_interrupt(hart, below(4));
		else if (kind == 6)
			guest_step(hart, guest_call);
		else if (kind == 7)
			guest_step(hart, serve);
		else
			guest_step(hart, guest_access);
		if (kind <= 3)
			check_plans();
		check_harts_and_locks();
	}
	wind_up();
	return 0;
}
