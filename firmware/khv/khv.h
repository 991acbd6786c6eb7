/* SPDX-License-Identifier: BSD-2-Clause */
/*
 * KHV's state, and the calls between its portable files.
 *
 * khv.lock guards partitions, and who owns which hart. A guest's lock, taken
 * second, guards its emulated devices and log. Its state and its map of
 * harts change only under both. No hart waits for another while it holds
 * either.
 *
 * While a guest runs, only its own harts take its lock, unless the root stops
 * or pauses it. Others post to it (post.c), so they cannot make it wait.
 */

#ifndef KHV_H
#define KHV_H

#include "partition.h"
#include "plic.h"

/* Standard SBI errors. */
#define KHV_FAILED	      -1
#define KHV_NOT_SUPPORTED     -2
#define KHV_INVALID_PARAM     -3
#define KHV_DENIED	      -4
#define KHV_INVALID_ADDRESS   -5
#define KHV_ALREADY_AVAILABLE -6

/* What this firmware answers to KHV_SBI_FEATURES. */
#define KHV_FIRMWARE_FEATURES                                                  \
	(KHV_FEATURE_CALL_COUNT | KHV_FEATURE_WIDE_PLIC | KHV_FEATURE_TRAITS | \
	 KHV_FEATURE_LAYOUT | KHV_FEATURE_CHANNELS | KHV_FEATURE_DEBUGGING |   \
	 KHV_FEATURE_WATCHDOG | KHV_FEATURE_PCI | KHV_FEATURE_IMSIC)

struct khv_result {
	long error;
	u64 value;
};

/* A remote fence. The kind is its SBI function number. */
struct khv_fence {
	u64 kind, start, size, asid, hgatp;
};

enum {
	KHV_FENCE_I,
	KHV_SFENCE,
	KHV_SFENCE_ASID,
	KHV_HFENCE_FIRST,
	KHV_HFENCE_VVMA = 5,
	KHV_FENCE_KINDS = 7
};

#define KHV_EVENT_IPI	1 /* raise the supervisor software interrupt */
#define KHV_EVENT_PLIC	2 /* plic_line or the guest's posts have changed */
#define KHV_EVENT_FENCE 4 /* fences_asked has a new bit */
/* The guest is stopping; stays set until the hart has left. */
#define KHV_EVENT_LEAVE	   8
#define KHV_EVENT_ALARM	   16 /* take the clock's alarm over */
#define KHV_EVENT_WATCHDOG 32 /* set the machine timer for the watchdog */
/* Look at the guest's hold; stays set until the hart may go on. */
#define KHV_EVENT_HOLD 64

struct khv_hart {
	u32 place; /* KHV_HART_* */
	u32 events;
	u32 plic_line;
	u32 rung;     /* the doorbell waits for it, as a hart of the root */
	u32 opensbis; /* OpenSBI's index for it */
	u32 index;    /* the guest's number for this hart */
	bool entered; /* it is in the guest; only the hart itself uses this */
	/* What its machine timer serves. Only it uses these four. */
	bool minds_alarm, minds_watchdog;
	bool retime; /* that timer must be set at the end of this trap */
	u64 timer;   /* the guest's last set_timer */
	u64 muted;   /* bits of the guest's sie that are off for a step */
	struct khv_guest *runs, *reserved_for;
	u64 entry, argument;
	/* Its supervisor interrupt file, or 0, and an APLIC's name for that. */
	u64 file;
	u32 file_index;
	/* What its PMP is good for, as a hart of the root. */
	u64 root_generation;
	/* IDs of the harts whose fence this one has yet to do. */
	u64 fences_asked;
	struct khv_fence fence; /* the fence that this one waits for */
} __attribute__((aligned(64)));

/* Where a slot's virtio device has these two, with either transport. */
#define KHV_QUEUE_NOTIFY     0x50
#define KHV_INTERRUPT_STATUS 0x60

struct khv_slot {
	u32 interrupt_status;
	u32 busy;     /* a hart is in a synchronous access */
	u16 tag;      /* of the latest such access */
	bool overdue; /* that access missed its deadline */
	bool quiet;   /* the guest has disabled its function's INTx */
};

/* One of the board's interrupts, which a guest owns. */
struct khv_route {
	u32 irq;
	u32 roots; /* how the controller had it for the root */
};

/* A guest's interrupt files, by its own numbers for their harts. */
struct khv_files {
	u32 count;
	u8 harts[KHV_MAX_GUEST_HARTS];
	struct khv_partition pages;
};

/* The first five are sets of sources. */
struct khv_aplic {
	u64 active, by_level, enabled, pending;
	u64 seen; /* the PLIC's levels, as of the last look */
	bool on;
	u8 mode[KHV_SOURCE_LAST + 1];
	u8 hart[KHV_SOURCE_LAST + 1]; /* the guest's number for it, plus 1 */
	u32 target[KHV_SOURCE_LAST + 1];
};

struct khv_serial {
	u8 ier, lcr, mcr, scratch, divisor[2];
	bool fifos;
	/* The transmitter has become empty, and IIR has not reported that. */
	bool transmitted;
	/* Input is held back until then: a driver empties the FIFO as it starts. */
	bool listening;
	bool polled; /* LSR has been read since the last write */
	u8 polls;
	u8 idle_wakes; /* since the last access, those that brought no input */
	u8 fifo[16], oldest, count;
	u32 slot; /* the daemon's, or KHV_MAX_SLOTS */
};

/* Times are nanoseconds since 1970. */
struct khv_clock {
	u64 offset; /* from the board's timer */
	u64 alarm;
	u64 due;  /* the alarm, as it was when its low half was written */
	u32 high; /* of the time whose low half was read last */
	bool armed, enabled, pending;
};

/* Times are the board's ticks. */
struct khv_watchdog {
	u64 milliseconds; /* as the root gave them; 0 if there is no watchdog */
	u64 period;
	u64 due; /* 0 until the guest starts it */
	u32 mode;
	u32 waiters; /* harts of a sealed guest that wait for the root */
	u64 waiting_since;
};

struct khv_channel {
	struct khv_range memory; /* empty if there is no such channel */
	/* For each member: who has rung it, and its mask in the upper half. */
	u64 bells[KHV_MAX_MEMBERS];
	u32 peers[KHV_MAX_MEMBERS]; /* KHV_PEER_* */
	u8 index[KHV_MAX_MEMBERS];  /* the member's own number for it */
	u32 members;
};

struct khv_guest {
	struct khv_lock lock;
	u32 traits; /* KHV_TRAIT_*, as they were at its start */
	u32 state, stop_reason;
	u32 witness; /* the hart whose registers are kept when it stops */
	u32 max_harts;
	bool pinned;
	u32 running;   /* which of harts[] are set */
	u32 suspended; /* which of those wait in HSM's suspend */
	u32 held_back; /* harts whose next start is to fail */
	struct khv_hart *harts[KHV_MAX_GUEST_HARTS];
	struct khv_partition *partition;
	/* The start of its block of the control region. */
	struct khv_guest_page *page;
	u64 log_head, serial_head;
	struct khv_plic plic;
	u64 posted; /* the KHV_POST_ marks that the PLIC has yet to show */
	u64 acknowledged; /* the slots that khv_acknowledge has been called for */
	struct khv_slot slots[KHV_MAX_SLOTS];
	struct khv_serial serial;
	struct khv_clock clock;
	struct khv_watchdog watchdog;

	struct khv_channel *channels[KHV_MAX_GUEST_CHANNELS];
	u32 channel_count;

	u32 hold, held; /* harts that are to wait, and those that do */
	bool catch_breaks;

	struct khv_partition devices; /* the registers that it owns */
	struct khv_route routes[KHV_SOURCE_CONSOLE - KHV_SOURCE_DEVICES];
	u64 routed, masked;	 /* sets of sources */
	struct khv_hart *target; /* the hart that takes them */

	struct khv_files files;
	struct khv_aplic aplic;

	u64 private_size; /* not 0 if it is sealed */
	bool shut, measured;
	u32 digest[8];
} __attribute__((aligned(64)));

/* One for each bare-metal guest, then the clusters. */
#define KHV_MAX_PARTITIONS (KHV_MAX_GUESTS + KHV_MAX_CLUSTERS)

struct khv_state {
	struct khv_lock lock;
	/*
	 * Set at boot. The device window lies over the control region, which no
	 * guest can own.
	 */
	u64 problem; /* why no guest can run, or 0 */
	u64 control;
	u32 pmp_entries; /* those that are not locked */
	u64 pmp_grain;
	u64 file_stride; /* the size of a hart's supervisor and guest files */
	u64 flush_limit; /* the most bytes to fence page by page */
	struct khv_partition pool;
	/*
	 * We chose those two, and the root has not asked where. A module that
	 * never asks would take other memory for them.
	 */
	bool is_news;
	/* The tree says what to guard, and the root is confined. */
	bool can_seal;
	/* Registers that could undo a seal, such as the reset's. */
	struct khv_partition guarded;
	/* Second views of memory, which are closed to the root for good. */
	struct khv_partition aliases;
	/* Its registers, which are closed to the root for good. */
	struct khv_partition iopmp;
	struct khv_pmp root_pmp; /* what OpenSBI wants for the root */

	/*
	 * To ring the doorbell: interrupt a hart, or else write this. "doorbell"
	 * is the hart's ID plus 1, and from bit 32 on an identity for its file, or
	 * 0 for an IPI.
	 */
	u64 doorbell;
	u64 doorbell_address;
	u32 doorbell_value;

	u32 shut_guests;
	u64 root_generation; /* counts the changes of the root's plan */

	struct khv_partition partitions[KHV_MAX_PARTITIONS];
	struct khv_guest guests[KHV_MAX_GUESTS];
	struct khv_hart harts[KHV_MAX_HARTS];
	struct khv_channel channels[KHV_MAX_CHANNELS];
};

extern struct khv_state khv;

#define khv_for_each_hart(h) \
	for (struct khv_hart *h = khv.harts; h < khv.harts + KHV_MAX_HARTS; h++)
#define khv_for_each_guest(g)                  \
	for (struct khv_guest *g = khv.guests; \
	     g < khv.guests + KHV_MAX_GUESTS; g++)

static inline u32 khv_hart_id(const struct khv_hart *hart)
{
	return hart - khv.harts;
}

static inline u32 khv_guest_number(const struct khv_guest *guest)
{
	return guest ? guest - khv.guests + 1 : 0;
}

static inline bool khv_is_vm(const struct khv_guest *guest)
{
	return guest->partition >= &khv.partitions[KHV_MAX_GUESTS];
}

/* The number that one of the default machine's sources has in this guest. */
static inline u32 khv_source(const struct khv_guest *guest, u32 usual)
{
	if (guest->traits & KHV_TRAIT_VIRT &&
	    ((usual & ~1) == KHV_SOURCE_CONSOLE ||
	     (usual & ~1) == KHV_VIRT_SOURCE_CONSOLE))
		return usual ^ KHV_SOURCE_CONSOLE ^ KHV_VIRT_SOURCE_CONSOLE;
	return usual;
}

/* Needs the guest's lock, and tells whether the line has changed. */
static inline bool khv_set_line(struct khv_guest *guest, u32 usual, bool high)
{
	u64 line = KHV_BIT(khv_source(guest, usual)), old = guest->plic.level;

	guest->plic.level = high ? old | line : old & ~line;
	return guest->plic.level != old;
}

static inline void khv_set_slot_line(struct khv_guest *guest, u32 slot,
				     u32 status)
{
	khv_set_line(guest, KHV_SOURCE_SLOTS + slot,
		     status && !khv_peek(&guest->slots[slot].quiet));
}

/* root_calls.c and guest_calls.c */
bool khv_pool_is_free(u64 base, u64 size);
struct khv_result khv_root_call(u64 function, const u64 *args);
bool khv_root_may_call(u64 extension, u64 function, const u64 *args);
enum khv_verdict { KHV_ANSWERED, KHV_FOR_OPENSBI, KHV_HART_STOPS };
enum khv_verdict khv_guest_call(struct khv_hart *self, u64 extension,
				u64 function, const u64 *args,
				struct khv_result *result);

/*
 * harts.c. The first and the fourth need khv.lock. Those that return u64 return a
 * refusal or 0.
 */
u64 khv_hart_move(struct khv_hart *hart, u64 from, u64 to);
u32 khv_harts_running(const struct khv_guest *guest);
u32 khv_harts_available(const struct khv_guest *guest);
bool khv_hart_start(struct khv_guest *guest, u32 index, u64 entry,
		    u64 argument);
void khv_hart_leave(struct khv_hart *self);

/* guest.c. All but khv_guest_end need khv.lock. */
void khv_guest_create(struct khv_guest *guest, struct khv_partition *partition);
u64 khv_guest_start(struct khv_guest *guest, u64 entry, u64 argument);
void khv_guest_stop(struct khv_guest *guest, u32 reason);
void khv_guest_end(struct khv_hart *self, u32 reason);
void khv_guest_stopped(struct khv_guest *guest);
void khv_guest_destroy(struct khv_guest *guest);

/* events.c. The first needs the guest's lock. */
void khv_plic_unlock(struct khv_hart *self, struct khv_guest *guest);
void khv_serve_fences(struct khv_hart *self);
bool khv_serve(struct khv_hart *self);
void khv_set_timer(struct khv_hart *self);
void khv_signal(struct khv_hart *self, struct khv_guest *guest, u32 targets,
		u32 event);
void khv_remote_fence(struct khv_hart *self, u32 targets,
		      const struct khv_fence *fence);

/* fifo.c */
struct khv_slot_page *khv_slot_page(const struct khv_guest *guest, u32 slot);
bool khv_ring(struct khv_guest *guest, u64 why);
void khv_fifo_push(struct khv_guest *guest, u32 slot, u64 entry);
void khv_slot_reset(struct khv_guest *guest, u32 slot);
bool khv_sync_access(struct khv_hart *self, u32 slot, u32 offset, u32 width,
		     bool write, u32 *value);

/* window.c */
void khv_notify(struct khv_guest *guest, u32 slot, u16 queue);
void khv_acknowledge(struct khv_hart *self, u32 slot, u32 bits);
bool khv_window_access(struct khv_hart *self, u64 offset, u64 width, bool write,
		       u32 *value);
bool khv_window_fault(struct khv_hart *self, u64 *regs, u64 *pc, u64 satp,
		      u64 address, u32 tinst);

/* pci.c */
u32 khv_pci_config(struct khv_hart *self, u32 offset, u32 width, bool write,
		   u32 value);
u32 khv_pci_bar(struct khv_hart *self, u32 offset, u32 width, bool write,
		u32 value);

/* files.c. The first needs khv.lock. */
u64 khv_files_give(struct khv_guest *guest);
u64 khv_file(const struct khv_guest *guest, u64 index);

/* aplic.c. The first needs the guest's lock. */
void khv_aplic_forward(struct khv_guest *guest);
u32 khv_aplic_access(struct khv_hart *self, u32 offset, bool write, u32 value);

/* post.c. The first two take no lock, and the last needs the guest's. */
#define KHV_POST_SERIAL	      0
#define KHV_POST_EDGE(source) (source)
/* One for each slot. No edge is posted to the sources of owned devices. */
#define KHV_POST_STATUS KHV_SOURCE_DEVICES
void khv_post(struct khv_guest *guest, u32 mark, u32 source);
void khv_inject(struct khv_guest *guest, u32 source, u32 bits);
void khv_take_posts(struct khv_guest *guest);

/* channel.c. All but the last two need khv.lock. */
bool khv_channels_overlap(u64 base, u64 size);
u64 khv_channel_create(struct khv_channel *channel, u64 base, u64 size);
u64 khv_channel_destroy(struct khv_channel *channel);
u64 khv_channel_join(struct khv_channel *channel, struct khv_guest *guest,
		     bool read_only);
void khv_channels_follow(struct khv_guest *guest);
void khv_channels_plan(const struct khv_guest *guest, struct khv_pmp *plan);
bool khv_channel_access(struct khv_channel *channel, u32 member, u64 offset,
			bool write, u32 *value);

/* hold.c */
void khv_hold(struct khv_guest *guest, u32 harts, bool catch_breaks);
bool khv_hold_for_break(struct khv_hart *self);
bool khv_stays(struct khv_hart *self);

/* watchdog.c */
void khv_watchdog_start(struct khv_guest *guest);
bool khv_watchdog_pet(struct khv_hart *self);
u32 khv_watchdog_access(struct khv_hart *self, u32 offset, bool write,
			u32 value);
void khv_watchdog_excuse(struct khv_guest *guest, bool waits);
void khv_watchdog_reload(struct khv_guest *guest);
u64 khv_watchdog_tick(struct khv_hart *self);

/*
 * devices.c. The second to fourth need khv.lock, and the next two the guest's.
 */
void khv_guest_plan(const struct khv_guest *guest, struct khv_pmp *plan);
u64 khv_add_registers(struct khv_guest *guest, u64 base, u64 size);
u64 khv_add_interrupt(struct khv_guest *guest, u64 irq, u64 trigger,
		      u64 *source);
void khv_release_devices(struct khv_guest *guest);
void khv_routes_follow(struct khv_guest *guest);
void khv_routes_rearm(struct khv_guest *guest);
void khv_routes_renew(struct khv_hart *self);
bool khv_device_interrupt(struct khv_hart *self, u32 irq);

/* seal.c. All but the last two need khv.lock. */
void khv_root_plan(struct khv_pmp *plan, bool worst_case);
bool khv_root_plan_fits(void);
u64 khv_seal(struct khv_guest *guest, u64 shared_size);
void khv_set_shut(struct khv_guest *guest, bool shut);
u64 khv_digest(const struct khv_guest *guest, u64 word, u64 *value);
void khv_unseal(struct khv_guest *guest);
bool khv_is_shut_off(u64 base, u64 size);
void khv_measure(struct khv_hart *self);

/* mirror.c */
void khv_mirror_plan(const struct khv_guest *guest, struct khv_pmp *plan);
bool khv_mirror_find(struct khv_guest *guest, u64 address, u64 *offset);
void khv_mirror_show(const struct khv_guest *guest, u32 context);

/*
 * iopmp.c. All but the first two need khv.lock. They do nothing on a board
 * without one.
 */
bool khv_iopmp_start(void);
u32 khv_iopmp_next(const struct khv_guest *guest, u32 id);
void khv_iopmp_follow_root(void);
u64 khv_iopmp_give(struct khv_guest *guest, u64 id);
void khv_iopmp_release(struct khv_guest *guest);
void khv_iopmp_collect(void);

/* serial.c. The second needs the guest's lock. */
void khv_serial_start(struct khv_guest *guest);
void khv_serial_settle(struct khv_guest *guest);
void khv_serial_wake(struct khv_guest *guest, u32 slot);
u32 khv_serial_access(struct khv_hart *self, u32 offset, bool write, u8 value);
int khv_serial_key(struct khv_hart *self);

/* clock.c */
void khv_clock_start(struct khv_guest *guest);
u32 khv_clock_access(struct khv_hart *self, u32 offset, bool write, u32 value);
u64 khv_clock_tick(struct khv_hart *self);

/* log.c. The first two need the guest's lock. */
void khv_output_put(struct khv_guest *guest, u8 byte);
void khv_output_notify(struct khv_guest *guest, u64 entry);
u64 khv_log(struct khv_guest *guest, const void *text, u64 size);

#endif
