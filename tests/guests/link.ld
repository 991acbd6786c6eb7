ENTRY(_start)
SECTIONS {
    . = 0;
    .text : { KEEP(*(.text.start)) *(.text .text.*) }
    .rodata : ALIGN(8) { *(.rodata .rodata.* .srodata .srodata.*) }
    .rela.dyn : ALIGN(8) { __relocations = .; *(.rela .rela.*) __relocations_end = .; }
    .data : ALIGN(8) { *(.data .data.* .sdata .sdata.* .got .got.*) }
    .dynamic : { *(.dynamic) }
    .dynsym : { *(.dynsym) }
    .dynstr : { *(.dynstr) }
    .hash : { *(.hash) }
    .gnu.hash : { *(.gnu.hash) }
    .bss : ALIGN(4096) {
        *(.bss .bss.* .sbss .sbss.*)
        /* 16 KiB for each of 32 harts. */
        . = ALIGN(4096);
        __stacks = .;
        . += 32 * 16K;
        __end = .;
    }
    /DISCARD/ : { *(.eh_frame .eh_frame_hdr) }
}
