/* A position-independent image, entered at its first byte, so that it also runs as a flat file. */
ENTRY(_start)
SECTIONS {
    . = 0;
    .text : { KEEP(*(.text.khv_start)) *(.text .text.*) }
    .rodata : ALIGN(8) { *(.rodata .rodata.* .srodata .srodata.*) }
    .rela.dyn : ALIGN(8) { __khv_relocations = .; *(.rela .rela.*) __khv_relocations_end = .; }
    .dynsym : { *(.dynsym) }
    .dynstr : { *(.dynstr) }
    .hash : { *(.hash) }
    .gnu.hash : { *(.gnu.hash) }
    .data.rel.ro : ALIGN(8) { *(.data.rel.ro .data.rel.ro.* .got .got.*) }
    .dynamic : { *(.dynamic) }
    /* The stack guard makes all before this read-only. */
    .data : ALIGN(4096) { __khv_data = .; *(.data .data.* .sdata .sdata.*) }
    .bss : ALIGN(4096) {
        __khv_bss = .;
        *(.bss .bss.* .sbss .sbss.*)
        . = ALIGN(4096);
        __khv_bss_end = .;
        /* Hart 0's stack, from `entry!`. The others follow it, as many as the board needs. */
        KEEP(*(.khv_stack))
        __khv_end = .;
    }
    /DISCARD/ : { *(.eh_frame .eh_frame_hdr) }
}
