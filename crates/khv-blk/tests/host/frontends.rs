//! What QEMU's own habits and its default command lines need.

use std::process::Command;

use khv_rig::{Guest, Process, Qemu};

use crate::driver::*;
use crate::site::{Kind, MIB, Site, assert_mentions};

const DRIVER: &str = "/sys/bus/virtio/drivers/virtio_blk";
const SYNCED_WRITE: &str = "dd if=/dev/zero of=/dev/vda bs=4k count=1 conv=fsync 2>/dev/null; cat /sys/block/vda/queue/write_cache";

fn machine(socket: &std::path::Path) -> Qemu {
    Qemu::new()
        .vhost_user("disk", socket)
        .device("vhost-user-blk-pci,chardev=disk")
}

fn storage_daemon(site: &Site, writable: bool) -> Process {
    let [read_only, writable] = if writable {
        ["off", "on"]
    } else {
        ["on", "off"]
    };
    let mut command = Command::new("qemu-storage-daemon");
    command.current_dir(&site.folder).args([
        "--blockdev",
        &format!("file,node-name=disk,filename=disk.img,read-only={read_only}"),
        "--export",
        &format!(
            "vhost-user-blk,id=disk,node-name=disk,writable={writable},addr.type=unix,addr.path={}",
            site.socket.display()
        ),
    ]);
    site.spawn(&mut command)
}

#[track_caller]
fn assert_written_through(site: &Site, guest: &mut Guest) {
    assert_eq!(guest.run(SYNCED_WRITE), "write through\n");
    assert_eq!(site.stat("write_cache"), false);
}

#[test]
fn linux_keeps_write_through_over_a_reset_a_restart_and_a_migration() {
    let site = Site::empty(Kind::Sync, MIB);
    let mut daemon = site.start(&[]);
    let mut guest = machine(&site.socket).boot();
    assert_eq!(guest.run(SYNCED_WRITE), "write back\n");
    guest.run(&format!(
        "echo 'write through' >/sys/block/vda/cache_type
         echo virtio0 >{DRIVER}/unbind; echo virtio0 >{DRIVER}/bind"
    ));
    daemon.terminate();
    daemon = site.start(&[]);
    assert_written_through(&site, &mut guest);

    guest.run(&format!("echo virtio0 >{DRIVER}/unbind"));
    daemon.kill();
    let _source = site.start(&[]);
    guest.run(&format!("echo virtio0 >{DRIVER}/bind"));
    assert_written_through(&site, &mut guest);

    let there = Site::bare(Kind::Sync);
    let _target = there.spawn(&mut site.command_at(&there.socket, &["--migratable"]));
    guest = guest.migrate(&machine(&there.socket));
    assert_written_through(&there, &mut guest);
}

#[test]
fn linux_goes_on_when_its_disks_are_taken_over_from_qemu_storage_daemon() {
    let [running, read_only, unbound] = [(); 3].map(|()| Site::holding(Kind::Sync, &[b'a'; 8192]));
    let sites = [(&running, true), (&read_only, false), (&unbound, true)];
    let mut daemons = sites.map(|(site, writable)| storage_daemon(site, writable));
    let mut guest = machine(&running.socket)
        .vhost_user("b", &read_only.socket)
        .device("vhost-user-blk-pci,chardev=b")
        .vhost_user("c", &unbound.socket)
        .device("vhost-user-blk-pci,chardev=c")
        .boot();
    guest.run(&format!("echo virtio2 >{DRIVER}/unbind"));
    for (daemon, (site, writable)) in daemons.iter_mut().zip(sites) {
        daemon.terminate();
        *daemon = site.start(if writable { &[] } else { &["--read-only"] });
    }

    assert_written_through(&running, &mut guest);
    let read = "dd if=/dev/vdb count=1 iflag=direct 2>/dev/null | head -c 3";
    assert_eq!(guest.run(read), "aaa");
    guest.run(&format!("echo virtio2 >{DRIVER}/bind"));
    let write = SYNCED_WRITE.replace("vda", "vdc");
    assert_eq!(guest.run(&write), "write through\n");
    assert_eq!(unbound.stat("write_cache"), false);
}

#[test]
fn a_migrations_target_offers_every_feature_that_linux_takes_from_qemu_storage_daemon() {
    for flags in [&["--migratable"][..], &["--migratable", "--read-only"]] {
        let site = Site::empty(Kind::Sync, MIB);
        let mut theirs = storage_daemon(&site, flags.len() == 1);
        let accepted = Driver::start(&site.socket).frontend.features;
        theirs.terminate();
        let (_ours, driver) = site.serve(flags);
        assert_eq!(accepted & !driver.frontend.offered, 0);
    }
}

#[test]
fn two_disks_of_one_name_get_two_serials_which_outlast_their_daemons() {
    let sites = [(); 2].map(|()| Site::empty(Kind::Sync, MIB));
    let mut daemons = sites.each_ref().map(|site| site.start(&[]));
    let mut guest = machine(&sites[0].socket)
        .vhost_user("b", &sites[1].socket)
        .device("vhost-user-blk-pci,chardev=b")
        .boot();
    let serial = |guest: &mut Guest, disk| guest.run(&format!("cat /sys/block/vd{disk}/serial"));
    assert_eq!(serial(&mut guest, 'b'), "disk.img-1");
    assert_eq!(serial(&mut guest, 'a'), "disk.img");

    daemons.iter_mut().for_each(Process::kill);
    let _second = sites[1].start(&[]);
    assert_eq!(serial(&mut guest, 'b'), "disk.img-1");
    let _first = sites[0].start(&[]);
    assert_eq!(serial(&mut guest, 'a'), "disk.img");
}

#[test]
fn disks_of_one_name_keep_it_in_separate_guests() {
    let sites = [(); 2].map(|()| Site::empty(Kind::Sync, MIB));
    for (_daemon, driver) in &mut sites.each_ref().map(|site| site.serve(&[])) {
        let serial = driver.request(&header(GET_ID, 0), 20).1;
        assert!(serial.starts_with(b"disk.img\0"), "{serial:?}");
    }
}

#[test]
fn qemus_default_of_a_queue_for_each_cpu_is_served() {
    let site = Site::empty(Kind::Uring, MIB);
    let _daemon = site.start(&[]);
    let mut guest = machine(&site.socket).cpus(3).boot();
    let script = "ls /sys/block/vda/mq | wc -l
        for cpu in 0 1 2; do
            echo $cpu | taskset -c $cpu dd of=/dev/vda bs=512 seek=$cpu conv=sync,fsync 2>/dev/null
        done";
    assert_eq!(guest.run(script), "3\n");
    assert_eq!([0, 512, 1024].map(|at| site.contents()[at]), *b"012");
}

#[test]
fn a_qemu_that_wants_more_queues_than_were_allowed_is_named_in_the_log_with_the_remedy() {
    let site = Site::empty(Kind::Sync, MIB);
    let mut daemon = site.start(&["--queues", "1"]);
    let qemu = site.try_run(&format!(
        "timeout 60 qemu-system-x86_64 -nodefaults -display none -accel tcg -S -smp 2 \
         -chardev socket,id=disk,path={} -device vhost-user-blk-pci,chardev=disk",
        site.socket.display()
    ));
    assert_eq!(qemu.status.code(), Some(1), "{qemu:?}");
    daemon.wait_for_output("the number of queues is 1");
    assert_mentions(&daemon.output(), &["--queues", "num-queues=1"]);
}
