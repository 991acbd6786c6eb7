/* SPDX-License-Identifier: Apache-2.0 OR MIT */
/* A position-independent image, entered at its first byte, so that it also runs as a flat file. */
ENTRY(_start)
SECTIONS {
    . = 0;
    .text : { KEEP(*(.text.khv_start)) *(.text .text.*) }
    .rodata : ALIGN(8) { *(.rodata .rodata.* .srodata .srodata.*) }
    .rela.dyn : ALIGN(8) {
        __khv_relocations = .;
        *(.rela.dyn .rela.text* .rela.rodata* .rela.srodata* .rela.data* .rela.sdata* .rela.got .rela.init_array*)
    }
    /* The same table, if link.sh has made it. */
    .khv_relocations : ALIGN(8) { KEEP(*(.khv_relocations)) }
    __khv_relocations_end = .;
    .dynsym : { *(.dynsym) }
    .dynstr : { *(.dynstr) }
    .hash : { *(.hash) }
    .gnu.hash : { *(.gnu.hash) }
    . = ALIGN(4096);
    .data : { *(.data .data.* .sdata .sdata.*) }
    .init_array : ALIGN(8) {
        __khv_constructors = .;
        KEEP(*(SORT_BY_INIT_PRIORITY(.init_array.*) .init_array))
        __khv_constructors_end = .;
    }
    .got : { *(.got .got.*) }
    .dynamic : { *(.dynamic) }
    .bss : ALIGN(16) {
        __khv_bss = .;
        *(.bss .bss.* .sbss .sbss.* COMMON)
        . = ALIGN(16);
        __khv_bss_end = .;
        . += DEFINED(__khv_stack_size) ? __khv_stack_size : 64K;
        . = ALIGN(4096);
        __khv_end = .;
    }
    /DISCARD/ : { *(.eh_frame .eh_frame_hdr .interp .note .note.*) }
}
