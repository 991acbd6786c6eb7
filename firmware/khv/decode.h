/* SPDX-License-Identifier: BSD-2-Clause */
/* Decoding of the loads and stores that may touch a device. */

#ifndef KHV_DECODE_H
#define KHV_DECODE_H

#include "base.h"

struct khv_access {
	bool store, sign_extend;
	u8 width; /* 1, 2 or 4 bytes */
	u8 reg;	  /* the integer register that is loaded or stored */
};

/*
 * False for anything else: wider, floating-point, vector and atomic accesses
 * are faults.
 */
bool khv_decode(u32 insn, struct khv_access *access);

#endif
