/* A position-independent image, entered at its first byte, so that it also runs as a flat file. */
ENTRY(_start)
SECTIONS {
    . = 0;
    .text : { KEEP(*(.text.khv_start)) *(.text .text.*) }
    .rodata : ALIGN(8) { *(.rodata .rodata.* .srodata .srodata.*) }
    .rela.dyn : ALIGN(8) { __khv_relocations = .; *(.rela .rela.*) __khv_relocations_end = .; }
    .data : ALIGN(8) { *(.data .data.* .sdata .sdata.* .got .got.*) }
    .dynamic : { *(.dynamic) }
    .dynsym : { *(.dynsym) }
    .dynstr : { *(.dynstr) }
    .hash : { *(.hash) }
    .gnu.hash : { *(.gnu.hash) }
    .bss : ALIGN(4096) {
        __khv_bss = .;
        *(.bss .bss.* .sbss .sbss.*)
        . = ALIGN(4096);
        __khv_bss_end = .;
        /* Hart 0's stack, and then one for each of the 31 others. */
        . += 128K;
        __khv_stack = .;
        . += 31 * 16K;
        __khv_end = .;
    }
    /DISCARD/ : { *(.eh_frame .eh_frame_hdr) }
}
