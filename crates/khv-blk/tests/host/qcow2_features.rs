//! What a qcow2 image allocates, when it flushes, and what runs beside what.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use khv_blk::{Config, Disk, Format};
use khv_rig::{Options, wait_until};
use nix::libc;

use crate::driver::*;
use crate::gate::Gate;
use crate::site::{Kind, MIB, Site, daemon, noise};
use crate::storage::LoopDevice;

/// A cluster of 64 KiB, in sectors.
const CLUSTER: u64 = 128;

fn two_queues(site: &Site) -> Driver {
    Driver::with(
        &site.socket,
        Options {
            queues: 2,
            ..options()
        },
    )
}

#[test]
fn zeros_that_are_written_where_the_image_reads_as_zeros_allocate_nothing() {
    for kind in Kind::all().filter(|kind| kind.is_qcow2()) {
        for options in ["", "-o compat=0.10", "-o extended_l2=on -b hole -F raw"] {
            let site = Site::bare(kind);
            site.run(&format!(
                "truncate -s 2M hole; qemu-img create -f qcow2 {options} disk.img 4M; cp disk.img before"
            ));
            let (mut daemon, mut driver) = site.serve(&[]);
            for (sector, sectors) in [(0, 1), (100, 300), (2048, 4096)] {
                assert_eq!(driver.write(sector, &vec![0; sectors as usize * 512]), OK);
                assert_eq!(driver.command(&range(WRITE_ZEROES, sector, sectors, 0)), OK);
            }
            assert!(daemon.terminate().success());
            site.run("cmp disk.img before");
        }
    }
}

#[test]
fn a_stream_of_first_writes_takes_few_flushes_and_an_idle_image_is_left_clean() {
    const WRITES: u64 = 2000;
    let site = Site::empty(Kind::Qcow2Mmap, 4096 * MIB);
    let (mut daemon, gate) = Gate::start(&site, &mut site.command(&[]), libc::SYS_fdatasync);
    let flushes = AtomicUsize::new(0);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while let Some(call) = gate.next_until_exit() {
                flushes.fetch_add(1, Relaxed);
                gate.allow(call);
            }
        });
        let mut driver = Driver::start(&site.socket);
        (0..WRITES).for_each(|cluster| assert_eq!(driver.write(cluster * CLUSTER, &[7; 512]), OK));
        let flushes = flushes.load(Relaxed) as u64;
        assert!(flushes < WRITES / 10, "{flushes} flushes");
        let header = std::fs::File::open(&site.image).unwrap();
        wait_until("the dirty flag to be cleared", || {
            let mut features = [0];
            std::os::unix::fs::FileExt::read_exact_at(&header, &mut features, 79).unwrap();
            features == [0]
        });
        site.run("qemu-img check -U disk.img");
        // The rest are the header and the tables.
        assert!(site.image.metadata().unwrap().len() <= (WRITES + 8) << 16);
        assert!(daemon.terminate().success());
    });
}

#[test]
fn reads_and_overwrites_on_any_queue_pass_an_allocation_that_has_stalled() {
    for kind in [Kind::Qcow2, Kind::Qcow2Direct] {
        let site = Site::empty(kind, MIB);
        site.run("qemu-io -c 'write -P 7 0 64k' disk.img");
        let mut command = site.command(&["--queues", "2"]);
        let (_daemon, gate) = Gate::start(&site, &mut command, libc::SYS_fdatasync);
        let mut driver = two_queues(&site);
        let first = driver.post_write(CLUSTER, &[1; 4096]);
        driver.kick();
        let stalled = gate.next();
        for queue in 0..2 {
            driver.queue = queue;
            assert_eq!(driver.write(8, &[8; 4096]), OK);
            driver.assert_holds(0, &[[7; 4096], [8; 4096]].concat());
        }
        gate.allow(stalled);
        driver.expect([first], OK);
    }
}

#[test]
fn a_write_that_a_discard_overtakes_lands_in_no_other_cluster() {
    let site = Site::empty(Kind::Qcow2, MIB);
    site.run("qemu-io -c 'write -P 7 0 64k' disk.img");
    let mut command = site.command(&["--queues", "2", "--engine", "sync"]);
    let (mut daemon, gate) = Gate::start(&site, &mut command, libc::SYS_pwritev);
    let mut driver = two_queues(&site);
    let overtaken = driver.post_write(8, &[1; 4096]);
    driver.kick();
    let stalled = gate.next();
    std::thread::scope(|scope| {
        scope.spawn(|| std::iter::from_fn(|| gate.next_until_exit()).for_each(|it| gate.allow(it)));
        driver.queue = 1;
        assert_eq!(driver.command(&range(DISCARD, 0, CLUSTER as u32, 0)), OK);
        assert_eq!(driver.write(CLUSTER, &[2; 8192]), OK);
        gate.allow(stalled);
        driver.expect([overtaken], OK);
        let found = driver.read(CLUSTER, 8192);
        assert!(daemon.terminate().success());
        assert_same(&found.unwrap(), &[2; 8192]);
    });
    assert!(!site.has_leaks());
}

#[test]
fn first_writes_to_the_same_clusters_from_two_queues_at_once_all_stay() {
    for (kind, options) in [
        (Kind::Qcow2, "cluster_size=64k"),
        (Kind::Qcow2Direct, "extended_l2=on"),
        (Kind::Qcow2Mmap, "extended_l2=on,data_file=data.img"),
    ] {
        let (site, mut bytes) = (Site::bare(kind), noise(1, 256 << 10));
        std::fs::write(site.path("base.img"), &bytes).unwrap();
        site.run(&format!(
            "qemu-img create -f qcow2 -o {options} -b base.img -F raw disk.img 512K"
        ));
        bytes.resize(512 << 10, 0);
        let mut daemon = site.start(&["--queues", "2"]);
        let mut driver = two_queues(&site);
        for cluster in 0..8 {
            let mut post = |nth: u64| {
                let (sector, data) = (cluster * CLUSTER + nth * 3, noise(nth, 1024));
                bytes[sector as usize * 512..][..1024].copy_from_slice(&data);
                driver.queue = nth as usize % 2;
                driver.post_write(sector, &data)
            };
            let writes: Vec<_> = (0..40).map(&mut post).collect();
            driver.kick();
            driver.expect(writes, OK);
        }
        assert!(daemon.terminate().success());
        assert_same(&site.contents(), &bytes);
    }
}

#[test]
fn the_space_of_a_discard_is_used_again_and_holds_nothing_of_the_old_data() {
    for kind in Kind::all().filter(|kind| kind.is_qcow2()) {
        let site = Site::empty(kind, 4 * MIB);
        site.run("qemu-io -c 'write -P 7 0 1M' disk.img");
        let len = site.image.metadata().unwrap().len();
        let (_daemon, mut driver) = site.serve(&[]);
        for cluster in 2..6 {
            assert_eq!(
                driver.command(&range(DISCARD, cluster * CLUSTER, CLUSTER as u32, 0)),
                OK
            );
            assert_eq!(driver.write((30 + cluster) * CLUSTER, &[1; 512]), OK);
            driver.assert_holds((30 + cluster) * CLUSTER + 1, &[0; 127 * 512]);
        }
        assert_eq!(site.image.metadata().unwrap().len(), len);
    }
}

#[test]
fn new_clusters_on_a_block_device_show_nothing_of_what_it_held() {
    let (site, device) = (Site::bare(Kind::Uring), LoopDevice::new("4M", "4M", 4096));
    std::fs::write(&device.0, noise(1, 4 << 20)).unwrap();
    let path = device.0.display();
    site.run(&format!("qemu-img create -f qcow2 {path} 64M"));
    let mut command = daemon(&device.0, &site.socket);
    let mut daemon = site.spawn(command.args(["--format", "qcow2", "--direct"]));
    let mut driver = Driver::start(&site.socket);
    // The device has no room for the batch that the daemon comes to want.
    for cluster in 0..50 {
        assert_eq!(driver.write(cluster * CLUSTER, &[7; 512]), OK);
        driver.assert_holds(cluster * CLUSTER + 1, &[0; 127 * 512]);
    }
    assert!(daemon.terminate().success());
    site.run(&format!("qemu-img check -f qcow2 {path}"));
}

#[test]
fn a_disk_tells_which_of_its_ranges_hold_data() {
    let site = Site::bare(Kind::Qcow2);
    site.run(
        "truncate -s 2M base.img; qemu-io -f raw -c 'write 64k 128k' base.img
         qemu-img create -f qcow2 -b base.img -F raw disk.img 4M
         qemu-io -c 'write -z 64k 64k' -c 'write 3M 4k' disk.img",
    );
    let in_kib = |name, format| {
        let mut config = Config::default();
        (config.format, config.backing) = (Some(format), vec![site.path("base.img")]);
        let ranges = Disk::open(site.path(name), &config).unwrap().data_ranges();
        Vec::from_iter(
            ranges
                .unwrap()
                .iter()
                .map(|it| (it.start >> 10, it.end >> 10)),
        )
    };
    assert_eq!(in_kib("base.img", Format::Raw), [(64, 192)]);
    assert_eq!(
        in_kib("disk.img", Format::Qcow2),
        [(128, 192), (3072, 3136)]
    );
}
