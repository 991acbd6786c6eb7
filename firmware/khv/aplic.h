/* SPDX-License-Identifier: BSD-2-Clause */
/*
 * An APLIC's registers, the board's or a guest's: the Advanced Interrupt
 * Architecture, chapter 4.
 */

#ifndef KHV_APLIC_H
#define KHV_APLIC_H

#define APLIC_DOMAINCFG 0
#define APLIC_MSI_MODE	4
#define APLIC_ENABLED	0x100
#define APLIC_READ_ONLY 0x80000000

#define APLIC_SOURCECFG(irq) (4 * (irq))
#define APLIC_EDGE_RISING    4
#define APLIC_LEVEL_HIGH     6
#define APLIC_DELEGATED	     0x400

/* Each of these four takes a source's number at this offset. */
#define APLIC_BY_NUMBER	  0xdc
#define APLIC_SETIP	  0x1c00
#define APLIC_IN_CLRIP	  0x1d00
#define APLIC_SETIE	  0x1e00
#define APLIC_CLRIE	  0x1f00
#define APLIC_SETIPNUM_LE 0x2000

#define APLIC_TARGET(irq) (0x3000 + 4 * (irq))
#define APLIC_HART_SHIFT  18
#define APLIC_EIID	  0x7ff

#define APLIC_IDELIVERY(c)  (0x4000 + 32 * (c))
#define APLIC_ITHRESHOLD(c) (0x4008 + 32 * (c))
#define APLIC_CLAIMI(c)	    (0x401c + 32 * (c))

#endif
