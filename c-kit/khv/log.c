/* SPDX-License-Identifier: Apache-2.0 OR MIT */
/* The guest's log, which is a ring in the firmware, and formatted text. */

#include "khv.h"

#define SBI_DEBUG_CONSOLE 0x4442434e

struct output {
	char *text;
	size_t size, length;
	/* Whether a full buffer goes to the log, or the rest is dropped. */
	bool logs;
};

struct field {
	size_t width;
	bool left, zeros;
};

void khv_log(const void *text, size_t size)
{
	for (size_t done = 0; done < size;) {
		struct khv_sbi_result result =
			khv_sbi(SBI_DEBUG_CONSOLE, 0, size - done,
				(uintptr_t)text + done, 0);

		if (result.error)
			return;
		done += result.value;
	}
}

static void put(struct output *out, char byte)
{
	if (out->length == out->size && out->logs) {
		khv_log(out->text, out->length);
		out->length = 0;
	}
	if (out->length < out->size)
		out->text[out->length++] = byte;
}

static void put_all(struct output *out, const char *text)
{
	while (*text)
		put(out, *text++);
}

static void repeat(struct output *out, char byte, size_t count)
{
	while (count--)
		put(out, byte);
}

static void put_field(struct output *out, struct field field,
		      const char *prefix, const char *text, size_t length)
{
	size_t whole = strlen(prefix) + length;
	size_t gap = field.width > whole ? field.width - whole : 0;

	repeat(out, ' ', field.left || field.zeros ? 0 : gap);
	put_all(out, prefix);
	repeat(out, '0', !field.left && field.zeros ? gap : 0);
	while (length--)
		put(out, *text++);
	repeat(out, ' ', field.left ? gap : 0);
}

static void put_number(struct output *out, struct field field,
		       const char *prefix, uint64_t number, unsigned base)
{
	char digits[20];
	size_t first = sizeof(digits);

	do
		digits[--first] = "0123456789abcdef"[number % base];
	while (number /= base);
	put_field(out, field, prefix, digits + first, sizeof(digits) - first);
}

/* Prints the conversion after a %, and returns what follows it, or NULL. */
static const char *convert(struct output *out, const char *at, va_list *list)
{
	struct field field = { 0, false, false };
	bool wide = false;
	const char *text;
	uint64_t number;
	char byte;

	for (; *at == '-' || *at == '0'; at++)
		*(*at == '-' ? &field.left : &field.zeros) = true;
	for (; *at >= '0' && *at <= '9'; at++)
		field.width = 10 * field.width + *at - '0';
	for (; *at == 'l' || *at == 'z'; at++)
		wide = true;

	switch (*at) {
	case 'd':
	case 'i':
		number = wide ? va_arg(*list, long) : va_arg(*list, int);
		if ((int64_t)number < 0)
			put_number(out, field, "-", -number, 10);
		else
			put_number(out, field, "", number, 10);
		break;
	case 'u':
	case 'x':
		number = wide ? va_arg(*list, unsigned long)
			      : va_arg(*list, unsigned);
		put_number(out, field, "", number, *at == 'x' ? 16 : 10);
		break;
	case 'p':
		number = (uintptr_t)va_arg(*list, void *);
		put_number(out, field, "0x", number, 16);
		break;
	case 's':
		text = va_arg(*list, const char *);
		text = text ? text : "(null)";
		put_field(out, field, "", text, strlen(text));
		break;
	case 'c':
	case '%':
		byte = *at == 'c' ? va_arg(*list, int) : '%';
		put_field(out, field, "", &byte, 1);
		break;
	default:
		return NULL;
	}
	return at + 1;
}

static void print(struct output *out, const char *format, va_list arguments)
{
	const char *next;
	va_list list;

	va_copy(list, arguments);
	while (*format) {
		if (*format != '%')
			put(out, *format++);
		else if ((next = convert(out, format + 1, &list)))
			format = next;
		else
			break;
	}
	/* After an unknown conversion, no argument can be found any more. */
	put_all(out, format);
	va_end(list);
}

void khv_printf(const char *format, ...)
{
	/* As much as the firmware takes in one call. */
	char text[256];
	struct output out = { text, sizeof(text), 0, true };
	va_list arguments;

	va_start(arguments, format);
	print(&out, format, arguments);
	va_end(arguments);
	khv_log(text, out.length);
}

int khv_vsnprintf(char *to, size_t size, const char *format, va_list arguments)
{
	struct output out = { to, size - 1, 0, false };

	if (!size)
		return 0;
	print(&out, format, arguments);
	to[out.length] = 0;
	return out.length;
}

int khv_snprintf(char *to, size_t size, const char *format, ...)
{
	va_list arguments;
	int length;

	va_start(arguments, format);
	length = khv_vsnprintf(to, size, format, arguments);
	va_end(arguments);
	return length;
}
