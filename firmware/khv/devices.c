/* SPDX-License-Identifier: BSD-2-Clause */
/*
 * Pass-through: a device's registers join the guest's PMP, and its interrupt
 * goes to M-mode on one of the guest's own harts, so that neither depends on
 * the root.
 */

#include "machine.h"

static struct khv_route *route_of(struct khv_guest *guest, u32 source)
{
	return &guest->routes[source - KHV_SOURCE_DEVICES];
}

void khv_guest_plan(const struct khv_guest *guest, struct khv_pmp *plan)
{
	plan->count = 0;
	khv_pmp_add(plan, guest->partition, KHV_PMP_RWX);
	khv_pmp_add(plan, &guest->devices, KHV_PMP_RW);
	khv_pmp_add(plan, &guest->files.pages, KHV_PMP_RW);
	khv_channels_plan(guest, plan);
}

u64 khv_add_registers(struct khv_guest *guest, u64 base, u64 size)
{
	struct khv_partition control = {
		1, { { khv.control, KHV_CONTROL_SIZE } }
	};
	struct khv_pmp plan;
	u64 refusal = 0;

	/*
	 * PMP drops an address's bits from 56 on, which would make it another
	 * address.
	 */
	if (base + size <= base || (base + size) >> 56 ||
	    (base | size) % khv.pmp_grain ||
	    !khv_machine_is_roots(base, size) ||
	    khv_partition_overlaps(&khv.pool, base, size) ||
	    khv_partition_overlaps(&control, base, size) ||
	    khv_partition_overlaps(&khv.guarded, base, size) ||
	    khv_partition_overlaps(&khv.aliases, base, size) ||
	    khv_partition_overlaps(&khv.iopmp, base, size))
		return KHV_REFUSED_RANGE;
	khv_for_each_guest(other) {
		if (khv_partition_overlaps(&other->devices, base, size))
			return KHV_REFUSED_DEVICE_OWNED;
	}
	if (guest->devices.count == KHV_MAX_RANGES)
		return KHV_REFUSED_PMP_ENTRIES;

	guest->devices.ranges[guest->devices.count++] =
		(struct khv_range){ base, size };
	khv_guest_plan(guest, &plan);
	if (plan.count > khv.pmp_entries)
		refusal = KHV_REFUSED_PMP_ENTRIES;
	else if (guest->private_size && !khv_root_plan_fits())
		refusal = KHV_REFUSED_ROOT_PMP;
	guest->devices.count -= !!refusal;
	return refusal;
}

/* The guest's source for one of the board's interrupts, or 0. */
static u32 source_of(struct khv_guest *guest, u32 irq)
{
	/* Sources are given out in order, so the set has no gaps. */
	u64 rest = khv_peek(&guest->routed) >> KHV_SOURCE_DEVICES;

	for (u32 source = KHV_SOURCE_DEVICES; rest; source++, rest >>= 1) {
		if (route_of(guest, source)->irq == irq)
			return source;
	}
	return 0;
}

u64 khv_add_interrupt(struct khv_guest *guest, u64 irq, u64 trigger,
		      u64 *source)
{
	struct khv_route route = { .irq = irq };
	u32 end =
		guest->channel_count ? KHV_SOURCE_CHANNELS : KHV_SOURCE_CONSOLE;
	u64 free =
		~guest->routed & (KHV_BIT(end) - KHV_BIT(KHV_SOURCE_DEVICES));

	if (irq - 1 >= 1023 || !free)
		return KHV_REFUSED_ARGUMENT;
	khv_for_each_guest(other) {
		if (source_of(other, irq))
			return KHV_REFUSED_DEVICE_OWNED;
	}
	if (!khv_machine_take_irq(&route, trigger))
		return KHV_REFUSED_NO_ROUTE;

	*source = khv_lowest(free);
	khv_lock(&guest->lock);
	*route_of(guest, *source) = route;
	guest->routed |= KHV_BIT(*source);
	khv_unlock(&guest->lock);
	return 0;
}

void khv_release_devices(struct khv_guest *guest)
{
	khv_iopmp_release(guest);
	khv_lock(&guest->lock);
	khv_for_each_bit(source, guest->routed)
		khv_machine_return_irq(route_of(guest, source));
	guest->routed	     = 0;
	guest->devices.count = 0;
	khv_unlock(&guest->lock);
}

/*
 * After a hart has come or gone: the guest's lowest running hart takes its
 * devices' interrupts.
 */
void khv_routes_follow(struct khv_guest *guest)
{
	struct khv_hart *target =
		guest->running ? guest->harts[khv_lowest(guest->running)]
			       : NULL;

	if (!target) {
		guest->plic.claimed = guest->plic.edge = 0;
		khv_routes_rearm(guest);
	}
	khv_for_each_bit(source, target != guest->target ? guest->routed : 0)
		khv_machine_aim_irq(route_of(guest, source)->irq, guest->target,
				    target);
	guest->target = target;
}

/*
 * A hart's warm start clears its context, and may have run after the interrupts
 * were aimed at it.
 */
void khv_routes_renew(struct khv_hart *self)
{
	struct khv_guest *guest = self->runs;

	khv_lock(&guest->lock);
	khv_for_each_bit(source, guest->target == self ? guest->routed : 0)
		khv_machine_aim_irq(route_of(guest, source)->irq, self, self);
	khv_unlock(&guest->lock);
}

/*
 * An interrupt stays masked at the board's controller until the guest has
 * completed it.
 */
void khv_routes_rearm(struct khv_guest *guest)
{
	u64 completed =
		guest->masked & ~(guest->plic.claimed | guest->plic.edge);

	khv_for_each_bit(source, completed)
		khv_machine_unmask_irq(route_of(guest, source)->irq,
				       guest->target);
	guest->masked &= ~completed;
}

static bool deliver(struct khv_hart *self, struct khv_guest *guest, u32 irq)
{
	u32 source;

	khv_lock(&guest->lock);
	source = guest->target ? source_of(guest, irq) : 0;
	if (source) {
		khv_machine_mask_irq(irq);
		guest->masked |= KHV_BIT(source);
		khv_plic_edge(&guest->plic, source);
	}
	khv_plic_unlock(self, guest);
	return source;
}

/*
 * The calling hart has claimed one of the board's interrupts. False if it is no
 * running guest's.
 */
bool khv_device_interrupt(struct khv_hart *self, u32 irq)
{
	if (self->entered && deliver(self, self->runs, irq))
		return true;
	/* It was on its way while the hart left its guest. */
	khv_for_each_guest(guest) {
		if (source_of(guest, irq))
			return deliver(self, guest, irq);
	}
	return false;
}
