/* SPDX-License-Identifier: BSD-2-Clause */
/*
 * The files that a guest's trap passes through, compiled as one. OpenSBI is
 * built without link-time optimization, so only this lets the compiler inline
 * across them. A notify then takes about 45 instructions fewer, and its
 * budget is 500. The steps of `cargo xtask bench paper` count them.
 */

#include "aplic.c"
#include "channel.c"
#include "decode.c"
#include "devices.c"
#include "events.c"
#include "fifo.c"
#include "files.c"
#include "guest_calls.c"
#include "irqchip.c"
#include "machine.c"
#include "mirror.c"
#include "partition.c"
#include "pci.c"
#include "plic.c"
#include "post.c"
#include "trap.c"
#include "walk.c"
#include "window.c"
