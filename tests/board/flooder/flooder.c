// SPDX-License-Identifier: GPL-2.0
/*
 * A root that floods the sealed guest 1 with calls, and interrupts and fences
 * every hart, for as long as this module is loaded.
 */

#include <linux/kthread.h>
#include <linux/module.h>
#include <asm/sbi.h>

#include "khv_abi.h"

static struct task_struct *thread;

static void call(int extension, int function, long a0, long a1, long a2)
{
	sbi_ecall(extension, function, a0, a1, a2, 0, 0, 0);
}

static int flood(void *unused)
{
	while (!kthread_should_stop()) {
		for (int source = 1; source < KHV_SOURCE_DEVICES; source++)
			call(KHV_SBI_EXTENSION, KHV_SBI_GUEST_INJECT, 1, source, 3);
		/* Calls that change a guest would act before its start. */
		for (int i = 0; i < 8; i++) {
			call(KHV_SBI_EXTENSION, KHV_SBI_GUEST_STATE, 1, 0, 0);
			call(KHV_SBI_EXTENSION, KHV_SBI_GUEST_DIGEST, 1, i, 0);
			call(KHV_SBI_EXTENSION, KHV_SBI_GUEST_KICK, 1, 0, 0);
			call(KHV_SBI_EXTENSION, KHV_SBI_GUEST_HOLD, 1, -1, 1);
			call(KHV_SBI_EXTENSION, KHV_SBI_HART_STATE, i, 0, 0);
			call(SBI_EXT_HSM, SBI_EXT_HSM_HART_STATUS, i, 0, 0);
		}
		call(SBI_EXT_IPI, SBI_EXT_IPI_SEND_IPI, 0, -1, 0);
		call(SBI_EXT_RFENCE, SBI_EXT_RFENCE_REMOTE_SFENCE_VMA, 0, -1, 0);
		cond_resched();
	}
	return 0;
}

static int __init flooder_init(void)
{
	thread = kthread_run(flood, NULL, "flooder");
	return PTR_ERR_OR_ZERO(thread);
}

static void __exit flooder_exit(void)
{
	kthread_stop(thread);
}

module_init(flooder_init);
module_exit(flooder_exit);
MODULE_DESCRIPTION("Floods the firmware with calls, for KHV's latency benchmark");
MODULE_LICENSE("GPL");
