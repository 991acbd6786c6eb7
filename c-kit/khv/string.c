/* SPDX-License-Identifier: Apache-2.0 OR MIT */
/* What GCC expects even with no C library. A program may define its own. */

#include "khv.h"

/* GCC would otherwise turn each loop into a call of its own function. */
#pragma GCC optimize("no-tree-loop-distribute-patterns")

__attribute__((weak)) void *memmove(void *to, const void *from, size_t size)
{
	char *target = to;
	const char *source = from;

	if ((uintptr_t)to <= (uintptr_t)from)
		while (size--)
			*target++ = *source++;
	else
		while (size--)
			target[size] = source[size];
	return to;
}

__attribute__((weak)) void *memcpy(void *to, const void *from, size_t size)
{
	for (size_t at = 0; at < size; at++)
		((char *)to)[at] = ((const char *)from)[at];
	return to;
}

__attribute__((weak)) void *memset(void *to, int byte, size_t size)
{
	for (char *target = to; size--;)
		*target++ = byte;
	return to;
}

__attribute__((weak)) int memcmp(const void *one, const void *other,
				 size_t size)
{
	for (const uint8_t *a = one, *b = other; size--; a++, b++)
		if (*a != *b)
			return *a - *b;
	return 0;
}

__attribute__((weak)) size_t strlen(const char *text)
{
	size_t length = 0;

	while (text[length])
		length++;
	return length;
}
