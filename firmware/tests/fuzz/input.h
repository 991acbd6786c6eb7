/* SPDX-License-Identifier: BSD-2-Clause */
/* The fuzzer's bytes, read as numbers. Past their end they are zeros. */

#ifndef INPUT_H
#define INPUT_H

#include "test.h"

static struct input {
	const u8 *next;
	size_t left;
} input;

static inline u64 take(u32 bytes)
{
	u64 value = 0;

	for (u32 i = 0; i < bytes && input.left; i++, input.left--)
		value |= (u64)*input.next++ << 8 * i;
	return value;
}

/* The count is at most 256. */
static inline u32 below(u32 count)
{
	return take(1) % count;
}

int LLVMFuzzerTestOneInput(const u8 *data, size_t size);

#endif
