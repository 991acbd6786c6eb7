# shellcheck shell=sh
# Undoes what a test did to the shared board, which has $harts harts. Fails if a reboot is needed.
kill -KILL -1 2>/dev/null
set -e
cd /

if [ -e /dev/khv ]; then
	for guest in $(khv list | awk '$1 ~ /^[0-9]+$/ { print $1 }'); do
		khv destroy "$guest"
	done
	for cluster in $(khv cluster list 2>/dev/null | awk 'NR > 1 { print $1 }'); do
		khv cluster destroy "$cluster"
	done
	[ "$(nproc)" = "${harts:?}" ] || khv harts --pool 0
fi
[ "$(nproc)" = "${harts:?}" ]

awk '$2 ~ "^/(mnt|work|tmp/|run/)" { print $2 }' /proc/mounts | sort -r | xargs -r umount -d
for link in /sys/class/net/*; do
	case $link in
	*/lo) ;;
	*) [ ! -d "$link" ] || ip link delete "${link##*/}" ;;
	esac
done
find /work /tmp /run /dev/shm -mindepth 1 -maxdepth 1 -exec rm -rf {} +
# The sample guest's files were made before this boot.
[ -z "$(find /usr/share/khv -type f -newer /etc/booted)" ]
