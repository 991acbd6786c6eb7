// SPDX-License-Identifier: GPL-2.0
/*
 * A RISC-V IOMMU that Linux has no driver for, by version 1.0 of its
 * specification. A guest's devices get its second-stage tables, and all others
 * pass untranslated.
 *
 * All that the IOMMU reads is in one grain of the pool, so that the fence
 * outlasts this kernel.
 */

#include "khv.h"

#include <linux/io.h>
#include <linux/iopoll.h>
#include <linux/of_address.h>
#include <linux/sizes.h>

#define CAPABILITIES 0
#define DDTP	     16
#define CQB	     24
#define CQH	     32
#define CQT	     36
#define FQB	     40
#define FQH	     48
#define FQT	     52
#define CQCSR	     72
#define FQCSR	     76

#define HAS_SV39X4 BIT(17)
/* With it, a device context has 64 bytes, and otherwise 32. */
#define HAS_MSI_FLAT BIT(22)
#define DDTP_BUSY    BIT(4)
#define DDTP_MODE    15
/* With none, every device passes. */
#define DDTP_LEVELS(n) ((n) + 1)
#define QUEUE_ENABLE   BIT(0)
#define QUEUE_ERRORS   GENMASK(11, 8)
#define QUEUE_ON       BIT(16)
#define QUEUE_BUSY     BIT(17)
#define VALID	       1
#define SV39X4	       (8ULL << 60)

#define INVALIDATE_CONTEXTS 3
#define INVALIDATE_PAGES    (1 | 1 << 7)
/* Also waits for the reads and writes that have been let through. */
#define FENCE (2 | BIT(12) | BIT(13))

#define PAGES	   (KHV_MEMORY_GRAIN / PAGE_SIZE)
#define COMMANDS   (PAGE_SIZE / 16)
#define FAULTS	   (PAGE_SIZE / 32)
#define DIRECTORY  0xff
#define LOST	   0xfe
#define TIMEOUT_US USEC_PER_SEC

static struct arena {
	/*
	 * Of each page: a guest's number, DIRECTORY, LOST, or 0 if it is free.
	 */
	u8 owners[PAGE_SIZE];
	u64 commands[COMMANDS][2];
	u64 faults[FAULTS][4];
	/*
	 * By level, the tables that all untranslated devices share until one of
	 * them differs.
	 */
	u64 shared[3][PAGE_SIZE / 8];
	u64 top[PAGE_SIZE / 8];
} *arena;

static struct device_node *node;
static struct resource range;
static void __iomem *registers;
static u32 levels, context_words;

static u64 pointer_to(void *page)
{
	return virt_to_pfn(page) << 10;
}

static void *take_pages(u8 owner, u32 count)
{
	for (u32 page = 0; page < PAGES; page += count) {
		if (!memchr_inv(arena->owners + page, 0, count)) {
			memset(arena->owners + page, owner, count);
			return memset((void *)arena + page * PAGE_SIZE, 0,
				      count * PAGE_SIZE);
		}
	}
	return NULL;
}

/*
 * Returns when the IOMMU has forgotten every entry from before, and no DMA uses
 * one.
 */
static int invalidate(void)
{
	static const u64 commands[] = { INVALIDATE_CONTEXTS, INVALIDATE_PAGES,
					FENCE };
	u32 tail = readl(registers + CQT) % COMMANDS, head;

	for (int i = 0; i < ARRAY_SIZE(commands);
	     i++, tail = (tail + 1) % COMMANDS)
		arena->commands[tail][0] = commands[i];
	/* writel orders the tables and the commands before it. */
	writel(tail, registers + CQT);
	return readl_poll_timeout(registers + CQH, head, head == tail, 10,
				  TIMEOUT_US);
}

/* The device's own context, or NULL if there is no room for it. */
static u64 *context_of(u32 id)
{
	u32 per_leaf = PAGE_SIZE / 8 / context_words, rest = id / per_leaf;
	u64 *table = arena->top;

	if (rest >> 9 * (levels - 1))
		return NULL;
	for (int below = levels - 2; below >= 0; below--) {
		u64 *entry = &table[rest >> 9 * below & 511];

		table = pfn_to_virt(*entry >> 10);
		if (table == arena->shared[below]) {
			table = take_pages(DIRECTORY, 1);
			if (!table)
				return NULL;
			copy_page(table, arena->shared[below]);
			/*
			 * The IOMMU, which walks by address, must find the copy
			 * whole.
			 */
			dma_wmb();
			WRITE_ONCE(*entry, pointer_to(table) | VALID);
		}
	}
	return table + id % per_leaf * context_words;
}

/*
 * A guest's number is the GSCID of its devices. Only a context's second word
 * has the mode's bit.
 */
static u32 owner_of(const u64 *context)
{
	return context[1] & SV39X4 ?
		       (u16)(context[1] >> 44) % ARRAY_SIZE(khv_guests) :
		       0;
}

static int set_context(u64 *context, bool valid, u64 second_stage)
{
	/*
	 * The IOMMU may read the words in any order, so it must not look while
	 * they change.
	 */
	WRITE_ONCE(context[0], 0);
	if (invalidate())
		return -ETIMEDOUT;
	WRITE_ONCE(context[1], second_stage);
	/*
	 * The IOMMU that finds the context valid finds its second word, and the
	 * tables behind that.
	 */
	dma_wmb();
	WRITE_ONCE(context[0], valid);
	return invalidate();
}

static void *new_table(struct khv_stage2 *tables)
{
	return take_pages(arena->owners[((void *)tables->root - (void *)arena) /
					PAGE_SIZE],
			  1);
}

static void give_tables(struct khv_guest *guest, u8 owner)
{
	for (u32 page = 0; page < PAGES; page++) {
		if (arena->owners[page] == guest->number)
			arena->owners[page] = owner;
	}
	guest->dma_tables = NULL;
}

bool khv_iommu_is(const struct device_node *candidate)
{
	return arena && candidate == node;
}

int khv_iommu_attach(struct khv_guest *guest, u32 id,
		     struct khv_refusal *refusal)
{
	u64 *context = context_of(id);

	if (context && owner_of(context))
		return khv_refuse(refusal, KHV_REFUSED_DEVICE_OWNED,
				  owner_of(context));
	if (context && !guest->dma_tables) {
		struct khv_stage2 tables = { take_pages(guest->number, 4),
					     new_table };

		if (tables.root &&
		    khv_dma_map_all(guest, khv_stage2_map, &tables))
			guest->dma_tables = tables.root;
		else
			give_tables(guest, 0);
	}
	if (!context || !guest->dma_tables)
		return khv_refuse(refusal, KHV_REFUSED_FENCE_FULL, 0);
	return set_context(context, true,
			   SV39X4 | (u64)guest->number << 44 |
				   virt_to_pfn(guest->dma_tables));
}

/* The guest's devices now reach nothing. */
void khv_iommu_release(struct khv_guest *guest)
{
	if (!arena)
		return;
	for (u32 page = sizeof(*arena) / PAGE_SIZE - 1; page < PAGES; page++) {
		u64 *words = (void *)arena + page * PAGE_SIZE;

		for (u32 i = 0;
		     arena->owners[page] == DIRECTORY && i < PAGE_SIZE / 8;
		     i += context_words) {
			/*
			 * An IOMMU that does not answer may still walk the
			 * tables: they are never reused.
			 */
			if (owner_of(words + i) == guest->number &&
			    WARN_ON(set_context(words + i, false, 0)))
				give_tables(guest, LOST);
		}
	}
	give_tables(guest, 0);
}

/* Lets a device that reaches nothing pass untranslated again. */
void khv_iommu_return(u32 id)
{
	u64 *context = context_of(id);

	if (context && !context[0])
		WARN_ON(set_context(context, true, 0));
}

/* Counts the faults in the queue. One that finds it full is lost. */
void khv_iommu_collect(void)
{
	u32 head, tail;

	if (!arena)
		return;
	/* readl orders the records after it. */
	tail = readl(registers + FQT) % FAULTS;
	for (head = readl(registers + FQH) % FAULTS; head != tail;
	     head = (head + 1) % FAULTS) {
		u64 *fault = arena->faults[head];
		u64 *context = context_of(fault[0] >> 40);
		struct khv_guest *guest =
			context ? khv_guests[owner_of(context)] : NULL;

		if (guest) {
			guest->page->dma_fault_address = fault[2];
			guest->page->dma_faults++;
		}
	}
	/* Our reads of the records come before the IOMMU's writes over them. */
	mb();
	writel(head, registers + FQH);
	writel(QUEUE_ENABLE | (readl(registers + FQCSR) & QUEUE_ERRORS),
	       registers + FQCSR);
}

static int switch_queue(u32 csr, bool on)
{
	u32 state;

	writel(on ? QUEUE_ENABLE : 0, registers + csr);
	return readl_poll_timeout(registers + csr, state,
				  (state & (QUEUE_ON | QUEUE_BUSY)) ==
					  (on ? QUEUE_ON : 0),
				  10, TIMEOUT_US);
}

static bool set_ddtp(u64 wanted)
{
	u64 ddtp;

	writeq(wanted, registers + DDTP);
	return !readq_poll_timeout(registers + DDTP, ddtp, !(ddtp & DDTP_BUSY),
				   10, TIMEOUT_US) &&
	       ddtp == wanted;
}

static bool start(void)
{
	memset(arena, 0, sizeof(*arena));
	memset(arena->owners, DIRECTORY, sizeof(*arena) / PAGE_SIZE);
	for (u32 i = 0; i < PAGE_SIZE / 8; i++) {
		arena->shared[0][i] = i % context_words ? 0 : VALID;
		arena->shared[1][i] = pointer_to(arena->shared[0]) | VALID;
		arena->shared[2][i] = pointer_to(arena->shared[1]) | VALID;
	}
	if (switch_queue(CQCSR, false) || switch_queue(FQCSR, false))
		return false;
	writeq(pointer_to(arena->commands) | (ilog2(COMMANDS) - 1),
	       registers + CQB);
	writeq(pointer_to(arena->faults) | (ilog2(FAULTS) - 1),
	       registers + FQB);
	writel(0, registers + CQT);
	writel(0, registers + FQH);
	if (switch_queue(CQCSR, true) || switch_queue(FQCSR, true))
		return false;
	for (levels = 3; levels; levels--) {
		copy_page(arena->top, arena->shared[levels - 1]);
		if (set_ddtp(pointer_to(arena->top) | DDTP_LEVELS(levels)))
			return !invalidate();
	}
	return false;
}

/*
 * Starts the IOMMU, or goes on with an earlier root's tables, which guests'
 * devices may be using.
 */
static bool take_up(void)
{
	u64 capabilities = readq(registers + CAPABILITIES),
	    ddtp = readq(registers + DDTP);

	arena = phys_to_virt(khv_memory_last_grain());
	context_words = capabilities & HAS_MSI_FLAT ? 8 : 4;
	levels = (ddtp & DDTP_MODE) - DDTP_LEVELS(0);
	if (levels - 1 < 3)
		return ddtp >> 10 == virt_to_pfn(arena->top);
	/*
	 * An earlier root that did not use the IOMMU may have given the grain
	 * to a guest.
	 */
	for (u32 number = 1; number <= KHV_MAX_GUESTS; number++) {
		if (!khv_sbi(KHV_SBI_GUEST_STATE, number, 0, 0).error)
			return false;
	}
	return capabilities & HAS_SV39X4 && start();
}

/* Before any guest is adopted. */
void khv_iommu_init(void)
{
	node = of_find_compatible_node(NULL, NULL, "riscv,iommu");
	/* Where Linux has a driver, that holds the registers. */
	if (!node || !of_device_is_available(node) ||
	    of_property_present(node, "dma-noncoherent") ||
	    of_address_to_resource(node, 0, &range) ||
	    !request_mem_region(range.start, SZ_4K, "khv"))
		return;
	registers = ioremap(range.start, SZ_4K);
	if (registers && take_up()) {
		khv_memory_claim(virt_to_phys(arena), KHV_MEMORY_GRAIN, false);
		return;
	}
	pr_warn("cannot use the IOMMU %pOF\n", node);
	arena = NULL;
	iounmap(registers);
	release_mem_region(range.start, SZ_4K);
}

/* There is no guest now, and the root's devices go on untranslated. */
void khv_iommu_exit(void)
{
	if (arena) {
		set_ddtp(DDTP_LEVELS(0));
		switch_queue(CQCSR, false);
		switch_queue(FQCSR, false);
		iounmap(registers);
		release_mem_region(range.start, SZ_4K);
	}
	of_node_put(node);
}
