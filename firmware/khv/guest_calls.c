/* SPDX-License-Identifier: BSD-2-Clause */
/*
 * The SBI calls that a guest may make, each confined to the caller. Numbers are
 * from the SBI specification, version 2.0.
 *
 * All else is refused: other extensions act on the whole machine, or write
 * memory from M-mode. io_read and io_write do not come here (quick.S).
 */

#include "machine.h"

#define EXT_BASE    0x10
#define EXT_TIME    0x54494d45
#define EXT_IPI	    0x735049
#define EXT_RFENCE  0x52464e43
#define EXT_HSM	    0x48534d
#define EXT_RESET   0x53525354
#define EXT_CONSOLE 0x4442434e
#define EXT_PMU	    0x504d55

/* The extensions of version 0.1, which have one function each. */
enum {
	LEGACY_SET_TIMER,
	LEGACY_PUTCHAR,
	LEGACY_GETCHAR,
	LEGACY_CLEAR_IPI,
	LEGACY_SEND_IPI,
	LEGACY_FENCE_I,
	LEGACY_SFENCE_VMA,
	LEGACY_SFENCE_VMA_ASID,
	LEGACY_SHUTDOWN
};
enum { BASE_PROBE = 3, BASE_LAST = 6 };
enum { HSM_START, HSM_STOP, HSM_STATUS, HSM_SUSPEND };
enum { HSM_STARTED, HSM_STOPPED, HSM_SUSPENDED = 4 };
enum { RESET_SHUTDOWN, RESET_COLD, RESET_WARM };
enum { REASON_NONE, REASON_FAILURE };
enum { CONSOLE_WRITE, CONSOLE_READ, CONSOLE_WRITE_BYTE };
enum {
	PMU_COUNT,
	PMU_INFO,
	PMU_CONFIGURE,
	PMU_START,
	PMU_STOP,
	PMU_FIRMWARE_EVENT = 15
};

static bool allowed(u64 extension)
{
	switch (extension) {
	case LEGACY_SET_TIMER ... LEGACY_SHUTDOWN:
	case EXT_BASE:
	case EXT_TIME:
	case EXT_IPI:
	case EXT_RFENCE:
	case EXT_HSM:
	case EXT_RESET:
	case EXT_CONSOLE:
	case EXT_PMU:
	case KHV_SBI_EXTENSION:
		return true;
	}
	return false;
}

/*
 * OpenSBI drives the calling hart's hardware counters. Its index checks
 * overflow on a large base, and it takes a firmware event's counter on trust,
 * so neither reaches it.
 */
static bool pmu_call_is_safe(u64 function, const u64 *args)
{
	if (function == PMU_CONFIGURE &&
	    (args[3] >> 16 & 15) == PMU_FIRMWARE_EVENT)
		return false;
	return function == PMU_COUNT || (function <= PMU_STOP && args[0] < 64 &&
					 (function == PMU_INFO || args[1]));
}

/*
 * Where guests can be sealed, the root too is kept from the calls that have
 * M-mode touch memory for it. From boot on: a seal is worth nothing if the root
 * could change the firmware beforehand.
 */
bool khv_root_may_call(u64 extension, u64 function, const u64 *args)
{
	if (extension == EXT_BASE && function == BASE_PROBE)
		return args[0] < EXT_BASE || allowed(args[0]);
	if (extension == EXT_PMU)
		return pmu_call_is_safe(function, args);
	if (extension == EXT_CONSOLE && function != CONSOLE_WRITE_BYTE)
		return !khv_is_shut_off(args[1], args[0]);
	return extension < EXT_BASE || allowed(extension);
}

static u32 hart_mask(u64 mask, u64 base)
{
	if (base == -1ULL)
		return -1u;
	return base < KHV_MAX_GUEST_HARTS ? mask << base : 0;
}

static long fence_call(struct khv_hart *self, u64 function, const u64 *args)
{
	struct khv_fence fence = { function, args[2], args[3], args[4], 0 };

	if (function >= KHV_FENCE_KINDS ||
	    (function >= KHV_HFENCE_FIRST && !khv_machine_hgatp(&fence.hgatp)))
		return KHV_NOT_SUPPORTED;
	/* A size of 0 means everything. */
	if (fence.size > khv.flush_limit)
		fence.size = 0;
	khv_remote_fence(self, hart_mask(args[0], args[1]), &fence);
	return 0;
}

/*
 * These name their harts by the virtual address of a mask, or all of them by 0.
 * OpenSBI would take its bits for the board's harts.
 */
static long legacy_remote_call(struct khv_hart *self, u64 extension,
			       const u64 *args)
{
	const struct khv_partition *own = self->runs->partition;
	u64 modern[] = { -1u, 0, args[1], args[2], args[3] }, address;

	if (args[0]) {
		if (args[0] % 4 ||
		    !khv_translate(own, khv_machine_satp(), args[0],
				   &address) ||
		    !khv_partition_contains(own, address, 4))
			return KHV_INVALID_ADDRESS;
		modern[0] = khv_peek((u32 *)address);
	}
	if (extension != LEGACY_SEND_IPI)
		return fence_call(self, extension - LEGACY_FENCE_I, modern);
	khv_signal(self, self->runs, modern[0], KHV_EVENT_IPI);
	return 0;
}

static long start_hart(struct khv_guest *guest, u32 index, u64 entry,
		       u64 argument)
{
	long error = 0;

	if (!khv_partition_contains(guest->partition, entry, 2))
		return KHV_INVALID_ADDRESS;
	khv_lock(&khv.lock);
	if (guest->harts[index])
		error = KHV_ALREADY_AVAILABLE;
	else if (guest->state != KHV_STATE_RUNNING ||
		 guest->held_back & KHV_BIT(index) ||
		 !khv_hart_start(guest, index, entry, argument))
		error = KHV_FAILED;
	guest->held_back &= ~KHV_BIT(index);
	khv_unlock(&khv.lock);
	return error;
}

static bool has_hart(const struct khv_guest *guest, u64 index)
{
	return index < KHV_MAX_GUEST_HARTS &&
	       (!(guest->traits & KHV_TRAIT_VIRT) ||
		index < khv_peek(&guest->max_harts) ||
		khv_peek(&guest->running) & KHV_BIT(index));
}

/* Whether a mask's base is beyond the harts of the machine virt. */
static bool names_no_hart(const struct khv_guest *guest, const u64 *args)
{
	return guest->traits & KHV_TRAIT_VIRT && args[0] && args[1] != -1ULL &&
	       !has_hart(guest, args[1]);
}

static long hsm_call(struct khv_hart *self, u64 function, const u64 *args,
		     u64 *value)
{
	struct khv_guest *guest = self->runs;

	if (function == HSM_SUSPEND && !(u32)args[0]) {
		khv_set_bits(&guest->suspended, KHV_BIT(self->index));
		khv_machine_wait_for_interrupt();
		__atomic_fetch_and(&guest->suspended, ~KHV_BIT(self->index),
				   __ATOMIC_SEQ_CST);
		return 0;
	}
	if (function != HSM_START && function != HSM_STATUS)
		return KHV_NOT_SUPPORTED;
	if (!has_hart(guest, args[0]))
		return KHV_INVALID_PARAM;
	if (function == HSM_START)
		return start_hart(guest, args[0], args[1], args[2]);
	/*
	 * Pairs with the barrier with which a hart leaves: its last stores are
	 * visible.
	 */
	if (!(khv_acquire(&guest->running) & KHV_BIT(args[0])))
		*value = HSM_STOPPED;
	else if (khv_peek(&guest->suspended) & KHV_BIT(args[0]))
		*value = HSM_SUSPENDED;
	else
		*value = HSM_STARTED;
	return 0;
}

static long reset_call(struct khv_hart *self, u32 type, u32 reason)
{
	if (type > RESET_WARM || reason > REASON_FAILURE)
		return KHV_INVALID_PARAM;
	if (reason == REASON_FAILURE ||
	    (type == RESET_WARM && !(self->runs->traits & KHV_TRAIT_VIRT)))
		khv_guest_end(self, KHV_STOP_CRASH);
	else if (type != RESET_SHUTDOWN)
		khv_guest_end(self, KHV_STOP_REBOOT);
	else
		khv_guest_end(self, KHV_STOP_POWER_OFF);
	return 0;
}

static long console_call(struct khv_hart *self, u64 function, const u64 *args,
			 u64 *value)
{
	struct khv_guest *guest = self->runs;
	u8 byte			= args[0];
	int key;

	if (function == CONSOLE_WRITE_BYTE) {
		khv_log(guest, &byte, 1);
		return 0;
	}
	if (function != CONSOLE_WRITE && function != CONSOLE_READ)
		return KHV_NOT_SUPPORTED;
	if (args[2] ||
	    !khv_partition_contains(guest->partition, args[1], args[0]))
		return KHV_INVALID_PARAM;
	if (function == CONSOLE_WRITE) {
		*value = khv_log(guest, (const void *)args[1], args[0]);
		return 0;
	}
	/* Limited, as the daemon could supply keys for ever. */
	while (*value < args[0] && *value < KHV_LOG_CHUNK &&
	       (key = khv_serial_key(self)) >= 0)
		((volatile u8 *)args[1])[(*value)++] = key;
	return 0;
}

static long khv_call(struct khv_hart *self, u64 function, const u64 *args,
		     u64 *value)
{
	switch (function) {
	case KHV_SBI_VERSION:
		*value = KHV_ABI_VERSION;
		return 0;
	case KHV_SBI_FEATURES:
		*value = KHV_FIRMWARE_FEATURES;
		return 0;
	case KHV_SBI_OWN_DIGEST:
		return khv_digest(self->runs, args[0], value)
			       ? KHV_INVALID_PARAM
			       : 0;
	case KHV_SBI_PET:
		return khv_watchdog_pet(self) ? 0 : KHV_NOT_SUPPORTED;
	case KHV_SBI_WANT_PAGES:
		if (!khv_is_vm(self->runs))
			break;
		khv_ring(self->runs, KHV_PENDING_PAGES);
		return 0;
	case KHV_SBI_PROBE ... KHV_SBI_COLLECT_DMA_FAULT:
	case KHV_SBI_PARTITION_ADD ... KHV_SBI_PARTITION_CLEAR:
	case KHV_SBI_GUEST_CREATE ... KHV_SBI_GUEST_FILES:
	case KHV_SBI_CHANNEL_CREATE ... KHV_SBI_CHANNEL_ACCESS:
		break;
	default:
		return KHV_NOT_SUPPORTED;
	}
	/* The function exists, but is not for this caller. */
	*value = KHV_REFUSED_CALLER;
	return KHV_DENIED;
}

enum khv_verdict khv_guest_call(struct khv_hart *self, u64 extension,
				u64 function, const u64 *args,
				struct khv_result *result)
{
	*result = (struct khv_result){ KHV_NOT_SUPPORTED, 0 };

	khv_count(&self->runs->page->calls);

	switch (extension) {
	case EXT_BASE:
		if (function == BASE_PROBE)
			*result = (struct khv_result){ 0, allowed(args[0]) };
		else if (function <= BASE_LAST)
			return KHV_FOR_OPENSBI;
		break;
	case LEGACY_SET_TIMER:
	case EXT_TIME:
		if (extension == LEGACY_SET_TIMER || function == 0)
			self->timer = args[0];
		/* OpenSBI may overwrite the machine timer. */
		self->retime |= self->minds_alarm || self->minds_watchdog;
		return KHV_FOR_OPENSBI;
	case LEGACY_CLEAR_IPI:
		return KHV_FOR_OPENSBI;
	case EXT_PMU:
		if (pmu_call_is_safe(function, args))
			return KHV_FOR_OPENSBI;
		break;
	case EXT_IPI:
		if (function == 0 && names_no_hart(self->runs, args)) {
			result->error = KHV_INVALID_PARAM;
		} else if (function == 0) {
			khv_signal(self, self->runs,
				   hart_mask(args[0], args[1]), KHV_EVENT_IPI);
			result->error = 0;
		}
		break;
	case EXT_RFENCE:
		if (names_no_hart(self->runs, args)) {
			result->error = KHV_INVALID_PARAM;
			break;
		}
		result->error = fence_call(self, function, args);
		break;
	case EXT_HSM:
		if (function == HSM_STOP)
			return KHV_HART_STOPS;
		result->error = hsm_call(self, function, args, &result->value);
		break;
	case EXT_RESET:
		if (function == 0)
			result->error = reset_call(self, args[0], args[1]);
		break;
	case LEGACY_GETCHAR:
		result->error = khv_serial_key(self);
		break;
	case LEGACY_SEND_IPI ... LEGACY_SFENCE_VMA_ASID:
		result->error = legacy_remote_call(self, extension, args);
		break;
	case LEGACY_SHUTDOWN:
		result->error = reset_call(self, RESET_SHUTDOWN, REASON_NONE);
		break;
	case LEGACY_PUTCHAR:
		function = CONSOLE_WRITE_BYTE;
		/* fall through */
	case EXT_CONSOLE:
		result->error =
			console_call(self, function, args, &result->value);
		break;
	case KHV_SBI_EXTENSION:
		result->error = khv_call(self, function, args, &result->value);
		break;
	}
	return KHV_ANSWERED;
}
