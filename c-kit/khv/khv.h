/* SPDX-License-Identifier: Apache-2.0 OR MIT */
/*
 * For C programs that run as KHV guests, with no operating system.
 *
 * The program defines main, which runs on hart 0 with interrupts and address
 * translation off. If it returns 0 the guest powers off, and otherwise it ends
 * as crashed. Only khv_sender_open can wait for the root.
 */
#ifndef KHV_H
#define KHV_H

#include <stdarg.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "khv_channel.h"

int main(void);

/* What the guest was given. */

struct khv_range {
	uintptr_t start, end;
};

struct khv_machine {
	/* The flattened device tree. */
	const void *tree;
	struct khv_range memory;
	/* The program, with its stack. */
	struct khv_range image;
	/* All that the root reaches of a sealed guest. Empty in any other. */
	struct khv_range shared;
	/* The text of --append, after whatever khv puts there. Never NULL. */
	const char *command_line;
	/* The rate of khv_time. */
	uint64_t ticks_per_second;
	/* Whether the timer can be set without the firmware. */
	bool sstc;
};

/* Filled in before main. */
extern struct khv_machine khv_machine;

/*
 * A property of the device tree, or NULL. The node is the first of that name
 * which has the property. A name such as "rtc" stands for any "rtc@ADDRESS".
 * size may be NULL.
 */
const void *khv_property(const char *node, const char *name, size_t *size);

/* The first range in such a node's reg, or an empty one. */
struct khv_range khv_registers(const char *node);

/* Fills in the guest's channel with this name. False if it has none. */
bool khv_find_channel(struct khv_channel *channel, const char *name);

/* A number of the device tree, which has 4 or 8 bytes, high byte first. */
uint64_t khv_number(const void *bytes, size_t size);

/* The firmware. */

struct khv_sbi_result {
	long error, value;
};

struct khv_sbi_result khv_sbi(long extension, long function, uintptr_t a0,
			      uintptr_t a1, uintptr_t a2);
_Noreturn void khv_power_off(void);
_Noreturn void khv_reboot(void);
_Noreturn void khv_crash(void);

/* Starts the guest's watchdog, or gives it the whole of its time again. */
static inline void khv_pet_watchdog(void)
{
	khv_sbi(0x084b4856, 0x110, 0, 0, 0);
}

/*
 * The log that `khv logs` shows.
 *
 * A format may have the conversions d, i, u, x, c, s, p and %, the lengths l,
 * ll and z, a width, and the flags - and 0. From any other conversion on, such
 * as %f, the format is printed as it stands.
 */

void khv_log(const void *text, size_t size);
void khv_printf(const char *format, ...) __attribute__((format(printf, 1, 2)));

/*
 * These cut the text to fit, with its final 0. Unlike snprintf, they return the
 * length of what they have stored, so that it is safe to pass on.
 */
int khv_snprintf(char *to, size_t size, const char *format, ...)
	__attribute__((format(printf, 3, 4)));
int khv_vsnprintf(char *to, size_t size, const char *format, va_list arguments);

/* Time. With Sstc none of this traps. Without, each sleep is one SBI call. */

struct khv_timer {
	/* When the next tick is due, by khv_time, and billionths of a step. */
	uint64_t due, due_fraction;
	uint64_t period, period_fraction;
};

uint64_t khv_time(void);
void khv_sleep_until(uint64_t time);

/* Ticks come at whole periods from now, however late each is noticed. */
void khv_timer_start(struct khv_timer *timer, uint64_t nanoseconds);

/* Sleeps until the next tick. Returns how many more were due, and skips them. */
uint64_t khv_timer_wait(struct khv_timer *timer);

/* Sending to a virtio console, which `khv console` shows. */

enum khv_result {
	KHV_OK,
	/* The guest has no console whose daemon answers. */
	KHV_NO_DEVICE,
	/* Earlier messages still wait, as they do while the daemon is gone. */
	KHV_FULL,
	/* The message has more than KHV_LONGEST_MESSAGE bytes. */
	KHV_TOO_LONG,
	/* The daemon has damaged the ring. Only opening again can mend that. */
	KHV_BROKEN,
};

#define KHV_LONGEST_MESSAGE 512

struct khv_sender {
	volatile struct khv_ring *ring;
	uint32_t slot;
	/* A bit for each buffer that the device has. */
	uint32_t lent;
	uint16_t offered, taken;
};

/*
 * Sets the console up, which can wait for its daemon. A program can have one
 * sender. In a sealed guest it takes the first 20 KiB of the shared memory.
 */
enum khv_result khv_sender_open(struct khv_sender *sender);

/* Sends a message whole or not at all, and never waits. */
enum khv_result khv_send(struct khv_sender *sender, const void *message,
			 size_t size);

/* GCC may call these, even in a program that does not. */

void *memcpy(void *to, const void *from, size_t size);
void *memmove(void *to, const void *from, size_t size);
void *memset(void *to, int byte, size_t size);
int memcmp(const void *one, const void *other, size_t size);
size_t strlen(const char *text);

#endif
