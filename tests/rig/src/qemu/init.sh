#!/bin/busybox sh
# shellcheck shell=dash
# The test guest's init: loads the drivers, then runs scripts from the second serial port.
# A request is "LENGTH\nSCRIPT", and its answer "STATUS LENGTH\nOUTPUT".

export PATH=/usr/local/bin:/bin
/bin/busybox --install -s /bin
mkdir -p /proc /sys /dev /tmp /mnt /run
mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t devtmpfs devtmpfs /dev
for module in /modules/*.ko; do
	insmod "$module"
done
ip link set lo up

exec </dev/ttyS1 >/dev/ttyS1
stty raw -echo 115200
echo ready
while read -r length; do
	head -c "$length" >/run/script
	# New files each time, as an earlier script's background jobs still hold the old ones.
	sh -e /run/script </dev/null >/run/printed 2>&1
	status=$?
	cp /run/printed /run/answer
	echo "$status $(stat -c %s /run/answer)"
	cat /run/answer
	rm /run/script /run/printed
done
