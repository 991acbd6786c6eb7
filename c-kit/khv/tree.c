/* SPDX-License-Identifier: Apache-2.0 OR MIT */
/*
 * Reading the flattened device tree (Devicetree Specification 0.4, chapter 5).
 * khv has written it, so it is well formed, and its addresses have two cells.
 */

#include "khv.h"

/* Offsets in the header, and the tokens. */
#define OFF_DT_STRUCT  8
#define OFF_DT_STRINGS 12
#define FDT_BEGIN_NODE 1
#define FDT_PROP       3
#define FDT_END	       9

uint64_t khv_number(const void *bytes, size_t size)
{
	uint64_t number = 0;

	for (const uint8_t *byte = bytes; size; size--)
		number = number << 8 | *byte++;
	return number;
}

/* Whether text is name, or is name followed by the separator and more. */
static bool is(const char *text, const char *name, char separator)
{
	while (*name && *text == *name)
		text++, name++;
	return !*name && (!*text || *text == separator);
}

static size_t padded(size_t size)
{
	return (size + 3) & ~(size_t)3;
}

/* Passes over this many matches first. */
static const void *nth_property(const char *node, const char *name,
				size_t *size, size_t skip)
{
	const char *tree = khv_machine.tree;
	const char *at = tree + khv_number(tree + OFF_DT_STRUCT, 4);
	const char *names = tree + khv_number(tree + OFF_DT_STRINGS, 4);
	/* A node's properties all come before its children. */
	bool inside = false;
	uint32_t token, length;

	while ((token = khv_number(at, 4)) != FDT_END) {
		at += 4;
		if (token == FDT_BEGIN_NODE) {
			inside = is(at, node, '@');
			at += padded(strlen(at) + 1);
		} else if (token == FDT_PROP) {
			length = khv_number(at, 4);
			if (inside &&
			    is(names + khv_number(at + 4, 4), name, 0) &&
			    !skip--) {
				if (size)
					*size = length;
				return at + 8;
			}
			at += 8 + padded(length);
		}
	}
	return NULL;
}

const void *khv_property(const char *node, const char *name, size_t *size)
{
	return nth_property(node, name, size, 0);
}

bool khv_find_channel(struct khv_channel *channel, const char *name)
{
	const char *label, *cells;

	for (size_t n = 0; (label = nth_property("channel", "label", NULL, n));
	     n++) {
		if (!is(label, name, 0))
			continue;
		cells = nth_property("channel", "reg", NULL, n);
		channel->memory = (void *)khv_number(cells, 8);
		channel->size = khv_number(cells + 8, 8);
		channel->registers = khv_number(cells + 16, 8);
		channel->irq = khv_number(
			nth_property("channel", "interrupts", NULL, n), 4);
		return true;
	}
	return false;
}

struct khv_range khv_registers(const char *node)
{
	size_t size = 0;
	const char *cells = khv_property(node, "reg", &size);
	struct khv_range range = { 0, 0 };

	if (size >= 16) {
		range.start = khv_number(cells, 8);
		range.end = range.start + khv_number(cells + 8, 8);
	}
	return range;
}
