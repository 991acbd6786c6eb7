#!/bin/busybox sh
# shellcheck shell=dash
# The guest's init: runs /script on the console, prints its status, and powers off.

export PATH=/bin
/bin/busybox --install -s /bin
mkdir -p /proc /sys /dev /tmp
mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t devtmpfs devtmpfs /dev
exec </dev/null >/dev/console 2>&1
insmod /modules/failover.ko
insmod /modules/net_failover.ko

sh -e /script
echo "exit status $?"
poweroff -f
