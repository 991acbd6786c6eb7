#!/bin/sh
# Runs work.sh as one contender, and prints its output. The driver puts the settings before this
# text, and has left work.sh in $folder, a new one. The root keeps one hart, or none beside native's.
# shellcheck disable=SC2154
set -e
share=/usr/share/khv
mkdir -p ram mnt
mount -t tmpfs -o size=100% ram ram
dd if=/dev/zero of=ram/disk bs=1M count="$disk_size" 2>/dev/null
jobs=''
finish() {
	# shellcheck disable=SC2086
	kill $jobs 2>/dev/null || true
	for id in $(seq "$guests"); do khv destroy "$id" 2>/dev/null || true; done
	khv cluster destroy paper 2>/dev/null || true
	khv harts --pool 0 >/dev/null
	ip link delete paper0 2>/dev/null || true
	umount -l ram
	rm -rf "$folder"
}
trap finish EXIT

keep_harts() {
	khv harts --pool $(($(nproc) - $1)) >/dev/null
	cpus=$(awk '/^processor/ { print $3 }' /proc/cpuinfo)
	first=$(echo "$cpus" | head -n 1)
}
serve() {
	taskset -c "$first" iperf3 --server --bind "$1" >/dev/null 2>&1 &
	jobs="$jobs $!"
	echo 'while echo; do hackbench -g 1 -l 50 >/dev/null; done' >load.sh
	taskset -c "$first" socat "TCP-LISTEN:7000,bind=$1,reuseaddr" 'EXEC:sh load.sh' >/dev/null 2>&1 &
	jobs="$jobs $!"
}

if [ "$contender" = native ]; then
	keep_harts "$harts"
	[ -z "$nvme" ] || modprobe nvme
	serve 127.0.0.1
	root=127.0.0.1 ram_disk=$PWD/ram/disk slow_disk=$slow_disk taskset -c "$(echo "$cpus" | paste -sd,)" sh work.sh
	exit
fi

cp $share/rootfs.img root.img
mount -o loop root.img mnt
cp "$(command -v khv-work)" mnt/usr/bin
{ echo '#!/bin/sh'; echo 'root=192.0.2.1 ram_disk=/dev/vdb slow_disk=/dev/vdc'; cat work.sh; } >mnt/work
chmod +x mnt/work
umount mnt
/usr/sbin/ip tuntap add paper0 mode tap vnet_hdr
ip address add 192.0.2.1/24 dev paper0
ip link set paper0 up
append='quiet root=/dev/vda ro khv.exec=/work'

if [ "$contender" = KVM ]; then
	keep_harts $((harts + 1))
	serve 192.0.2.1
	modprobe -a kvm vhost_net
	[ "$khv_poll" != off ] || echo 0 >/sys/module/kvm/parameters/halt_poll_ns
	accel=kvm machine=virt bus=device
	# With a guest interrupt file, an MSI reaches the guest with no exit. Each queue has an ioeventfd.
	[ "$interrupts" != imsic ] || accel=kvm,riscv-aia=hwaccel machine=virt,aia=aplic-imsic bus=pci,romfile=
	# Its memory is there from the start, in huge pages. Its I/O has the hart that KHV's daemons have.
	echo always >/sys/kernel/mm/transparent_hugepage/enabled
	drive=if=none,format=raw,aio=native,cache.direct=on
	taskset -c "$first" qemu-system-riscv64 -accel $accel -M $machine -smp "$harts" -m "$memory" -mem-prealloc \
		-name kvm,debug-threads=on -nodefaults -display none -no-reboot -serial file:kvm.log \
		-kernel $share/Image -initrd $share/initrd.img \
		-append "console=ttyS0 panic=-1 printk.devkmsg=on swiotlb=noforce $append" \
		-global virtio-mmio.force-legacy=off -object "iothread,id=io$kvm_poll" \
		-drive if=none,format=raw,id=root,file=root.img -device virtio-blk-$bus,drive=root \
		-drive "$drive,id=ram,file=ram/disk" -device virtio-blk-$bus,drive=ram,iothread=io \
		-drive "$drive,id=slow,file=$slow_disk" -device virtio-blk-$bus,drive=slow,iothread=io \
		-netdev tap,id=net,ifname=paper0,script=no,downscript=no,vhost=on -device virtio-net-$bus,netdev=net &
	qemu=$!
	index=0
	for cpu in $(echo "$cpus" | tail -n +2); do
		until thread=$(grep -l "CPU $index/KVM" /proc/$qemu/task/*/comm); do kill -0 $qemu; sleep 0.1; done
		taskset -cp "$cpu" "$(basename "${thread%/comm}")" >/dev/null
		index=$((index + 1))
	done
	wait $qemu
	cat kvm.log
	exit
fi

keep_harts 1
serve 192.0.2.1
flags=${nvme:+--device $nvme}
if [ "$contender" = VM ]; then
	khv cluster create paper --memory "$((${memory%M} + 32))M" >/dev/null
	flags="$flags --cluster paper"
elif [ "$interrupts" = imsic ]; then
	# Its interrupt files are those of its harts, so it has to keep them: all but the root's.
	own=$(awk '/^hart[[:space:]]*:/ { print $3 }' /proc/cpuinfo)
	flags="$flags --hart-ids $(seq 0 "$harts" | grep -vx "$own" | paste -sd,)"
fi
[ "$interrupts" != imsic ] || flags="$flags --interrupts imsic --transport pci"
# The others are idle, each with a disk of its own.
for id in $(seq 2 "$guests"); do
	khv create "$id" --memory 16M --kernel $share/tests/probe >/dev/null
	truncate -s 1M "ram/$id"
	khv-blk --guest "$id" --disk "ram/$id" 2>/dev/null &
	khv start "$id"
done
# shellcheck disable=SC2086
khv create 1 --harts "$harts" --memory "$memory" $flags --kernel $share/Image --initrd $share/initrd.img \
	--append "$append" >/dev/null
khv-blk --guest 1 --slot 0 --disk root.img &
khv-blk --guest 1 --slot 1 --disk ram/disk --poll "$khv_poll" ${priority:+--rt-priority "$priority"} &
khv-blk --guest 1 --slot 2 --disk "$slow_disk" --direct &
khv-net --guest 1 --slot 3 --tap paper0 &
khv start 1
khv wait 1
khv logs 1
case $parts in *symbols*) tr -d '\0' <ram/disk >/tmp/guest-symbols ;; esac
