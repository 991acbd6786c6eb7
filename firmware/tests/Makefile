# SPDX-License-Identifier: BSD-2-Clause
#
# Builds the firmware's portable files for the host, and runs their tests.
#     make O=<build folder> ABI=<folder with khv_abi.h>

portable := decode devices events fifo guest guest_calls harts log partition plic root_calls seal
portable += aplic channel clock files hold iopmp mirror pci post serial sha256 socs walk watchdog window
sources := $(portable:%=../khv/%.c) $(wildcard *.c)

CFLAGS := -std=gnu11 -g -O1 -Wall -Wextra -Werror -pthread -I../khv -I$(ABI)
CFLAGS += -fsanitize=address,undefined -fno-sanitize-recover=all

.PHONY: test
test: $(O)/firmware-tests
	$<

$(O)/firmware-tests: $(sources) $(wildcard *.h ../khv/*.h) $(ABI)/khv_abi.h Makefile
	mkdir -p $(O)
	$(CC) $(CFLAGS) -o $@ $(sources)

# A fuzzer is the same files and mocks, with one of fuzz/ in place of the tests.
fuzzed := $(filter-out main.c %_test.c,$(sources))

$(O)/fuzz-%: fuzz/%.c $(fuzzed) $(wildcard *.h fuzz/*.h ../khv/*.h) $(ABI)/khv_abi.h Makefile
	mkdir -p $(O)
	clang $(CFLAGS) -fsanitize=fuzzer -I. $(wrap_$*) -o $@ $< $(fuzzed)

wrap_calls := -Wl,--wrap=khv_machine_kick

.PHONY: lint-fuzzers
lint-fuzzers:
	$(CC) $(CFLAGS) -I. -fsyntax-only fuzz/*.c
