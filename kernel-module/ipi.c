// SPDX-License-Identifier: GPL-2.0
/*
 * A doorbell for any board: the firmware raises the software interrupt of one
 * of the root's harts. Linux takes that for an IPI with no message, and we look
 * at the guests after each.
 */

#include "khv.h"

#include <linux/cpuhotplug.h>
#include <linux/interrupt.h>
#include <linux/irq.h>
#include <linux/irqdomain.h>
#include <asm/irq.h>

static void (*answer)(void);
static unsigned int irq;
/* Linux's handler. There is none where IPIs go through IMSICs. */
static irq_flow_handler_t linuxs;
static DEFINE_PER_CPU(int, device_id);
static int hotplug_state, listener = -1;

static void after_ipi(void)
{
	if (smp_processor_id() != READ_ONCE(listener))
		return;
	/* The interrupt is cleared before the look, so no later ring is lost. */
	mb();
	answer();
}

static void handle_shared(struct irq_desc *desc)
{
	linuxs(desc);
	after_ipi();
}

static irqreturn_t handle_own(int irq, void *unused)
{
	csr_clear(CSR_IP, IE_SIE);
	after_ipi();
	return IRQ_HANDLED;
}

/* Moves the doorbell to an online CPU other than "leaving", if there is one. */
static void listen_without(int leaving)
{
	int cpu, hart = -1;

	for_each_online_cpu(cpu) {
		hart = cpu == leaving ? -1 : khv_hart_of(cpu);
		if (hart >= 0)
			break;
	}
	WRITE_ONCE(listener, hart < 0 ? -1 : cpu);
	khv_sbi(KHV_SBI_RING_BY_IPI, hart, 0, 0);
	/* For a ring that went to the last one. */
	mb();
	answer();
}

static int cpu_comes(unsigned int cpu)
{
	if (!linuxs)
		enable_percpu_irq(irq, IRQ_TYPE_NONE);
	if (listener < 0)
		listen_without(-1);
	return 0;
}

static int cpu_goes(unsigned int cpu)
{
	if (cpu == listener)
		listen_without(cpu);
	if (!linuxs)
		disable_percpu_irq(irq);
	return 0;
}

static void let_go(void)
{
	khv_sbi(KHV_SBI_RING_BY_IPI, -1, 0, 0);
	if (linuxs) {
		irq_set_handler(irq, linuxs);
		/* Until no CPU is in ours. */
		synchronize_rcu();
	} else {
		free_percpu_irq(irq, &device_id);
		irq_dispose_mapping(irq);
	}
}

int khv_ipi_init(void (*rung)(void))
{
	struct irq_domain *harts = irq_find_matching_fwnode(
		riscv_get_intc_hwnode(), DOMAIN_BUS_ANY);
	int err;

	if (!harts)
		return -ENODEV;
	answer = rung;
	irq = irq_find_mapping(harts, RV_IRQ_SOFT);
	if (irq) {
		linuxs = irq_data_to_desc(irq_get_irq_data(irq))->handle_irq;
		/* Another CPU may run ours at once. */
		mb();
		irq_set_handler(irq, handle_shared);
	} else {
		irq = irq_create_mapping(harts, RV_IRQ_SOFT);
		err = request_percpu_irq(irq, handle_own, "khv", &device_id);
		if (err) {
			irq_dispose_mapping(irq);
			return err;
		}
	}
	hotplug_state = cpuhp_setup_state(CPUHP_AP_ONLINE_DYN, "khv:doorbell",
					  cpu_comes, cpu_goes);
	if (hotplug_state < 0)
		let_go();
	return min(hotplug_state, 0);
}

void khv_ipi_exit(void)
{
	cpuhp_remove_state(hotplug_state);
	let_go();
}
