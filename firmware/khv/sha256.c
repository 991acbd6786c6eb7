/* SPDX-License-Identifier: BSD-2-Clause */
/* FIPS 180-4, section 6.2. */

#include "sha256.h"

static const u32 initial[8] = {
	0x6a09e667, 0xbb67ae85, 0x3c6ef372, 0xa54ff53a,
	0x510e527f, 0x9b05688c, 0x1f83d9ab, 0x5be0cd19,
};

static const u32 round_constants[64] = {
	0x428a2f98, 0x71374491, 0xb5c0fbcf, 0xe9b5dba5, 0x3956c25b, 0x59f111f1,
	0x923f82a4, 0xab1c5ed5, 0xd807aa98, 0x12835b01, 0x243185be, 0x550c7dc3,
	0x72be5d74, 0x80deb1fe, 0x9bdc06a7, 0xc19bf174, 0xe49b69c1, 0xefbe4786,
	0x0fc19dc6, 0x240ca1cc, 0x2de92c6f, 0x4a7484aa, 0x5cb0a9dc, 0x76f988da,
	0x983e5152, 0xa831c66d, 0xb00327c8, 0xbf597fc7, 0xc6e00bf3, 0xd5a79147,
	0x06ca6351, 0x14292967, 0x27b70a85, 0x2e1b2138, 0x4d2c6dfc, 0x53380d13,
	0x650a7354, 0x766a0abb, 0x81c2c92e, 0x92722c85, 0xa2bfe8a1, 0xa81a664b,
	0xc24b8b70, 0xc76c51a3, 0xd192e819, 0xd6990624, 0xf40e3585, 0x106aa070,
	0x19a4c116, 0x1e376c08, 0x2748774c, 0x34b0bcb5, 0x391c0cb3, 0x4ed8aa4a,
	0x5b9cca4f, 0x682e6ff3, 0x748f82ee, 0x78a5636f, 0x84c87814, 0x8cc70208,
	0x90befffa, 0xa4506ceb, 0xbef9a3f7, 0xc67178f2,
};

static u32 rotate(u32 word, u32 bits)
{
	return word >> bits | word << (32 - bits);
}

static void compress(u32 *state, const u8 *block)
{
	u32 w[64], v[8];

	for (u32 t = 0; t < 16; t++, block += 4)
		w[t] = (u32)block[0] << 24 | block[1] << 16 | block[2] << 8 |
		       block[3];
	for (u32 t = 16; t < 64; t++)
		w[t] = w[t - 16] +
		       (rotate(w[t - 15], 7) ^ rotate(w[t - 15], 18) ^
			w[t - 15] >> 3) +
		       w[t - 7] +
		       (rotate(w[t - 2], 17) ^ rotate(w[t - 2], 19) ^
			w[t - 2] >> 10);
	for (u32 i = 0; i < 8; i++)
		v[i] = state[i];

	for (u32 t = 0; t < 64; t++) {
		u32 a = v[0], e = v[4];
		u32 t1 = v[7] + (rotate(e, 6) ^ rotate(e, 11) ^ rotate(e, 25)) +
			 ((e & v[5]) ^ (~e & v[6])) + round_constants[t] + w[t];
		u32 t2 = (rotate(a, 2) ^ rotate(a, 13) ^ rotate(a, 22)) +
			 ((a & v[1]) ^ (a & v[2]) ^ (v[1] & v[2]));

		v[7] = v[6], v[6] = v[5], v[5] = e, v[4] = v[3] + t1;
		v[3] = v[2], v[2] = v[1], v[1] = a, v[0] = t1 + t2;
	}
	for (u32 i = 0; i < 8; i++)
		state[i] += v[i];
}

void khv_sha256_begin(struct khv_sha256 *hash)
{
	for (u32 i = 0; i < 8; i++)
		hash->state[i] = initial[i];
	hash->blocks = 0;
}

void khv_sha256_add(struct khv_sha256 *hash, const void *data, u64 blocks)
{
	for (u64 i = 0; i < blocks; i++)
		compress(hash->state, (const u8 *)data + i * KHV_SHA256_BLOCK);
	hash->blocks += blocks;
}

void khv_sha256_end(struct khv_sha256 *hash)
{
	u8 padding[KHV_SHA256_BLOCK] = { 0x80 };

	for (u32 i = 0; i < 8; i++)
		padding[63 - i] = hash->blocks * 512 >> 8 * i;
	compress(hash->state, padding);
}
