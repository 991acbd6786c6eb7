/* SPDX-License-Identifier: BSD-2-Clause */
/* SHA-256 of a message that is whole blocks. */

#ifndef KHV_SHA256_H
#define KHV_SHA256_H

#include "base.h"

#define KHV_SHA256_BLOCK 64

struct khv_sha256 {
	u32 state[8];
	u64 blocks;
};

void khv_sha256_begin(struct khv_sha256 *hash);
void khv_sha256_add(struct khv_sha256 *hash, const void *data, u64 blocks);
/* The digest is then the words of state, each with its high byte first. */
void khv_sha256_end(struct khv_sha256 *hash);

#endif
