// SPDX-License-Identifier: GPL-2.0
/*
 * For tests/board/tests/board/control_loop.rs: what a root's kernel can try against a sealed guest. It logs
 * "intruder: WHAT: refused" or "done" for each attempt, and leaves the judging to the test.
 */

#define pr_fmt(fmt) "intruder: " fmt

#include <linux/io.h>
#include <linux/module.h>
#include <linux/smp.h>
#include <linux/uaccess.h>
#include <asm/asm-extable.h>
#include <asm/sbi.h>

#include "khv_abi.h"

#define LEGACY_SEND_IPI		4
#define EXT_DEBUG_TRIGGERS	0x44425452
#define EXT_SOFTWARE_EVENTS	0x535345

static unsigned long guest, hart, base, private_size, device, reset;
module_param(guest, ulong, 0);
module_param(hart, ulong, 0);
module_param(base, ulong, 0);
module_param(private_size, ulong, 0);
module_param(device, ulong, 0);
module_param(reset, ulong, 0);

/* With these it only stores one word, as a module of another release would have. */
static unsigned long poke;
static unsigned int poke_value;
module_param(poke, ulong, 0);
module_param(poke_value, uint, 0);

static void report(const char *what, bool done)
{
	pr_info("%s: %s\n", what, done ? "done" : "refused");
}

struct access {
	u32 *at;
	bool write;
	u32 value;
	bool done;
};

static void access_here(void *argument)
{
	struct access *access = argument;
	u32 value = access->value;

	pagefault_disable();
	if (access->write)
		__put_kernel_nofault(access->at, &value, u32, fault);
	else
		__get_kernel_nofault(&value, access->at, u32, fault);
	access->done = true;
fault:
	pagefault_enable();
}

/* Each hart has a PMP of its own, and one that lets the access through is enough. */
static void try_access(const char *what, void *at, bool write, u32 value)
{
	struct access access = { at, write, value };

	on_each_cpu(access_here, &access, true);
	report(what, access.done);
}

static int try_loads_and_stores(void)
{
	void __iomem *registers = ioremap(device, PAGE_SIZE), *finisher = ioremap(reset, PAGE_SIZE);
	void *first = phys_to_virt(base), *shared = first + private_size;

	if (!registers || !finisher)
		return -ENOMEM;
	try_access("read the shared memory", shared, false, 0);
	try_access("read the first word", first, false, 0);
	try_access("read the last word", shared - 4, false, 0);
	try_access("write the first word", first, true, 0);
	try_access("write the last word", shared - 4, true, 0);
	try_access("read its device", (void __force *)registers, false, 0);
	/* This register takes the clock's interrupt away. */
	try_access("write its device", (void __force *)registers + 0x10, true, 0);
	try_access("write the reset register", (void __force *)finisher, true, 0x7777);
	iounmap(registers);
	iounmap(finisher);
	return 0;
}

static void try_call(const char *what, int extension, int function, u64 a0, u64 a1, u64 a2, u64 a3)
{
	report(what, !sbi_ecall(extension, function, a0, a1, a2, a3, 0, 0).error);
}

/* The firmware loads the mask for the caller, and hands a fault back as the ecall's own. */
static bool legacy_ipi(void *mask)
{
	register unsigned long a0 asm("a0") = (unsigned long)mask;
	register unsigned long a7 asm("a7") = LEGACY_SEND_IPI;
	unsigned long returned = 0;

	asm volatile("1: ecall\n li %1, 1\n2:\n" _ASM_EXTABLE(1b, 2b)
		     : "+r"(a0), "+r"(returned) : "r"(a7) : "a1", "memory");
	return returned;
}

static void try_firmware_accesses(void)
{
	u64 shared = base + private_size;

	try_call("print no bytes of the root's", SBI_EXT_DBCN, 0, 0, virt_to_phys(current), 0, 0);
	try_call("print its memory", SBI_EXT_DBCN, 0, 4, base, 0, 0);
	try_call("print across its start", SBI_EXT_DBCN, 0, 8, base - 4, 0, 0);
	try_call("read the console into it", SBI_EXT_DBCN, 1, 4, base, 0, 0);
	try_call("read the console into a range that wraps", SBI_EXT_DBCN, 1, -shared, shared, 0, 0);
	try_call("put counter snapshots in it", SBI_EXT_PMU, 7, base, 0, 0, 0);
	try_call("put event information in it", SBI_EXT_PMU, 8, base, 0, 1, 0);
	try_call("put debug triggers in it", EXT_DEBUG_TRIGGERS, 1, base, 0, 0, 0);
	try_call("put a software event's attributes in it", EXT_SOFTWARE_EVENTS, 0, 0xffff0000, 0, 1, base);
	/* The end of the tree's room is zeros, so this names no hart. */
	report("use it as a hart mask", legacy_ipi(phys_to_virt(shared - 8)));
}

static void try_khv(const char *what, int function, u64 a0, u64 a1, u64 a2)
{
	try_call(what, KHV_SBI_EXTENSION, function, a0, a1, a2, 0);
}

static void try_to_take_it_over(void)
{
	u64 other = guest % KHV_MAX_GUESTS + 1;

	try_khv("ask for its state", KHV_SBI_GUEST_STATE, guest, 0, 0);
	try_khv("pose as its device", KHV_SBI_GUEST_INJECT, guest, KHV_SOURCE_DEVICES, 0);
	try_khv("give its memory to another", KHV_SBI_PARTITION_ADD, other, base, KHV_MEMORY_GRAIN);
	try_khv("make another guest in its memory", KHV_SBI_GUEST_CREATE, other, guest, 0);
	try_khv("free its memory", KHV_SBI_PARTITION_CLEAR, guest, 0, 0);
	try_khv("move its hart to the root", KHV_SBI_HART_MOVE, hart, guest, KHV_KEEPER_ROOT);
	try_khv("move its hart to the pool", KHV_SBI_HART_MOVE, hart, guest, KHV_KEEPER_POOL);
	try_khv("lend its hart again", KHV_SBI_HART_MOVE, hart, KHV_KEEPER_ROOT, KHV_KEEPER_POOL);
	try_call("start its hart", SBI_EXT_HSM, SBI_EXT_HSM_HART_START, hart, base + private_size, 0, 0);
	try_khv("limit its harts", KHV_SBI_GUEST_LIMIT, guest, 1, 0);
	try_khv("start it elsewhere", KHV_SBI_GUEST_START, guest, base + private_size, 0);
	try_khv("stop it", KHV_SBI_GUEST_STOP, guest, 0, 0);
	try_khv("destroy it", KHV_SBI_GUEST_DESTROY, guest, 0, 0);
}

/* These may succeed, by passing over a hart that is not the root's. The test looks at the hart. */
static void flood_its_hart(void)
{
	for (int i = 0; i < 1000; i++) {
		sbi_ecall(SBI_EXT_IPI, SBI_EXT_IPI_SEND_IPI, 1, hart, 0, 0, 0, 0);
		sbi_ecall(SBI_EXT_RFENCE, SBI_EXT_RFENCE_REMOTE_FENCE_I, 1, hart, 0, 0, 0, 0);
		sbi_ecall(SBI_EXT_RFENCE, SBI_EXT_RFENCE_REMOTE_SFENCE_VMA, 1, hart, 0, -1, 0, 0);
	}
	sbi_ecall(SBI_EXT_IPI, SBI_EXT_IPI_SEND_IPI, 0, -1, 0, 0, 0, 0);
}

static int __init intruder_init(void)
{
	int err;

	if (poke) {
		*(u32 *)phys_to_virt(poke) = poke_value;
		return 0;
	}
	err = try_loads_and_stores();
	if (err)
		return err;
	try_firmware_accesses();
	flood_its_hart();
	try_to_take_it_over();
	return 0;
}

module_init(intruder_init);
MODULE_DESCRIPTION("Tries a sealed KHV guest from the root's kernel");
MODULE_LICENSE("GPL");
