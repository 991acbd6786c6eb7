/* SPDX-License-Identifier: BSD-2-Clause */
/*
 * A test is a function named by the sentence that it proves. Each starts on a
 * fresh machine.
 */

#ifndef TEST_H
#define TEST_H

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "machine.h"

void add_test(const char *name, void (*run)(void));

#define TEST(name)                                                \
	static void name(void);                                   \
	__attribute__((constructor)) static void add_##name(void) \
	{                                                         \
		add_test(#name, name);                            \
	}                                                         \
	static void name(void)

#define EQUAL(left, right)                                                  \
	do {                                                                \
		long long left_ = (left), right_ = (right);                 \
		if (left_ != right_) {                                      \
			printf("%s:%d: %s is %#llx, not %#llx\n", __FILE__, \
			       __LINE__, #left, left_, right_);             \
			exit(1);                                            \
		}                                                           \
	} while (0)

#define CHECK(condition) EQUAL(!!(condition), true)
#define COUNT(array)	 (sizeof(array) / sizeof(*(array)))

#define MIB	  (1ULL << 20)
#define POOL_SIZE (64 * MIB)
#define HARTS	  6
#define TICK_RATE 24000000ULL
/* Each hart has a supervisor file and a guest file. */
#define FILE_OF(hart) (0x28000000ULL + 0x2000 * (hart))
#define FIRMWARE      0x80000000ULL

/*
 * The pretended machine: harts 0 to 5, with 8 PMP entries, and a pool of real
 * host memory.
 */
extern struct mock {
	u64 pool;
	u64 doorbells, now;
	u64 ticks, guests_timer, own_timer;
	u64 kicks[KHV_MAX_HARTS];
	u64 fences, fenced_size, ipis;
	u64 messages, file, identity; /* how many MSIs, and the last */
	u64 satp;
	bool plic_line;
	/* The board's interrupts. */
	struct {
		bool taken, masked;
		const struct khv_hart *target;
	} irqs[64];
	/*
	 * Runs whenever the firmware looks at the clock, as a daemon would
	 * while a hart waits.
	 */
	void (*meanwhile)(void);
} mock;

void mock_reset(void);
/*
 * Whether S-mode may read and write there, by the privileged specification's
 * matching rules.
 */
bool pmp_allows(const struct khv_pmp *plan, u64 address);
/* Seeded anew for each test. */
u64 roll(void);
/* Makes a root call, and returns its refusal or 0. */
u64 root(u64 function, u64 a0, u64 a1, u64 a2);
/*
 * Creates guest "number" with 4 MiB of its own and one reserved hart, also
 * "number".
 */
struct khv_guest *create(u32 number, u32 max_harts);
/* Creates and starts it, and returns its first hart. */
struct khv_hart *run(u32 number, u32 max_harts);
u64 memory_of(u32 number);
struct khv_result call(struct khv_hart *self, u64 extension, u64 function,
		       u64 a0, u64 a1, u64 a2);
/* What must hold between any two calls. */
void check_harts_and_locks(void);

#define LEGACY_IPI 4
#define HSM	   0x48534d
#define IPI	   0x735049
#define RFENCE	   0x52464e43
#define RESET	   0x53525354
#define CONSOLE	   0x4442434e

#endif
