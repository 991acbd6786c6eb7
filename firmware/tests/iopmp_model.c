/* SPDX-License-Identifier: BSD-2-Clause */
/*
 * An IOPMP's registers and checks, from chapters 2 to 4 of the specification's
 * draft 0.8.2. A register that this instance lacks fails the test.
 */

#include "iopmp_model.h"

struct iopmp iopmp;

void iopmp_reset(u32 domains, u32 entries)
{
	iopmp = (struct iopmp){
		.hwcfg0	      = IOPMP_TOR_EN | IOPMP_ADDRH_EN | domains << 24,
		.entry_count  = entries,
		.entry_offset = -0x1000,
	};
	/* The tables' values after a reset are "don't care". */
	for (u32 s = 0; s < IOPMP_RRIDS; s++)
		iopmp.srcmd[s] = roll() & (KHV_BIT(domains) - 1) << 1;
	for (u32 i = 0; i < entries; i++)
		iopmp.entries[i] =
			(struct iopmp_entry){ roll() >> 12, roll() & 31 };
}

static u32 domain_count(void)
{
	return iopmp.hwcfg0 >> 24 & 63;
}

/*
 * Reads half of a pair of registers, or writes the bits of it that are
 * writable.
 */
static u32 half(u64 *pair, bool high, const u32 *written, u64 writable)
{
	writable &= 0xffffffffULL << 32 * high;
	if (written)
		*pair = (*pair & ~writable) |
			((u64)*written << 32 * high & writable);
	return *pair >> 32 * high;
}

static u32 access(long offset, const u32 *written)
{
	u64 entry = offset - iopmp.entry_offset, s = (offset - 0x1000ULL) / 32,
	    m	  = (offset - 0x800ULL) / 4;
	bool wide = iopmp.hwcfg0 & IOPMP_ADDRH_EN;

	if (entry / 16 < iopmp.entry_count) {
		struct iopmp_entry *it = &iopmp.entries[entry / 16];
		u64 writable = entry / 16 < iopmp.entrylck >> 1 ? 0 : -1ULL;

		CHECK(entry % 16 == 0 || entry % 16 == 8 ||
		      (entry % 16 == 4 && wide));
		if (entry % 16 != 8)
			return half(&it->address, entry % 16, written,
				    writable);
		CHECK(!written || *written < 32);
		return half(&it->config, false, written, writable);
	}
	if (s < IOPMP_RRIDS) {
		CHECK(offset % 32 == 0 ||
		      (offset % 32 == 4 && domain_count() > 31));
		return half(&iopmp.srcmd[s], offset % 32, written,
			    iopmp.srcmd[s] & 1
				    ? 0
				    : ((KHV_BIT(domain_count()) << 1) - 1));
	}
	if (m < domain_count())
		return half(&iopmp.mdcfg[m], false, written, 0xffff);

	if (offset == 0x08 && written) {
		CHECK(!(*written & 0x7ffff8));
		iopmp.hwcfg0 |= *written & 1;
		return 0;
	}
	if (offset == 0x64 && written) {
		iopmp.err_info &= ~(*written & 1);
		return 0;
	}
	CHECK(!written);
	switch (offset) {
	case 0x08:
		return iopmp.hwcfg0;
	case 0x0c:
		return iopmp.entry_count << 16 | IOPMP_RRIDS;
	case 0x10:
		CHECK(iopmp.hwcfg0 & 2);
		return iopmp.hwcfg2;
	case 0x14:
		CHECK(iopmp.hwcfg0 & 4);
		return iopmp.hwcfg3;
	case 0x2c:
		return iopmp.entry_offset;
	/* MDLCK when it locks nothing and is not implemented, and MDCFGLCK. */
	case 0x40:
		return 1;
	case 0x48:
		return 0;
	case 0x4c:
		return iopmp.entrylck;
	case 0x64:
		return iopmp.err_info;
	case 0x68:
		return iopmp.err_address >> 2;
	case 0x6c:
		CHECK(wide);
		return iopmp.err_address >> 34;
	case 0x70:
		return iopmp.err_rrid | 0xffff0000;
	}
	EQUAL(offset, -1);
	return 0;
}

u32 khv_machine_read(u64 address)
{
	return access(address - IOPMP_BASE, NULL);
}

void khv_machine_write(u64 address, u32 value)
{
	access(address - IOPMP_BASE, &value);
	if (iopmp.after_write)
		iopmp.after_write();
}

/* The first and last byte of an entry's region. False if it has none. */
static bool region(u32 i, u64 *first, u64 *last)
{
	u64 address  = iopmp.entries[i].address,
	    low_bits = address ^ (address + 1);

	switch (iopmp.entries[i].config >> 3) {
	case 1:
		*first = i ? iopmp.entries[i - 1].address << 2 : 0;
		*last  = (address << 2) - 1;
		return *first < address << 2;
	case 2:
		low_bits = 0;
		/* fall through */
	case 3:
		*first = (address & ~low_bits) << 2;
		*last  = (address | low_bits) << 2 | 3;
		return true;
	}
	return false;
}

static u32 error_type(u32 rrid, u64 address, u64 size, bool write)
{
	if (rrid >= IOPMP_RRIDS)
		return 6;
	for (u32 m = 0; m < domain_count(); m++) {
		u64 from = m ? iopmp.mdcfg[m - 1] : 0, first, last;

		/* Anything else is an "improper setting". */
		CHECK(from <= iopmp.mdcfg[m]);
		if (!(iopmp.srcmd[rrid] >> (m + 1) & 1))
			continue;
		for (u32 i = from; i < iopmp.mdcfg[m] && i < iopmp.entry_count;
		     i++) {
			if (!region(i, &first, &last) || address > last ||
			    address + size - 1 < first)
				continue;
			if (address < first || address + size - 1 > last)
				return 4;
			return iopmp.entries[i].config >> write & 1 ? 0
								    : 1 + write;
		}
	}
	return 5;
}

bool iopmp_allows(u32 rrid, u64 address, u64 size, bool write)
{
	u32 error =
		iopmp.hwcfg0 & 1 ? error_type(rrid, address, size, write) : 0;

	if (error && !(iopmp.err_info & 1)) {
		iopmp.err_info	  = error << 4 | (1 + write) << 1 | 1;
		iopmp.err_address = address;
		iopmp.err_rrid	  = rrid;
	}
	return !error;
}
