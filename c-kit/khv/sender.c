/* SPDX-License-Identifier: Apache-2.0 OR MIT */
/*
 * The transmit queue of a virtio console (virtio 1.2, sections 2.7, 4.2 and
 * 5.3). Descriptor N is always buffer N. Of all that the daemon can write, only
 * a buffer's number is used, and that is checked.
 */

#include "khv.h"

/* KHV's calls that act as a load from the device window, and as a store. */
#define SBI_KHV	     0x084b4856
#define SBI_IO_READ  0x100
#define SBI_IO_WRITE 0x101
#define SLOTS	     16
#define FIRST_SLOT   0x300000
#define SLOT_SIZE    0x1000

#define DEVICE_ID	       0x08
#define DEVICE_FEATURES	       0x10
#define DEVICE_FEATURES_SELECT 0x14
#define DRIVER_FEATURES	       0x20
#define DRIVER_FEATURES_SELECT 0x24
#define QUEUE_SELECT	       0x30
#define QUEUE_SIZE_MAX	       0x34
#define QUEUE_SIZE	       0x38
#define QUEUE_READY	       0x44
#define QUEUE_NOTIFY	       0x50
#define STATUS		       0x70
#define QUEUE_DESCRIPTORS      0x80
#define QUEUE_AVAILABLE	       0x90
#define QUEUE_USED	       0xa0

#define CONSOLE	       3
#define TRANSMIT_QUEUE 1
#define BUFFERS	       32

/* The status after each step. */
#define FOUND	0x3
#define AGREED	0xb
#define RUNNING 0xf

/* In the features' second word. A sealed guest's devices have the latter. */
#define F_VERSION_1	  (1 << 0)
#define F_ACCESS_PLATFORM (1 << 1)

#define AVAILABLE_NO_INTERRUPT 1
#define USED_NO_NOTIFY	       1

struct khv_ring {
	struct {
		uint64_t address;
		uint32_t length;
		uint16_t flags, next;
	} descriptors[BUFFERS];
	struct {
		uint16_t flags, index, ring[BUFFERS], event;
	} available;
	struct {
		uint16_t flags, index;
		struct {
			uint32_t id, length;
		} ring[BUFFERS];
		uint16_t event;
	} used;
	char buffers[BUFFERS][KHV_LONGEST_MESSAGE];
} __attribute__((aligned(16)));

_Static_assert(sizeof(struct khv_ring) <= 20 << 10, "khv.h gives its size");

static uint32_t get(const struct khv_sender *sender, uint32_t offset)
{
	offset += FIRST_SLOT + sender->slot * SLOT_SIZE;
	return khv_sbi(SBI_KHV, SBI_IO_READ, offset, 4, 0).value;
}

static void set(const struct khv_sender *sender, uint32_t offset,
		uint32_t value)
{
	offset += FIRST_SLOT + sender->slot * SLOT_SIZE;
	khv_sbi(SBI_KHV, SBI_IO_WRITE, offset, 4, value);
}

static void set_address(const struct khv_sender *sender, uint32_t offset,
			const volatile void *address)
{
	set(sender, offset, (uintptr_t)address);
	set(sender, offset + 4, (uintptr_t)address >> 32);
}

static bool start(const struct khv_sender *sender, struct khv_ring *ring)
{
	uint32_t features;

	set(sender, STATUS, 0);
	set(sender, STATUS, FOUND);
	set(sender, DEVICE_FEATURES_SELECT, 1);
	features = get(sender, DEVICE_FEATURES);
	set(sender, DRIVER_FEATURES_SELECT, 1);
	set(sender, DRIVER_FEATURES,
	    features & (F_VERSION_1 | F_ACCESS_PLATFORM));
	set(sender, STATUS, AGREED);

	memset(ring, 0, sizeof(*ring));
	ring->available.flags = AVAILABLE_NO_INTERRUPT;
	set(sender, QUEUE_SELECT, TRANSMIT_QUEUE);
	if (get(sender, QUEUE_SIZE_MAX) < BUFFERS)
		return false;
	set(sender, QUEUE_SIZE, BUFFERS);
	set_address(sender, QUEUE_DESCRIPTORS, ring->descriptors);
	set_address(sender, QUEUE_AVAILABLE, &ring->available);
	set_address(sender, QUEUE_USED, &ring->used);
	set(sender, QUEUE_READY, 1);
	set(sender, STATUS, RUNNING);
	return get(sender, STATUS) == RUNNING;
}

enum khv_result khv_sender_open(struct khv_sender *sender)
{
	static struct khv_ring own;
	struct khv_range shared = khv_machine.shared;
	struct khv_ring *ring = shared.end ? (void *)shared.start : &own;

	/* A guest that is sealed whole has no memory that a daemon reaches. */
	if (!shared.end &&
	    !memcmp(khv_property("", "model", NULL), "KHV sealed", 10))
		return KHV_NO_DEVICE;
	for (*sender = (struct khv_sender){ 0 }; sender->slot < SLOTS;
	     sender->slot++) {
		if (get(sender, DEVICE_ID) != CONSOLE)
			continue;
		if (start(sender, ring)) {
			sender->ring = ring;
			return KHV_OK;
		}
		set(sender, STATUS, 0);
	}
	return KHV_NO_DEVICE;
}

/* Each turn takes a bit out of lent, so there are at most BUFFERS. */
static bool reclaim(struct khv_sender *sender)
{
	volatile struct khv_ring *ring = sender->ring;
	uint32_t buffer;

	for (; sender->taken != ring->used.index; sender->taken++) {
		/* Pairs with the daemon's release of that index. */
		__asm__ volatile("fence r, rw" : : : "memory");
		buffer = ring->used.ring[sender->taken % BUFFERS].id;
		if (buffer >= BUFFERS || !(sender->lent >> buffer & 1))
			return false;
		sender->lent &= ~(1u << buffer);
	}
	return true;
}

enum khv_result khv_send(struct khv_sender *sender, const void *message,
			 size_t size)
{
	volatile struct khv_ring *ring = sender->ring;
	uint32_t buffer = 0;

	if (!ring)
		return KHV_NO_DEVICE;
	if (size > KHV_LONGEST_MESSAGE)
		return KHV_TOO_LONG;
	if (!reclaim(sender))
		return KHV_BROKEN;
	if (!size)
		return KHV_OK;
	if (sender->lent == UINT32_MAX)
		return KHV_FULL;
	while (sender->lent >> buffer & 1)
		buffer++;

	sender->lent |= 1u << buffer;
	memcpy((void *)ring->buffers[buffer], message, size);
	ring->descriptors[buffer].address = (uintptr_t)ring->buffers[buffer];
	ring->descriptors[buffer].length = size;
	ring->available.ring[sender->offered++ % BUFFERS] = buffer;
	/* Pairs with the daemon's acquire of the index. */
	__asm__ volatile("fence w, w" : : : "memory");
	ring->available.index = sender->offered;
	/*
	 * Pairs with the daemon's barrier between asking for notifies and its
	 * last look at the ring.
	 */
	__asm__ volatile("fence rw, rw" : : : "memory");
	if (!(ring->used.flags & USED_NO_NOTIFY))
		set(sender, QUEUE_NOTIFY, TRANSMIT_QUEUE);
	return KHV_OK;
}
