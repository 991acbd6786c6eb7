/* SPDX-License-Identifier: Apache-2.0 OR MIT */
/*
 * KHV's channels, for any RTOS: this header needs nothing else of the C kit.
 * docs/channels.md introduces them. `khv show --header` gives the addresses.
 *
 * No function here waits, and none trusts what a peer has stored.
 */
#ifndef KHV_CHANNEL_H
#define KHV_CHANNEL_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

struct khv_channel {
	uintptr_t registers;
	/* Ordinary cached memory. */
	void *memory;
	size_t size;
	/* Its source in the PLIC, which gets edges. */
	uint32_t irq;
};

/* A set of members has bit N for guest N, and bit 0 for the root. */
#define KHV_ALL_MEMBERS 0x1ffffu
/* From khv_channel_take: a member has joined, started, stopped or left. */
#define KHV_PEERS_CHANGED 0x80000000u

/* From khv_channel_peer. The bits from 8 on count the member's starts. */
#define KHV_IS_MEMBER	 1u
#define KHV_IS_RUNNING	 2u
#define KHV_HAS_CRASHED	 4u
#define KHV_IS_READ_ONLY 8u

/* Each access traps, and the firmware orders it with the hart's other accesses. */
static inline uint32_t khv_channel_get_(const struct khv_channel *channel,
					uint32_t offset)
{
	uint32_t value = *(volatile uint32_t *)(channel->registers + offset);

	__atomic_signal_fence(__ATOMIC_SEQ_CST);
	return value;
}

static inline void khv_channel_put_(const struct khv_channel *channel,
				    uint32_t offset, uint32_t value)
{
	__atomic_signal_fence(__ATOMIC_SEQ_CST);
	*(volatile uint32_t *)(channel->registers + offset) = value;
}

/* The guest's own number among the members. */
static inline uint32_t khv_channel_member(const struct khv_channel *channel)
{
	return khv_channel_get_(channel, 0x00);
}

static inline void khv_channel_ring(const struct khv_channel *channel,
				    uint32_t members)
{
	khv_channel_put_(channel, 0x04, members);
}

/* Who has rung since the last call. Only after this do they interrupt again. */
static inline uint32_t khv_channel_take(const struct khv_channel *channel)
{
	return khv_channel_get_(channel, 0x08);
}

/* Has these bits of khv_channel_take wait until they are unmasked. */
static inline void khv_channel_mask(const struct khv_channel *channel,
				    uint32_t members)
{
	khv_channel_put_(channel, 0x0c, members);
}

static inline uint32_t khv_channel_peer(const struct khv_channel *channel,
					uint32_t member)
{
	return member <= 16 ? khv_channel_get_(channel, 0x40 + 4 * member) : 0;
}

/* One end of a queue, with the layout of the crate khv-channel. */
struct khv_queue {
	const struct khv_channel *channel;
	uint64_t *words, capacity, place;
	size_t message_size;
	bool is_writable;
};

enum khv_queue_result {
	KHV_QUEUE_OK,
	KHV_QUEUE_EMPTY,
	KHV_QUEUE_FULL,
	/* Messages were overwritten before they were received. */
	KHV_QUEUE_LOST,
	/* The sender has another shape, or a peer has overwritten the queue. */
	KHV_QUEUE_DAMAGED,
};

enum { KHV_HEAD_, KHV_SHAPE_, KHV_TAIL_ = 8, KHV_POLLING_, KHV_SLOTS_ = 16 };

#define khv_load_(word)		__atomic_load_n(word, __ATOMIC_RELAXED)
#define khv_store_(word, value) __atomic_store_n(word, value, __ATOMIC_RELAXED)

static inline size_t khv_slot_words_(const struct khv_queue *queue)
{
	return 1 + (queue->message_size + 7) / 8;
}

static inline uint64_t *khv_slot_(const struct khv_queue *queue)
{
	return queue->words + KHV_SLOTS_ +
	       queue->place % queue->capacity * khv_slot_words_(queue);
}

static inline uint64_t khv_shape_(const struct khv_queue *queue)
{
	return (uint64_t)queue->message_size << 32 ^ queue->capacity;
}

static inline bool khv_open_(struct khv_queue *queue,
			     const struct khv_channel *channel, size_t offset,
			     size_t size, size_t message_size)
{
	if (offset % 64 || offset > channel->size ||
	    size > channel->size - offset || size / 8 < KHV_SLOTS_ ||
	    message_size > size)
		return false;
	queue->channel = channel;
	queue->words = (uint64_t *)channel->memory + offset / 8;
	queue->message_size = message_size;
	queue->capacity = (size / 8 - KHV_SLOTS_) / khv_slot_words_(queue);
	queue->is_writable =
		!(khv_channel_peer(channel, khv_channel_member(channel)) &
		  KHV_IS_READ_ONLY);
	return queue->capacity;
}

/*
 * While this is set the sender rings nobody, so neither side traps. Receive once
 * more after clearing it. It does nothing for a read-only member.
 */
static inline void khv_queue_set_polling(struct khv_queue *queue, bool polling)
{
	if (queue->is_writable)
		khv_store_(&queue->words[KHV_POLLING_], polling);
	__atomic_thread_fence(__ATOMIC_SEQ_CST);
}

/*
 * These two take "size" bytes of the channel from "offset" on, which is a
 * multiple of 64. They fail if no message fits, or the sender may not write.
 */
static inline bool khv_queue_sender(struct khv_queue *queue,
				    const struct khv_channel *channel,
				    size_t offset, size_t size,
				    size_t message_size)
{
	if (!khv_open_(queue, channel, offset, size, message_size))
		return false;
	queue->place = khv_load_(&queue->words[KHV_HEAD_]);
	return queue->is_writable;
}

static inline bool khv_queue_receiver(struct khv_queue *queue,
				      const struct khv_channel *channel,
				      size_t offset, size_t size,
				      size_t message_size)
{
	uint64_t head;

	if (!khv_open_(queue, channel, offset, size, message_size))
		return false;
	head = khv_load_(&queue->words[KHV_HEAD_]);
	if (queue->is_writable)
		queue->place = khv_load_(&queue->words[KHV_TAIL_]);
	else
		queue->place =
			head > queue->capacity ? head - queue->capacity : 0;
	khv_queue_set_polling(queue, false);
	return true;
}

static inline void khv_publish_(struct khv_queue *queue)
{
	khv_store_(&queue->words[KHV_SHAPE_], khv_shape_(queue));
	__atomic_store_n(&queue->words[KHV_HEAD_], queue->place,
			 __ATOMIC_RELEASE);
	/* Pairs with the one in khv_queue_set_polling. */
	__atomic_thread_fence(__ATOMIC_SEQ_CST);
	if (!khv_load_(&queue->words[KHV_POLLING_]))
		khv_channel_ring(queue->channel, KHV_ALL_MEMBERS);
}

/* Sends a message, in place of the oldest if the queue is full. */
static inline void khv_queue_overwrite(struct khv_queue *queue,
				       const void *message)
{
	uint64_t *slot = khv_slot_(queue);

	khv_store_(slot, 0);
	/* Whoever copies any new byte then finds the slot's number changed. */
	__atomic_thread_fence(__ATOMIC_RELEASE);
	__builtin_memcpy(slot + 1, message, queue->message_size);
	khv_store_(slot, ++queue->place);
	khv_publish_(queue);
}

/* Sends a message unless the queue is full. The receiver must be writable. */
static inline enum khv_queue_result khv_queue_send(struct khv_queue *queue,
						   const void *message)
{
	uint64_t used = queue->place - __atomic_load_n(&queue->words[KHV_TAIL_],
						       __ATOMIC_ACQUIRE);

	if (used >= queue->capacity) {
		/* If an index is damaged, the receiver then puts its own right. */
		if (used > queue->capacity ||
		    khv_load_(&queue->words[KHV_HEAD_]) != queue->place)
			khv_publish_(queue);
		return KHV_QUEUE_FULL;
	}
	khv_queue_overwrite(queue, message);
	return KHV_QUEUE_OK;
}

static inline enum khv_queue_result khv_advance_(struct khv_queue *queue,
						 uint64_t count,
						 enum khv_queue_result result)
{
	queue->place += count;
	if (queue->is_writable)
		__atomic_store_n(&queue->words[KHV_TAIL_], queue->place,
				 __ATOMIC_RELEASE);
	return result;
}

/* The message is valid only with KHV_QUEUE_OK. After any result the queue goes on. */
static inline enum khv_queue_result khv_queue_receive(struct khv_queue *queue,
						      void *message)
{
	uint64_t waiting =
		__atomic_load_n(&queue->words[KHV_HEAD_], __ATOMIC_ACQUIRE) -
		queue->place;
	uint64_t *slot = khv_slot_(queue);

	if (!waiting && khv_load_(&queue->words[KHV_TAIL_]) != queue->place)
		khv_advance_(queue, 0, KHV_QUEUE_EMPTY);
	if (!waiting)
		return KHV_QUEUE_EMPTY;
	if (waiting >> 63 ||
	    khv_load_(&queue->words[KHV_SHAPE_]) != khv_shape_(queue))
		return khv_advance_(queue, waiting, KHV_QUEUE_DAMAGED);
	if (waiting > queue->capacity)
		return khv_advance_(queue, waiting - queue->capacity,
				    KHV_QUEUE_LOST);
	__builtin_memcpy(message, slot + 1, queue->message_size);
	__atomic_thread_fence(__ATOMIC_ACQUIRE);
	return khv_advance_(queue, 1,
			    khv_load_(slot) == queue->place + 1
				    ? KHV_QUEUE_OK
				    : KHV_QUEUE_LOST);
}

#endif
