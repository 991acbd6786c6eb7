/* SPDX-License-Identifier: BSD-2-Clause */
/*
 * Types, atomics and the lock: all that the portable files need from their
 * surroundings.
 */

#ifndef KHV_BASE_H
#define KHV_BASE_H

#if __STDC_HOSTED__
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
typedef uint8_t u8;
typedef uint16_t u16;
typedef uint32_t u32;
typedef uint64_t u64;
#else
#include <sbi/sbi_types.h>
#endif

#include "khv_abi.h"

#define KHV_BIT(n) (1ULL << (n))
/*
 * These order memory only. Device registers need mb() or the like, whatever
 * fences one compiler emits. A peek or a count orders nothing: it is for a
 * hint, a counter, or a guest's own bytes.
 */
#define khv_peek(p)	  __atomic_load_n(p, __ATOMIC_RELAXED)
#define khv_acquire(p)	  __atomic_load_n(p, __ATOMIC_ACQUIRE)
#define khv_release(p, v) __atomic_store_n(p, v, __ATOMIC_RELEASE)
#define khv_count(p)	  __atomic_fetch_add(p, 1, __ATOMIC_RELAXED)
/* Fully ordered, like the other side's swap or clear of the same word. */
#define khv_set_bits(p, bits) __atomic_fetch_or(p, bits, __ATOMIC_SEQ_CST)
#define khv_fence_memory()    __atomic_thread_fence(__ATOMIC_SEQ_CST)

/*
 * The lowest set bit's number, by de Bruijn's sequence: the firmware links no
 * libgcc.
 */
static inline u32 khv_lowest(u64 bits)
{
	static const u8 position[64] = {
		0,  1,	48, 2,	57, 49, 28, 3,	61, 58, 50, 42, 38, 29, 17, 4,
		62, 55, 59, 36, 53, 51, 43, 22, 45, 39, 33, 30, 24, 18, 12, 5,
		63, 47, 56, 27, 60, 41, 37, 16, 54, 35, 52, 21, 44, 32, 23, 11,
		46, 26, 40, 15, 34, 20, 31, 10, 25, 14, 19, 9,	13, 8,	7,  6,
	};

	return position[(bits & -bits) * 0x03f79d71b4cb0a89ULL >> 58];
}

#define khv_for_each_bit(i, bits)                                           \
	for (u64 rest_ = (bits), i; rest_ && (i = khv_lowest(rest_), true); \
	     rest_ &= rest_ - 1)

/*
 * A ticket lock, so that a guest which keeps taking one cannot starve the root.
 */
struct khv_lock {
	u32 next, serving;
};

static inline void khv_lock(struct khv_lock *lock)
{
	u32 ticket = khv_count(&lock->next);

	/* Pairs with the release in khv_unlock. */
	while (khv_acquire(&lock->serving) != ticket)
		;
}

static inline void khv_unlock(struct khv_lock *lock)
{
	khv_release(&lock->serving, lock->serving + 1);
}

#endif
