/* SPDX-License-Identifier: GPL-2.0-or-later */
#ifndef __CONFIG_H
#define __CONFIG_H

/*
 * The initrd stays where it was loaded. fdt_addr_r is left unset on purpose:
 * U-Boot then loads no device tree from the disk, and passes on the guest's.
 */
#define CFG_EXTRA_ENV_SETTINGS "initrd_high=0xffffffffffffffff\0"

#endif
