# SPDX-License-Identifier: Apache-2.0 OR MIT
# Builds a KHV guest, as the ELF file PROGRAM and the flat file PROGRAM.bin.
#
#   make                                     the example
#   make PROGRAM=motor SOURCES="main.c pid.c" STACK=256K
#   make CROSS_COMPILE=riscv64-unknown-elf-

PROGRAM = example
SOURCES = $(PROGRAM).c
STACK = 64K
CFLAGS = -O2 -g -Wall -Wextra
# The first of Debian's two compilers that is installed.
CROSS_COMPILE ?= $(if $(shell command -v riscv64-linux-gnu-gcc),riscv64-linux-gnu-,riscv64-unknown-elf-)
# Whether its linker can make a position-independent executable.
PIE = $(if $(findstring linux,$(shell $(CROSS_COMPILE)gcc -dumpmachine)),yes,no)

KIT := $(dir $(lastword $(MAKEFILE_LIST)))khv
FLAGS = -march=rv64gc -mabi=lp64d -mcmodel=medany -mno-relax -mstrict-align -ffreestanding \
	-fno-stack-protector -fno-asynchronous-unwind-tables -ffunction-sections -I$(KIT) \
	-nostdlib -Wl,--defsym=__khv_stack_size=$(STACK) -T $(KIT)/khv.ld \
	-Wl,--gc-sections,--build-id=none
INPUTS = $(KIT)/start.S $(wildcard $(KIT)/*.c) $(SOURCES) -lgcc

$(PROGRAM).bin: $(PROGRAM)
	$(CROSS_COMPILE)objcopy -O binary $< $@

# Always, since make would not notice that a variable has changed.
$(PROGRAM): always
ifeq ($(PIE),yes)
	$(CROSS_COMPILE)gcc $(FLAGS) $(CFLAGS) -fPIE -static-pie -Wl,--no-dynamic-linker $(INPUTS) -o $@
else
	sh $(KIT)/link.sh $(CROSS_COMPILE) $@ $(FLAGS) $(CFLAGS) $(INPUTS)
endif

clean:
	rm -f $(PROGRAM) $(PROGRAM).bin

.PHONY: always clean
.DELETE_ON_ERROR:
