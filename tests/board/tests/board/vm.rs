//! Clusters and their VM guests. What they have in common with bare-metal guests is tested on both
//! kinds, in the other files.

use khv_board_tests::{Board, Kind};
use serde_json::Value;

const MIB: u64 = 1 << 20;

/// Splits the pool's free memory into ranges of 300, 300 and 392 MiB, with guests 15 and 16.
fn fragment_the_pool(board: &Board) {
    for (id, offset) in [(15, 300), (16, 616)] {
        let base = board.layout().pool.start + offset * MIB;
        board.create_probe(id, &format!("--memory-base {base:#x}"), "idle");
    }
}

fn cluster(board: &Board) -> Value {
    board.json("khv cluster list --json")[0].take()
}

#[test]
fn two_vm_guests_with_scattered_memory_and_a_bare_metal_one_verify_disk_and_network() {
    let board = Board::shared();
    fragment_the_pool(&board);
    // More than any free range: guest 2 then lies on both sides of a gap.
    board.sh("khv cluster create vms --memory 500M; khv destroy 15; khv destroy 16");
    assert_eq!(cluster(&board)["ranges"].as_array().unwrap().len(), 2);

    board.sh(
        "ip link add br0 type bridge; ip address add 192.0.2.254/24 dev br0
              ip link set br0 up; socat TCP-LISTEN:7,fork,reuseaddr EXEC:cat >/dev/null 2>&1 &",
    );
    let guests = [(1, Kind::Vm), (2, Kind::Vm), (3, Kind::BareMetal)].map(|(id, kind)| {
        board.sh(&format!("copy-rootfs {id}.img"));
        let guest = board.guest(id).memory("240M").flags(kind.flags());
        let guest = guest.append("root=/dev/vda");
        let guest = guest.daemon(&format!("khv-blk --disk {id}.img"));
        guest.daemon("khv-net --bridge br0").start(&format!(
            "set -e; ip address add 192.0.2.{id}/24 dev eth0; ip link set eth0 up
             fio --name=verify --filename=/data --size=1M --direct=1 --ioengine=libaio --iodepth=8 \
                 --rw=randwrite --bs=16k --verify=crc32c --verify_fatal=1 --minimal >/dev/null
             socat -t 120 - TCP:192.0.2.254:7,retry=100 </data | cmp - /data
             grep -i 'system ram' /proc/iomem"
        ))
    });
    let [one, two, three] = guests.each_ref().map(|guest| guest.finish());
    assert!(one.starts_with("80000000-8effffff"), "{one}");
    assert_eq!(two, one);
    assert_ne!(three, one);
    let extents = board.json("khv show 2 --json")["backing"]["extents"].as_u64();
    assert!(extents > Some(1), "{extents:?}");
    board.assert_no_kernel_warning();
}

#[test]
#[ignore = "a soak"]
fn soak_debians_u_boot_boots_linux_from_khv_blk() {
    let board = Board::builder().packages(&["u-boot-qemu"]).boot();
    let board = board.with_guests(Kind::Vm, "600M");
    let script = board.sh("echo 'echo booted by U-Boot' | base64 -w0");
    board.write(
        "disk/extlinux/extlinux.conf",
        format!(
            "default linux\nlabel linux\n  kernel /Image\n  initrd /initrd.img\n  \
             append earlycon=sbi keep_bootcon printk.devkmsg=on quiet maxcpus=1 khv.run={script}\n"
        ),
    );
    // An MBR with one bootable partition, of 63 MiB, from 1 MiB on.
    let mut table = vec![0; 446];
    table.extend([0x80, 0, 0, 0, 0x83, 0, 0, 0, 0, 8, 0, 0, 0, 0xf8, 1, 0]);
    table.resize(510, 0);
    table.extend([0x55, 0xaa]);
    board.write("boot.img", table);
    board.sh("cp /usr/share/khv/Image /usr/share/khv/initrd.img disk; truncate -s 64M boot.img
         mke2fs -q -t ext2 -b 4096 -E offset=1048576 -d disk boot.img 63M
         khv create 1 --cluster vms --memory 512M --kernel /usr/lib/u-boot/qemu-riscv64_smode/uboot.elf
         khv-blk --guest 1 --disk boot.img &
         khv-console --guest 1 --uart &
         khv start 1
         socat -u UNIX:/run/khv/1/uart - >uart.log &");
    let ended = board.try_sh("khv wait 1 --timeout 120");
    let (uart, log) = (board.sh("cat uart.log"), board.sh("khv logs 1"));
    assert_eq!(ended.status, 0, "{uart}\n{log}");
    assert!(uart.contains("U-Boot 20"), "{uart}");
    assert!(log.contains("booted by U-Boot\n"), "{log}");
}

#[test]
fn a_vm_guest_that_only_computes_takes_no_exit() {
    let board = Board::shared().with_guests(Kind::Vm, "32M");
    // Starting and powering off take exits, and the ticks in between add none.
    let [one_tick, many_ticks] = ["001", "500"].map(|ticks| {
        board.create_probe(1, "", &format!("compute,{ticks}"));
        board.sh("khv start 1; khv wait 1");
        let counts = ["exits", "sbi_calls", "emulations"].map(|name| board.total(1, name));
        board.sh("khv destroy 1");
        counts
    });
    assert!(one_tick[0] > 0);
    assert_eq!(many_ticks, one_tick);
}

#[test]
fn destroying_a_cluster_returns_all_its_memory_zeroed() {
    let board = Board::shared().with_guests(Kind::Vm, "32M");
    board.probe("", "leftovers");
    let vms = cluster(&board);
    assert_eq!(vms["free"], vms["unpromised"]);
    let [free, hypervisor] = ["free", "hypervisor"].map(|name| vms[name].as_u64().unwrap());
    assert_eq!(free + hypervisor, 32 * MIB);

    board.sh("khv cluster destroy vms");
    let memory = board.read_memory(board.layout().pool.start, 32 << 20);
    assert!(memory.iter().all(|&byte| byte == 0));
    assert!(board.sh("khv doctor").contains("1 GiB, with 1 GiB free"));
}

/// Makes guest 2 hold half of a small cluster, and guest 1 one that needs more than the rest.
fn overcommitted(scenarios: &str) -> Board {
    let board = Board::shared().with_guests(Kind::Vm, "32M");
    board.create_probe(2, "", "idle");
    board.create_probe(1, "--memory 24M --min-memory 6M", scenarios);
    board
}

/// Starts guest 1, and waits until it is held up for want of a page.
fn start_until_it_waits(board: &Board) {
    board.sh(
        "waits() { dmesg | grep -c 'guest 1 waits for memory' || true; }
        before=$(waits); khv start 1
        until [ $(waits) -gt $before ]; do khv list | grep -q '^1 .* running'; sleep 0.1; done",
    );
}

#[test]
fn a_guest_that_its_cluster_cannot_back_waits_for_memory_and_can_be_stopped_meanwhile() {
    let board = overcommitted("page-fill,0x80400,4096,7 page-expect,0x80400,4096,7");
    start_until_it_waits(&board);
    board.sh("khv stop --force 1");

    start_until_it_waits(&board);
    board.sh("khv destroy 2; khv wait 1");
    board.assert_no_kernel_warning();
}

#[test]
fn a_daemon_that_writes_to_a_page_with_no_frame_waits_and_loses_no_data() {
    let board = overcommitted("page-read,0x80400,4096 page-expect,0x80400,4096,0x07070707");
    board.sh("head -c 16777216 /dev/zero | tr '\\0' '\\7' >disk.img
        khv-blk --guest 1 --slot 1 --disk disk.img &
        await 'test -e /run/khv/1/1.sock'");
    start_until_it_waits(&board);
    board.sh("khv destroy 2; khv wait 1");
    board.assert_no_kernel_warning();
}

#[test]
fn images_that_fit_a_guests_minimum_are_loaded_whole_in_a_cluster_with_little_to_spare() {
    let board = Board::shared().with_guests(Kind::Vm, "32M");
    // The images touch four chunks of 2 MiB, and the cluster has 7.5 MiB for this guest.
    board.sh("head -c 4400000 /dev/urandom >initrd");
    board.create_probe(2, "--memory 24M", "idle");
    board.create_probe(1, "--memory 24M --min-memory 6M --initrd initrd", "off");
    assert_eq!(board.json("khv show 1 --json")["backing"]["ballooned"], 0);
    board.sh("khv start 1; khv destroy 2; khv wait 1");
}
