# shellcheck shell=sh
# Undoes what a test did to a shared board, which has $harts harts, and checks that it is clean.
# Fails if it is not. $warnings matches the lines of a kernel that is in trouble.
kill -KILL -1 2>/dev/null
set -e
cd /

if [ -e /dev/khv ]; then
	for guest in /dev/khv[0-9]*; do
		[ ! -e "$guest" ] || khv destroy "${guest#/dev/khv}"
	done
	for channel in /dev/khv-channels/*; do
		[ ! -e "$channel" ] || await -t 10 "khv channel destroy ${channel##*/}"
	done
	for cluster in $(khv cluster list 2>/dev/null | awk 'NR > 1 { print $1 }'); do
		khv cluster destroy "$cluster"
	done
	[ "$(nproc)" = "${harts:?}" ] || khv harts --pool 0
fi
[ "$(nproc)" = "${harts:?}" ]

# A loop device that is still mounted goes with its mount.
for loop in /sys/block/loop*; do
	[ ! -e "$loop/loop" ] || losetup -d "/dev/${loop##*/}" || true
done
mounts=''
while read -r _ place type _; do
	case $place in
	/mnt* | /work* | /tmp/* | /run/* | /sys/fs/*) mounts="$place $mounts" ;;
	*) continue ;;
	esac
	case $type in
	cgroup*) find "$place" -depth -mindepth 1 -type d -exec rmdir {} + ;;
	esac
done </proc/mounts
for place in $mounts; do
	umount "$place"
done
for link in /sys/class/net/*; do
	case $link in
	*/lo) ;;
	*) [ ! -d "$link" ] || ip link delete "${link##*/}" ;;
	esac
done
find /work /tmp /run /dev/shm -mindepth 1 -maxdepth 1 -exec rm -rf {} +
chmod +x /opt/khv/bin/*

for loop in /sys/block/loop*/loop; do
	[ ! -e "$loop" ] || await -t 10 "[ ! -e $loop ]"
done
# The sample guest's files were made before this boot.
[ -z "$(find /usr/share/khv -type f -newer /etc/booted)" ]
# This also empties the log, so that no test finds another's lines there.
! dmesg -c | grep -E "${warnings:?}"
