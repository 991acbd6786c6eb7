/* SPDX-License-Identifier: BSD-2-Clause */
/* Finding each hart's interrupt files in the device tree. */

#include <libfdt.h>
#include <sbi_utils/fdt/fdt_helper.h>

#include "opensbi.h"

/* The address of the file at this position among a node's harts, or 0. */
static u64 nth_file(const struct imsic_data *imsic, u64 position)
{
	u64 stride = PAGE_SIZE << imsic->guest_index_bits;

	for (u32 i = 0; i < IMSIC_MAX_REGS; i++) {
		u64 count = (imsic->regs[i].size + stride - 1) / stride;

		if (position < count)
			return imsic->regs[i].addr + position * stride;
		position -= count;
	}
	return 0;
}

/* Section 4.9.1 of the Advanced Interrupt Architecture, read backwards. */
static u32 index_of(const struct imsic_data *imsic, u64 file)
{
	u64 hart  = file >> (PAGE_SHIFT + imsic->guest_index_bits);
	u64 group = file >> imsic->group_index_shift;

	return hart % KHV_BIT(imsic->hart_index_bits) |
	       group % KHV_BIT(imsic->group_index_bits)
		       << imsic->hart_index_bits;
}

/*
 * Notes each hart's supervisor file. Returns the node of the M-level files, or
 * -1, with their highest identity and an APLIC's index for each hart's.
 */
int khv_imsic_probe(const void *fdt, u16 *indexes, u32 *last_identity)
{
	int m_level = -1;

	for (int node = -1; (node = fdt_node_offset_by_compatible(
				     fdt, node, "riscv,imsics")) >= 0;) {
		struct imsic_data imsic = { 0 };
		u32 cause;
		int id;

		if (fdt_parse_imsic_node(fdt, node, &imsic))
			continue;
		if (imsic.targets_mmode) {
			m_level	       = node;
			*last_identity = imsic.num_ids;
		} else {
			khv.file_stride = PAGE_SIZE << imsic.guest_index_bits;
		}
		for (u32 i = 0; (id = khv_nth_hart(fdt, node, i, &cause)) >= 0;
		     i++) {
			u64 file = nth_file(&imsic, i);

			if (id < KHV_MAX_HARTS && imsic.targets_mmode) {
				indexes[id] = index_of(&imsic, file);
			} else if (id < KHV_MAX_HARTS && cause == IRQ_S_EXT) {
				khv.harts[id].file = file;
				khv.harts[id].file_index =
					index_of(&imsic, file);
			}
		}
	}
	return m_level;
}
