/* SPDX-License-Identifier: Apache-2.0 OR MIT */
/* From start.S to main, and the guest's end. */

#include "khv.h"

#define SBI_RESET 0x53525354

struct khv_machine khv_machine;

struct khv_sbi_result khv_sbi(long extension, long function, uintptr_t a0,
			      uintptr_t a1, uintptr_t a2)
{
	register uintptr_t r0 __asm__("a0") = a0;
	register uintptr_t r1 __asm__("a1") = a1;
	register uintptr_t r2 __asm__("a2") = a2;
	register long r6 __asm__("a6") = function;
	register long r7 __asm__("a7") = extension;

	__asm__ volatile("ecall"
			 : "+r"(r0), "+r"(r1)
			 : "r"(r2), "r"(r6), "r"(r7)
			 : "memory");
	return (struct khv_sbi_result){ r0, r1 };
}

static _Noreturn void reset(int type, int reason)
{
	for (;;)
		khv_sbi(SBI_RESET, 0, type, reason, 0);
}

void khv_power_off(void)
{
	reset(0, 0);
}

void khv_reboot(void)
{
	reset(1, 0);
}

void khv_crash(void)
{
	reset(0, 1);
}

static bool has_sstc(void)
{
	size_t size = 0;
	const char *names = khv_property("cpu", "riscv,isa-extensions", &size);

	for (size_t at = 0; at + 5 <= size; at += strlen(names + at) + 1)
		if (!memcmp(names + at, "sstc", 5))
			return true;
	return false;
}

typedef void (*constructor)(void);

_Noreturn void khv_start(const void *tree, uintptr_t start, uintptr_t end,
			 const constructor *first, const constructor *last)
{
	size_t size = 0;
	const void *found;
	int status;

	khv_machine.tree = tree;
	khv_machine.image = (struct khv_range){ start, end };
	khv_machine.memory = khv_registers("memory");
	khv_machine.shared = khv_registers("shared");
	khv_machine.sstc = has_sstc();
	found = khv_property("chosen", "bootargs", NULL);
	khv_machine.command_line = found ? found : "";
	found = khv_property("cpus", "timebase-frequency", &size);
	khv_machine.ticks_per_second = khv_number(found, size);

	/* start.S has checked that it ends before the tree. */
	found = khv_property("chosen", "linux,initrd-start", &size);
	if (found && end > khv_number(found, size)) {
		khv_printf(
			"the program and its stack take %lu KiB, which fills its memory; give the guest more\n",
			(end - start) >> 10);
		khv_crash();
	}

	while (first < last)
		(*first++)();
	status = main();
	if (!status)
		khv_power_off();
	khv_printf("main returned %d\n", status);
	khv_crash();
}
