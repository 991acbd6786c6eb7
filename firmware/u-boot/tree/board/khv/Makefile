# SPDX-License-Identifier: GPL-2.0-or-later

obj-y += board.o bootdisk.o efi.o extlinux.o
