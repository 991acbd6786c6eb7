ENTRY(_start)
SECTIONS {
    . = 0;
    .text : { KEEP(*(.text.start)) *(.text .text.*) }
    .rodata : ALIGN(8) { *(.rodata .rodata.* .srodata .srodata.* .data.rel.ro .data.rel.ro.* .got) }
    .rela.dyn : ALIGN(8) { __relocations = .; *(.rela .rela.*) __relocations_end = .; }
    .data : { *(.data .data.* .sdata .sdata.* .bss .bss.* .sbss .sbss.*) }
    /DISCARD/ : { *(.eh_frame .eh_frame_hdr) }
}
ASSERT(SIZEOF(.data) == 0, "all state is per guest: the hypervisor has no variables")
