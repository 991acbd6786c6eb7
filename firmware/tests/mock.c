/* SPDX-License-Identifier: BSD-2-Clause */
/* machine.h on the host, and short ways to bring the firmware into a state. */

#include <sys/mman.h>

#include "test.h"

struct mock mock;

u64 khv_machine_lend(struct khv_hart *hart)
{
	/* Hart 0 stands for one that the root has not stopped. */
	return khv_hart_id(hart) ? 0 : KHV_REFUSED_HART_IN_USE;
}

void khv_machine_kick(struct khv_hart *hart)
{
	khv_count(&mock.kicks[khv_hart_id(hart)]);
}

void khv_machine_doorbell(void)
{
	khv_count(&mock.doorbells);
}

u64 khv_machine_milliseconds(void)
{
	if (mock.meanwhile)
		mock.meanwhile();
	return mock.now += 500;
}

u64 khv_machine_ticks(void)
{
	return mock.ticks;
}

u64 khv_machine_tick_rate(void)
{
	return TICK_RATE;
}

void khv_machine_set_timers(u64 guests, u64 own)
{
	mock.guests_timer = guests;
	mock.own_timer	  = own;
}

void khv_machine_raise_ipi(void)
{
	khv_count(&mock.ipis);
}

void khv_machine_set_plic_line(bool high)
{
	mock.plic_line = high;
}

void khv_machine_fence(const struct khv_fence *fence)
{
	CHECK(fence->kind < KHV_FENCE_KINDS);
	khv_count(&mock.fences);
	khv_release(&mock.fenced_size, fence->size);
}

bool khv_machine_hgatp(u64 *hgatp)
{
	*hgatp = 0;
	return false;
}

u64 khv_machine_satp(void)
{
	return mock.satp;
}

void khv_machine_wait_for_interrupt(void)
{
}

void khv_machine_send(u64 file, u32 identity)
{
	mock.messages++;
	mock.file     = file;
	mock.identity = identity;
}

bool khv_machine_is_roots(u64 base, u64 size)
{
	return base >= FIRMWARE + MIB || base + size <= FIRMWARE;
}

void khv_machine_flush(struct khv_range range)
{
	CHECK(khv_partition_contains(&khv.pool, range.base, range.size) ||
	      range.base - khv.control - KHV_MIRRORS <
		      KHV_CONTROL_SIZE - KHV_MIRRORS);
}

void khv_machine_await_root_pmp(void)
{
}

bool khv_machine_take_irq(struct khv_route *route, u64 trigger)
{
	return route->irq < 64 && trigger &&
	       (mock.irqs[route->irq].taken = true);
}

void khv_machine_return_irq(const struct khv_route *route)
{
	CHECK(!mock.irqs[route->irq].target && !mock.irqs[route->irq].masked);
	mock.irqs[route->irq].taken = false;
}

void khv_machine_aim_irq(u32 irq, const struct khv_hart *from,
			 const struct khv_hart *to)
{
	CHECK(mock.irqs[irq].taken && mock.irqs[irq].target == from);
	mock.irqs[irq].target = to;
}

void khv_machine_mask_irq(u32 irq)
{
	mock.irqs[irq].masked = true;
}

void khv_machine_unmask_irq(u32 irq, const struct khv_hart *target)
{
	CHECK(target && mock.irqs[irq].target == target);
	mock.irqs[irq].masked = false;
}

/*
 * Aligned memory with nothing accessible around it, so that a stray access is a
 * crash.
 */
static u64 map(u64 size)
{
	u8 *area = mmap(NULL, size + 4 * KHV_MEMORY_GRAIN, PROT_NONE,
			MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	u64 base = ((u64)area + 2 * KHV_MEMORY_GRAIN) & -KHV_MEMORY_GRAIN;

	EQUAL(mprotect((void *)base, size, PROT_READ | PROT_WRITE), 0);
	return base;
}

void mock_reset(void)
{
	mock.pool   = map(POOL_SIZE);
	khv.control = map(KHV_CONTROL_SIZE);
	khv.pool    = (struct khv_partition){ 1, { { mock.pool, POOL_SIZE } } };
	khv.pmp_entries = 8;
	khv.pmp_grain	= 4096;
	khv.can_seal	= true;
	khv.problem	= 0;
	khv.file_stride = 2 * 4096;
	for (u32 id = 0; id < HARTS; id++) {
		khv.harts[id].place	 = KHV_HART_ROOT;
		khv.harts[id].file	 = FILE_OF(id);
		khv.harts[id].file_index = id;
	}
}

bool pmp_allows(const struct khv_pmp *plan, u64 address)
{
	for (u32 i = 0; i < plan->count; i++) {
		u64 word = address >> 2, own = plan->address[i],
		    low_bits = own ^ (own + 1);
		u32 mode     = plan->config[i] >> 3;

		if ((mode == 1 && word >= (i ? plan->address[i - 1] : 0) &&
		     word < own) ||
		    (mode == 3 && (word | low_bits) == (own | low_bits)))
			return (plan->config[i] & KHV_PMP_RW) == KHV_PMP_RW;
	}
	return false;
}

u64 roll(void)
{
	static u64 state = 0x4b4856;

	state ^= state << 13;
	state ^= state >> 7;
	return state ^= state << 17;
}

u64 root(u64 function, u64 a0, u64 a1, u64 a2)
{
	struct khv_result result =
		khv_root_call(function, (u64[6]){ a0, a1, a2 });

	return result.error ? result.value : 0;
}

u64 memory_of(u32 number)
{
	return mock.pool + (number - 1) * 4 * MIB;
}

struct khv_guest *create(u32 number, u32 max_harts)
{
	EQUAL(root(KHV_SBI_PARTITION_ADD, number, memory_of(number), 4 * MIB),
	      0);
	EQUAL(root(KHV_SBI_GUEST_CREATE, number, number, 0), 0);
	EQUAL(root(KHV_SBI_GUEST_LIMIT, number, max_harts, 0), 0);
	EQUAL(root(KHV_SBI_HART_MOVE, number, KHV_KEEPER_ROOT, number), 0);
	return &khv.guests[number - 1];
}

struct khv_hart *run(u32 number, u32 max_harts)
{
	struct khv_guest *guest = create(number, max_harts);

	EQUAL(root(KHV_SBI_GUEST_START, number, memory_of(number), 0), 0);
	return guest->harts[0];
}

struct khv_result call(struct khv_hart *self, u64 extension, u64 function,
		       u64 a0, u64 a1, u64 a2)
{
	struct khv_result result;

	EQUAL(khv_guest_call(self, extension, function, (u64[6]){ a0, a1, a2 },
			     &result),
	      KHV_ANSWERED);
	return result;
}

void check_harts_and_locks(void)
{
	u32 shut = 0;

	EQUAL(khv.lock.next, khv.lock.serving);
	for (struct khv_hart *hart = khv.harts; hart < khv.harts + HARTS;
	     hart++) {
		EQUAL(hart->place == KHV_HART_GUEST, hart->runs != NULL);
		EQUAL(hart->fences_asked, 0);
		CHECK(!hart->reserved_for || (hart->place > KHV_HART_ROOT &&
					      hart->reserved_for->state));
		if (hart->runs) {
			CHECK(hart->runs->harts[hart->index] == hart);
			CHECK(khv_partition_contains(hart->runs->partition,
						     hart->entry, 2));
			CHECK(!hart->reserved_for ||
			      hart->reserved_for == hart->runs);
			EQUAL(!!(hart->events & KHV_EVENT_LEAVE),
			      hart->runs->state == KHV_STATE_STOPPING);
		} else {
			EQUAL(hart->events, 0);
		}
	}
	khv_for_each_guest(guest) {
		EQUAL(guest->lock.next, guest->lock.serving);
		EQUAL(guest->running != 0,
		      guest->state == KHV_STATE_RUNNING ||
			      guest->state == KHV_STATE_STOPPING);
		EQUAL(guest->shut, guest->running && guest->private_size);
		CHECK(khv_harts_running(guest) <= guest->max_harts);
		shut += guest->shut;
	}
	EQUAL(khv.shut_guests, shut);
}
