/* SPDX-License-Identifier: BSD-2-Clause */
/*
 * The board's own interrupt controller, for devices that guests own: the M-mode
 * contexts of a PLIC, or the M-level domain of an APLIC, which delivers directly
 * or to the harts' M-level interrupt files.
 */

#include <libfdt.h>
#include <sbi_utils/fdt/fdt_helper.h>

#include "aplic.h"
#include "opensbi.h"

#define PLIC_PRIORITY(irq) (4 * (irq))

/* An M-level file has OpenSBI's IPI first, and then each interrupt plus this. */
#define IPI_IDENTITY 1
#define IMSIC_EIE    0xc0

static u64 base;
static bool is_aplic, sends_messages;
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
	put(APLIC_SOURCECFG(route->irq),
	    APLIC_EDGE_RISING + khv_lowest(trigger));
	put(APLIC_DOMAINCFG,
	    APLIC_ENABLED | (sends_messages ? APLIC_MSI_MODE : 0));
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

/* A level sends one message as it rises, and another only when it is asked to. */
static void retrigger(u32 irq)
{
	if (sends_messages && get(APLIC_SOURCECFG(irq)) >= APLIC_LEVEL_HIGH)
		put(APLIC_SETIP + APLIC_BY_NUMBER, irq);
}

void khv_machine_aim_irq(u32 irq, const struct khv_hart *from,
			 const struct khv_hart *to)
{
	if (sends_messages && to) {
		put(APLIC_TARGET(irq),
		    context_of(to) << APLIC_HART_SHIFT | (irq + IPI_IDENTITY));
	} else if (is_aplic && to) {
		put(APLIC_ITHRESHOLD(context_of(to)), 0);
		put(APLIC_IDELIVERY(context_of(to)), 1);
		put(APLIC_TARGET(irq), context_of(to) << APLIC_HART_SHIFT | 1);
	}
	if (is_aplic && !from)
		put(APLIC_SETIE + APLIC_BY_NUMBER, irq);
	/* Its last message may have gone to a hart that never looks again. */
	if (to)
		retrigger(irq);
	if (!to)
		khv_machine_mask_irq(irq);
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
		put(APLIC_CLRIE + APLIC_BY_NUMBER, irq);
}

void khv_machine_unmask_irq(u32 irq, const struct khv_hart *target)
{
	put(is_aplic ? APLIC_SETIE + APLIC_BY_NUMBER
		     : PLIC_CLAIM(context_of(target)),
	    irq);
	retrigger(irq);
}

/*
 * Readies the calling hart for its guest's devices, and returns the bit for mie.
 *
 * A PLIC's M-mode contexts are open to the root, so a guest that needs none does
 * not listen to its own. With IMSICs, kicks come that way.
 */
u64 khv_irqchip_enables(const struct khv_guest *guest)
{
	for (u32 first = 0; sends_messages && guest->routed &&
			    first <= last_irq + IPI_IDENTITY;
	     first += 64) {
		csr_write(CSR_MISELECT, IMSIC_EIE + first / 32);
		csr_write(CSR_MIREG, -1UL);
	}
	return guest->routed || sends_messages || !base ? MIP_MEIP : 0;
}

/* In place of OpenSBI's handler, which knows only its IPI. */
static int handle_messages(void)
{
	struct khv_hart *self = &khv.harts[current_hartid() % KHV_MAX_HARTS];

	for (u32 identity; (identity = csr_swap(CSR_MTOPEI, 0) >> 16);) {
		if (identity == IPI_IDENTITY)
			sbi_ipi_process();
		else
			khv_device_interrupt(self, identity - IPI_IDENTITY);
	}
	return 0;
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
 * The hart at this position in a controller's "interrupts-extended", and which
 * of its interrupts that is. KHV_MAX_HARTS or more if it is none that we keep
 * track of, and -1 beyond the end.
 */
int khv_nth_hart(const void *fdt, int node, u32 position, u32 *cause)
{
	int size;
	const fdt32_t *cells =
		fdt_getprop(fdt, node, "interrupts-extended", &size);
	u32 hart;

	if (!cells || position >= (u32)size / 8)
		return -1;
	*cause = fdt32_to_cpu(cells[2 * position + 1]);
	node   = fdt_node_offset_by_phandle(fdt,
					    fdt32_to_cpu(cells[2 * position]));
	return fdt_parse_hart_id(fdt, fdt_parent_offset(fdt, node), &hart)
		       ? KHV_MAX_HARTS
		       : MIN(hart, KHV_MAX_HARTS);
}

/*
 * Notes each hart's M-mode context, and tells whether the controller has one
 * for every hart.
 */
static bool read_contexts(const void *fdt, int node)
{
	u64 found = 0;
	u32 cause;
	int hart;

	for (u32 i = 0; (hart = khv_nth_hart(fdt, node, i, &cause)) >= 0; i++) {
		/*
		 * OpenSBI has already hidden a PLIC's M-mode contexts from the
		 * root, as -1.
		 */
		if ((cause == IRQ_M_EXT || cause == -1u) &&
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

/* The root names an interrupt by its number alone, so there must be just one. */
static void probe_sending_aplic(const void *fdt, int imsic, u32 last_identity)
{
	static struct khv_irqchip chip = { .handle = handle_messages };
	int found = 0, aplic = -1;

	for (int node = -1; (node = fdt_node_offset_by_compatible(
				     fdt, node, "riscv,aplic")) >= 0;) {
		const fdt32_t *parent =
			fdt_getprop(fdt, node, "msi-parent", NULL);
		const fdt32_t *count =
			fdt_getprop(fdt, node, "riscv,num-sources", NULL);

		if (count && parent &&
		    fdt32_to_cpu(*parent) == fdt_get_phandle(fdt, imsic)) {
			found++;
			aplic	 = node;
			last_irq = MIN(fdt32_to_cpu(*count),
				       last_identity - IPI_IDENTITY);
		}
	}
	is_aplic = sends_messages =
		found == 1 && khv_irqchip_replace_imsics(&chip) &&
		!fdt_get_node_addr_size(fdt, aplic, 0, &base, NULL);
}

void khv_irqchip_probe(const void *fdt)
{
	static const char *const names[] = { "riscv,aplic", "riscv,plic0",
					     "sifive,plic-1.0.0" };
	static struct khv_irqchip chip	 = { .handle = handle };
	u32 last_identity;
	int imsic = khv_imsic_probe(fdt, contexts, &last_identity);

	if (imsic >= 0) {
		probe_sending_aplic(fdt, imsic, last_identity);
		return;
	}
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
