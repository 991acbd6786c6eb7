/* SPDX-License-Identifier: BSD-2-Clause */
/*
 * The pretended IOPMP, which is behind khv_machine_read and khv_machine_write.
 */

#ifndef IOPMP_MODEL_H
#define IOPMP_MODEL_H

#include "test.h"

#define IOPMP_BASE     0x6200000
#define IOPMP_RRIDS    6
#define IOPMP_ADDRH_EN (1u << 30)
#define IOPMP_TOR_EN   (1u << 31)

extern struct iopmp {
	u32 hwcfg0, hwcfg2, hwcfg3, entry_count, entrylck;
	long entry_offset;
	u64 mdcfg[63], srcmd[IOPMP_RRIDS];
	struct iopmp_entry {
		u64 address, config;
	} entries[128];
	u32 err_info, err_rrid;
	u64 err_address;
	/* Stands for DMA that runs while the firmware works. */
	void (*after_write)(void);
} iopmp;

void iopmp_reset(u32 domains, u32 entries);
/* Checks one transaction, and records it if it is the first that is illegal. */
bool iopmp_allows(u32 rrid, u64 address, u64 size, bool write);

#endif
