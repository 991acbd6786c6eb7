//! Real QEMU, running real Linux.

use std::path::Path;

use khv_client::control;
use khv_rig::{Guest, Process, Qemu, wait_until};

use crate::site::{Kind, MIB, Site};

const QUEUES: [&str; 4] = ["--queues", "2", "--lock-timeout", "1min"];

/// Each pass writes its own number, so that a lost write cannot pass for the one before it.
const VERIFIED_WRITES: &str = "
    passes() {
        pass=0
        until [ -e /tmp/stop ]; do
            pass=$((pass + 1))
            fio --name=verify --filename=/dev/vda --direct=1 --ioengine=libaio --iodepth=32 \
                --rw=randwrite --size=16m --verify=pattern --verify_pattern=$(printf 0x%08x $pass)%o \
                --verify_backlog=512 --verify_fatal=1 --verify_state_save=0 >/tmp/fio 2>&1 || return
        done
    }
    { passes && echo good || cat /tmp/fio; } >/tmp/outcome &";

fn machine(socket: &Path) -> Qemu {
    Qemu::new()
        .vhost_user("disk", socket)
        .device("vhost-user-blk-pci,chardev=disk,num-queues=2")
}

fn wait_for_writes(socket: &Path, count: u64) {
    let writes = || {
        control::stats(socket).unwrap().device["writes"]
            .as_u64()
            .unwrap()
    };
    wait_until("the guest to write", || writes() >= count);
}

fn assert_writes_were_good(guest: &mut Guest) {
    let script = "touch /tmp/stop; until [ -s /tmp/outcome ]; do sleep 0.1; done; cat /tmp/outcome";
    assert_eq!(guest.run(script), "good\n");
    assert_eq!(
        guest.run("dmesg | grep -iE 'I/O error|not a head' || true"),
        ""
    );
}

#[test]
fn linux_boots_with_its_root_on_the_disk_and_sees_what_the_host_set() {
    let site = Site::empty(Kind::Uring, 64 * MIB);
    site.run("PATH=$PATH:/usr/sbin; mke2fs -q -t ext4 disk.img");
    let _daemon = site.start(&["--queues", "2", "--serial", "system"]);
    let mut installer = machine(&site.socket).boot();
    installer.run("mount /dev/vda /mnt; cp -a /bin /init /mnt; umount /mnt");
    installer.power_off();

    let switch_root = "/bin/busybox --install -s /bin; mkdir -p /dev /mnt; mount -t devtmpfs dev /dev; \
                       for m in /modules/*; do insmod $m; done; mount -t ext4 /dev/vda /mnt; exec switch_root /mnt /init";
    let append =
        format!("console=ttyS0 quiet panic=-1 rdinit=/bin/busybox -- sh -c \"{switch_root}\"");
    let mut guest = machine(&site.socket).args(["-append", &append]).boot();
    assert_eq!(
        guest.run("awk '$2 == \"/\" { print $1 }' /proc/mounts"),
        "/dev/vda\n"
    );
    assert_eq!(
        guest.run("cd /sys/block/vda; cat cache_type serial"),
        "write back\nsystem"
    );

    site.set("size", "128M").unwrap();
    guest.run("until grep -qx 262144 /sys/block/vda/size; do sleep 0.1; done");
    guest.run(
        "fstrim /; echo 'write through' >/sys/block/vda/cache_type; echo hello >/greeting; sync",
    );
    assert_eq!(site.stat("write_cache"), false);
    assert_ne!(site.stat("discards"), 0);
    guest.power_off();
    site.run("PATH=$PATH:/usr/sbin; e2fsck -fy disk.img || [ $? = 1 ]; debugfs -R 'cat greeting' disk.img | grep -x hello");
}

fn survives_kills(rounds: usize) {
    let site = Site::empty(Kind::UringDirect, 16 * MIB);
    let mut daemon = site.start(&QUEUES);
    let mut guest = machine(&site.socket).program("fio").boot();
    guest.run(VERIFIED_WRITES);
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..rounds {
        wait_for_writes(&site.socket, random.u64(40..400));
        daemon.kill();
        daemon = site.start(&QUEUES);
    }
    wait_for_writes(&site.socket, 1);
    assert_writes_were_good(&mut guest);
}

#[test]
fn verified_writes_survive_10_kills_of_the_daemon() {
    survives_kills(10);
}

#[test]
#[ignore = "a soak"]
fn soak_verified_writes_under_qemu_survive_200_kills_of_the_daemon() {
    survives_kills(200);
}

#[test]
fn a_guest_migrates_there_and_back_under_verified_writes() {
    let site = Site::empty(Kind::Qcow2, 16 * MIB);
    let _source = site.start(&QUEUES);
    let socket = site.socket.with_extension("target");
    let mut target = Process::spawn(site.command_at(&socket, &QUEUES).arg("--migratable"));
    target.wait_for_socket(&socket);
    let mut guest = machine(&site.socket).program("fio").boot();
    guest.run(VERIFIED_WRITES);
    wait_for_writes(&site.socket, 100);

    guest = guest.migrate(&machine(&socket).program("fio"));
    wait_for_writes(&socket, 100);
    let before = site.stat("writes").as_u64().unwrap();
    guest = guest.migrate(&machine(&site.socket).program("fio"));
    wait_for_writes(&site.socket, before + 100);
    assert_writes_were_good(&mut guest);
}
