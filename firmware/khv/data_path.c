/* SPDX-License-Identifier: BSD-2-Clause */
/*
 * The files that a guest's trap passes through, compiled as one. Calls between them would
 * otherwise be a quarter of its instructions.
 */

#include "decode.c"
#include "devices.c"
#include "events.c"
#include "fifo.c"
#include "guest_calls.c"
#include "irqchip.c"
#include "machine.c"
#include "mirror.c"
#include "partition.c"
#include "plic.c"
#include "trap.c"
#include "walk.c"
#include "window.c"
