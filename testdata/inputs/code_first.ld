/* The order of GNU ld's --rosegment, which Debian 12's lacks: only the build id lies between the
   program headers and the code. */
PHDRS {
  headers PT_PHDR PHDRS;
  code PT_LOAD FILEHDR PHDRS FLAGS(5);
  constants PT_LOAD FLAGS(4);
  variables PT_LOAD FLAGS(6);
  dynamic PT_DYNAMIC;
  id PT_NOTE;
  unwinding PT_GNU_EH_FRAME;
  stack PT_GNU_STACK FLAGS(6);
}
SECTIONS {
  . = SIZEOF_HEADERS;
  .note.gnu.build-id : { *(.note.gnu.build-id) } :code :id
  .init : { KEEP(*(SORT_NONE(.init))) } :code
  .plt : { *(.plt) }
  .text : { *(.text .text.*) }
  .fini : { KEEP(*(SORT_NONE(.fini))) }
  . = ALIGN(0x1000);
  .gnu.hash : { *(.gnu.hash) } :constants
  .dynsym : { *(.dynsym) }
  .dynstr : { *(.dynstr) }
  .rela.dyn : { *(.rela.init_array .rela.fini_array .rela.data* .rela.got .rela.bss) }
  .rela.plt : { *(.rela.plt) }
  .rodata : { *(.rodata .rodata.*) }
  .eh_frame_hdr : { *(.eh_frame_hdr) } :constants :unwinding
  .eh_frame : { KEEP(*(.eh_frame)) } :constants
  .gcc_except_table : { *(.gcc_except_table .gcc_except_table.*) }
  . = ALIGN(0x1000);
  .init_array : { KEEP(*(.init_array)) } :variables
  .fini_array : { KEEP(*(.fini_array)) }
  .dynamic : { *(.dynamic) } :variables :dynamic
  .got : { *(.got) *(.got.plt) } :variables
  .data : { *(.data .data.*) }
  .bss : { *(.dynbss .bss .bss.*) }
}
