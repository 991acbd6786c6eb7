#!/bin/sh
# What every contender runs. A line "run NAME VALUE..." follows each pair of marks.
# The driver puts the scale, the disks and the root's address before this text.
# shellcheck disable=SC2154
set -e
wanted() {
	case " $parts " in *" $1 "*) ;; *) return 1 ;; esac
}

if wanted switch; then
	# shellcheck disable=SC2086
	$policy khv-work hackbench "$runs" command hackbench $hackbench
	$policy khv-work ring "$runs" ring "$laps"
fi
if wanted compute; then
	khv-work cpu 3 cpu "$steps"
	khv-work memory 3 memory "$mebibytes"
fi
if wanted read; then
	khv-work read 3 read "$reads" "$ram_disk"
fi
if wanted single; then
	disk=$ram_disk queue=/sys/block/${ram_disk#/dev/}/queue
	[ -z "$nvme" ] || disk=/dev/nvme0n1 queue=/sys/block/nvme0c0n1/queue
	until [ -b "$disk" ]; do sleep 0.1; done
	[ -z "$scheduler" ] || echo "$scheduler" >"$queue/scheduler"
	khv-work read 500 single "$disk"
fi
# They are too long for the log, so the root takes them from the disk.
if wanted symbols; then
	cat /proc/kallsyms >"$ram_disk"
fi

# fio NAME FILE REQUESTS: in its terse lines, fields 8 and 49 are the rates of reads and of writes.
disk() {
	for pattern in read write randread randwrite; do
		echo "[$pattern]
			stonewall
			rw=$pattern
			exec_prerun=khv-work mark
			exec_postrun=khv-work mark"
	done | fio --minimal --thread --filename="$2" --direct=1 --ioengine=libaio --bs=4k --iodepth=8 \
		--size=32m --io_size=$(($3 * 4096)) - |
		awk -F';' -v name="$1" '$1 == 3 { print "run fio-" name "-" $3, $8 + $49 }'
}
cd /tmp
if wanted fio; then
	disk ram "$ram_disk" "$requests"
	disk throttled "$slow_disk" $((requests / 8))
fi

if [ -e /sys/class/net/eth0 ] && [ "$root" != 127.0.0.1 ]; then
	ip address add 192.0.2.2/24 dev eth0
	ip link set eth0 up
fi
if wanted iperf3; then
	for way in send receive; do
		khv-work mark
		iperf3 --client "$root" --time "$seconds" --format M "$([ $way = send ] && echo -4 || echo -R)" >log
		khv-work mark
		awk -v way=$way '/receiver/ { split($3, span, "-"); print "run iperf3-" way, $7, $7 * span[2] }' log
	done
fi

latency() {
	khv-work mark
	cyclictest --quiet --mlockall --priority=90 --interval=1000 --loops="$loops" >log 2>/dev/null
	khv-work mark
	sed -n "s/.*Avg: *\([0-9]*\) Max: *\([0-9]*\).*/run cyclictest-$1 \1 \2/p" log
}
if wanted cyclictest; then
	latency idle
	# The root runs hackbench for as long as this connection is open, and says when it has begun.
	mkfifo loaded
	socat -u "TCP:$root:7000" OPEN:loaded &
	exec 3<loaded
	read -r _ <&3
	latency loaded
	kill $!
fi
