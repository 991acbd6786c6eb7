# SPDX-License-Identifier: BSD-2-Clause
#
# This folder is copied to lib/sbi/khv in OpenSBI's tree, whose Makefile finds this file.

# data_path.c includes the other files.
khv-objs := board clock data_path entry floats guest halt harts hold imsic iopmp layout log park pmp
khv-objs += quick record root root_calls scrub seal serial sha256 socs time watchdog

libsbi-objs-y += $(khv-objs:%=khv/%.o)
carray-sbi_ecall_exts-y += ecall_khv

# OpenSBI's own headers do not pass -Wextra, so they count as the system's here.
$(build_dir)/lib/sbi/khv/%.o: CFLAGS += -Wextra -isystem $(include_dir) -isystem $(src_dir)/lib/utils/libfdt
$(build_dir)/lib/sbi/khv/data_path.o: CFLAGS += -O3 -fomit-frame-pointer -foptimize-sibling-calls
