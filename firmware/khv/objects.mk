# SPDX-License-Identifier: BSD-2-Clause
#
# This folder is copied to lib/sbi/khv in OpenSBI's tree, whose Makefile finds this file.

# Portable, and also built by firmware/tests.
khv-objs := decode devices events fifo guest guest_calls harts log partition plic root_calls seal
khv-objs += iopmp mirror sha256 walk window
# The machine and OpenSBI.
khv-objs += board entry irqchip machine park root scrub trap

libsbi-objs-y += $(khv-objs:%=khv/%.o)
carray-sbi_ecall_exts-y += ecall_khv

# OpenSBI's own headers do not pass -Wextra, so they count as the system's here.
$(build_dir)/lib/sbi/khv/%.o: CFLAGS += -Wextra -isystem $(include_dir) -isystem $(src_dir)/lib/utils/libfdt
