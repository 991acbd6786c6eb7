/* SPDX-License-Identifier: BSD-2-Clause */
/* The calls that quick.S takes: io_read, and io_write after it. */

#define QUICK_EXTENSION 0x084B4856
#define QUICK_FUNCTIONS 0x100
