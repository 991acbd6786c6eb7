#!/bin/sh
# SPDX-License-Identifier: Apache-2.0 OR MIT
# Usage: link.sh PREFIX OUTPUT GCC-ARGUMENT...
#
# Makes a guest that runs at any address with a linker that has no -pie, such as riscv64-unknown-elf's.
# The code is relative to the pc already. So this lists the pointers in the data, as the table that
# start.S applies, and links again with that. The table moves what follows it, hence a third time.
set -eu
prefix=$1 output=$2
shift 2
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

link() {
    "${prefix}gcc" -fno-pie -no-pie -static "$work/table.s" "$@"
}

: >"$work/table.s"
for _ in 1 2; do
    link "$@" -w -Wl,--emit-relocs -o "$work/draft"
    LC_ALL=C "${prefix}readelf" --relocs --wide "$work/draft" >"$work/relocations"
    # An entry has the place, the type R_RISCV_RELATIVE, and the target.
    awk 'BEGIN { print ".section .khv_relocations, \"a\"" }
         /^Relocation section/ { loaded = $3 !~ /debug/ }
         loaded && $3 == "R_RISCV_64" && NF == 7 { print ".quad 0x" $1 ", 3, 0x" $4 $6 "0x" $7 }' \
        "$work/relocations" >"$work/table.s"
done
link "$@" -o "$output"
# Or khv would take it for a program that must lie at address 0.
"${prefix}elfedit" --output-type dyn "$output"
