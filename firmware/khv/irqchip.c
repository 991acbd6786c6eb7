/* SPDX-License-Identifier: BSD-2-Clause */
/*
 * The board's own interrupt controller, for devices that guests own: the M-mode
 * contexts of a PLIC, or the M-level domain of an APLIC that delivers directly.
 */

#include <libfdt.h>
#include <sbi_utils/fdt/fdt_helper.h>

#include "opensbi.h"

#define PLIC_PRIORITY(irq) (4 * (irq))

/* The Advanced Interrupt Architecture, chapter 4. */
#define APLIC_DOMAINCFG	     0
#define APLIC_ENABLED	     0x100
#define APLIC_SOURCECFG(irq) (4 * (irq))
#define APLIC_DELEGATED	     0x400
#define APLIC_SETIENUM	     0x1edc
#define APLIC_CLRIENUM	     0x1fdc
#define APLIC_TARGET(irq)    (0x3000 + 4 * (irq))
#define APLIC_IDELIVERY(c)   (0x4000 + 32 * (c))
#define APLIC_ITHRESHOLD(c)  (0x4008 + 32 * (c))
#define APLIC_CLAIMI(c)	     (0x401c + 32 * (c))

static u64 base;
static bool is_aplic;
static u32 last_irq;
static u16 contexts[KHV_MAX_HARTS];

static u32 get(u32 offset)
{
	return khv_machine_read(base + offset);
}

static void put(u32 offset, u32 value)
{
	khv_machine_write(base + offset, value);
}

static u32 context_of(const struct khv_hart *hart)
{
	return contexts[khv_hart_id(hart)];
}

/*
 * trigger is the device tree's: 1 and 2 for the rising and falling edge, 4 and
 * 8 for high and low.
 */
bool khv_machine_take_irq(struct khv_route *route, u64 trigger)
{
	if (!base || route->irq > last_irq || trigger > 8 || !trigger ||
	    trigger & (trigger - 1))
		return false;
	if (!is_aplic)
		return true;
	route->roots = get(APLIC_SOURCECFG(route->irq));
	if (!(route->roots & APLIC_DELEGATED))
		return false;
	put(APLIC_SOURCECFG(route->irq), 4 + khv_lowest(trigger));
	put(APLIC_DOMAINCFG, APLIC_ENABLED);
	return true;
}

void khv_machine_return_irq(const struct khv_route *route)
{
	if (is_aplic)
		put(APLIC_SOURCECFG(route->irq), route->roots);
}

/*
 * Locked, as a hart may be ending a stray interrupt while another aims one at
 * it. Each hart has its own lock, so that no guest waits for another.
 */
static void plic_enable(const struct khv_hart *hart, u32 irq, bool on)
{
	static struct khv_lock locks[KHV_MAX_HARTS];
	u32 word = PLIC_ENABLE(context_of(hart)) + irq / 32 * 4;

	khv_lock(&locks[khv_hart_id(hart)]);
	put(word, (get(word) & ~BIT(irq % 32)) | (u32)on << irq % 32);
	khv_unlock(&locks[khv_hart_id(hart)]);
}

void khv_machine_aim_irq(u32 irq, const struct khv_hart *from,
			 const struct khv_hart *to)
{
	if (is_aplic && to) {
		put(APLIC_ITHRESHOLD(context_of(to)), 0);
		put(APLIC_IDELIVERY(context_of(to)), 1);
		put(APLIC_TARGET(irq), context_of(to) << 18 | 1);
	}
	if (is_aplic && !(from && to))
		put(to ? APLIC_SETIENUM : APLIC_CLRIENUM, irq);
	if (!is_aplic && from)
		plic_enable(from, irq, false);
	if (!is_aplic && to) {
		put(PLIC_PRIORITY(irq), 1);
		put(PLIC_THRESHOLD(context_of(to)), 0);
		plic_enable(to, irq, true);
	}
}

/* A PLIC holds a claimed interrupt back by itself, until it is completed. */
void khv_machine_mask_irq(u32 irq)
{
	if (is_aplic)
		put(APLIC_CLRIENUM, irq);
}

void khv_machine_unmask_irq(u32 irq, const struct khv_hart *target)
{
	put(is_aplic ? APLIC_SETIENUM : PLIC_CLAIM(context_of(target)), irq);
}

/*
 * A PLIC's M-mode contexts are open to the root, so a guest that needs none does
 * not listen to its own. With no such controller, kicks may come that way.
 */
u64 khv_irqchip_enables(const struct khv_guest *guest)
{
	return guest->routed || !base ? MIP_MEIP : 0;
}

static int __attribute__((flatten)) handle(void)
{
	struct khv_hart *self = &khv.harts[current_hartid() % KHV_MAX_HARTS];
	u32 context	      = context_of(self);
	u32 irq		      = is_aplic ? get(APLIC_CLAIMI(context)) >> 16
					 : get(PLIC_CLAIM(context));

	if (!irq || khv_device_interrupt(self, irq) || is_aplic)
		return 0;
	/* A PLIC takes a completion only for an interrupt that is enabled. */
	plic_enable(self, irq, true);
	put(PLIC_CLAIM(context), irq);
	plic_enable(self, irq, false);
	return 0;
}

/*
 * Notes each hart's M-mode context, and tells whether the controller has one
 * for every hart.
 */
static bool read_contexts(const void *fdt, int node)
{
	int size;
	const fdt32_t *cells =
		fdt_getprop(fdt, node, "interrupts-extended", &size);
	u64 found = 0;
	u32 hart;

	for (int i = 0; cells && i < size / 8; i++) {
		int cpu = fdt_parent_offset(
			fdt, fdt_node_offset_by_phandle(
				     fdt, fdt32_to_cpu(cells[2 * i])));
		u32 cause = fdt32_to_cpu(cells[2 * i + 1]);

		/*
		 * OpenSBI has already hidden a PLIC's M-mode contexts from the
		 * root, as -1.
		 */
		if ((cause == IRQ_M_EXT || cause == -1u) &&
		    !fdt_parse_hart_id(fdt, cpu, &hart) &&
		    hart < KHV_MAX_HARTS && !(found & KHV_BIT(hart))) {
			contexts[hart] = i;
			found |= KHV_BIT(hart);
		}
	}
	khv_for_each_hart(each) {
		if (each->place == KHV_HART_ROOT &&
		    !(found & KHV_BIT(khv_hart_id(each))))
			return false;
	}
	return true;
}

void khv_irqchip_probe(const void *fdt)
{
	static const char *const names[] = { "riscv,aplic", "riscv,plic0",
					     "sifive,plic-1.0.0" };
	static struct khv_irqchip chip	 = { .handle = handle };

	for (u32 i = 0; i < array_size(names); i++) {
		for (int node = -1; (node = fdt_node_offset_by_compatible(
					     fdt, node, names[i])) >= 0;) {
			const fdt32_t *count = fdt_getprop(
				fdt, node,
				i ? "riscv,ndev" : "riscv,num-sources", NULL);

			if (count && read_contexts(fdt, node) &&
			    !fdt_get_node_addr_size(fdt, node, 0, &base,
						    NULL)) {
				is_aplic = !i;
				last_irq = fdt32_to_cpu(*count);
				khv_irqchip_add(&chip);
				return;
			}
		}
	}
}
