//! Storage that is failing, shrinking or has large sectors.

use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use khv_rig::{Options, sh};
use nix::libc;
use nix::unistd::geteuid;

use crate::driver::*;
use crate::gate::Gate;
use crate::site::{Kind, MIB, Site, assert_mentions, daemon, failing, noise};

/// A loop device on a file in a tmpfs of its own. This needs root, or `sudo` without a password.
pub struct LoopDevice(pub PathBuf);

fn as_root(script: &str) -> String {
    let sudo = if geteuid().is_root() { "" } else { "sudo -n" };
    sh(&format!("{sudo} unshare --mount sh -ec '{script}'"))
}

impl LoopDevice {
    pub fn new(size: &str, room: &str, sector_size: u32) -> Self {
        let user = geteuid().as_raw();
        let path = as_root(&format!(
            "mount -t tmpfs -o size={room} tmpfs /tmp
             truncate -s {size} /tmp/loop.img
             device=$(losetup --find --show --sector-size {sector_size} /tmp/loop.img)
             chown {user} $device
             echo $device"
        ));
        Self(path.trim().into())
    }
}

impl Drop for LoopDevice {
    fn drop(&mut self) {
        as_root(&format!(
            "chown 0 {0}; losetup --detach {0}",
            self.0.display()
        ));
    }
}

#[test]
fn what_is_cut_off_a_running_image_gives_ioerr() {
    let bytes = noise(1, MIB as usize);
    for kind in Kind::RAW {
        let site = Site::holding(kind, &bytes);
        let (_daemon, mut driver) = site.serve(&[]);
        driver.assert_holds(0, &bytes);
        site.run("truncate -s 512K disk.img");
        assert_eq!(driver.read(1536, 4096), Err(IOERR));
        assert_eq!(driver.read(1020, 4096), Err(IOERR));
        driver.assert_holds(0, &bytes[..512 << 10]);
    }
}

#[test]
fn nothing_makes_what_was_cut_off_read_as_zeros() {
    // Within a sector, within a page, and between two.
    for cut in [(600 << 10) + 4000, (600 << 10) + 512, 600 << 10] {
        for kind in Kind::RAW {
            let bytes = noise(1, MIB as usize);
            let site = Site::holding(kind, &bytes);
            let (_daemon, mut driver) = site.serve(&[]);
            driver.assert_holds(0, &bytes);
            site.run(&format!("truncate -s {cut} disk.img"));
            assert_eq!(driver.read(cut / 512, 512), Err(IOERR));
            for sector in [2047, 1536, cut / 512] {
                assert_eq!(driver.write(sector, &[7; 512]), IOERR);
                assert_eq!(driver.command(&range(WRITE_ZEROES, sector, 1, 0)), IOERR);
            }
            assert_mentions(&site.set("size", "2M").unwrap_err(), &["cut off"]);
            assert_eq!(site.image.metadata().unwrap().len(), cut);

            site.run("truncate -s 1M disk.img");
            assert_eq!(driver.read(1536, 4096), Err(IOERR));
            driver.assert_holds(0, &bytes[..cut as usize / 512 * 512]);
        }
    }
}

#[test]
fn no_write_extends_an_image_that_has_been_cut_off() {
    for kind in Kind::all() {
        let site = Site::empty(kind, 8 * MIB);
        let (mut daemon, mut driver) = site.serve(&[]);
        assert_eq!(driver.write(0, &noise(1, 2 << 20)), OK);
        assert_eq!(driver.flush(), OK);
        site.run("truncate -s 1M disk.img");
        assert_eq!(driver.write(16376, &[7; 4096]), IOERR);
        assert_eq!(driver.read(3072, 4096), Err(IOERR));
        daemon.terminate();
        assert_eq!(site.image.metadata().unwrap().len(), MIB);
        std::fs::remove_file(&site.image).unwrap();
    }
}

#[test]
fn a_slow_write_that_lands_after_a_cut_leaves_no_zeros_to_read() {
    let site = Site::holding(Kind::Uring, &[1; 4 << 20]);
    let (_daemon, gate) = Gate::start(&site, &mut site.command(&[]), libc::SYS_pwritev);
    let mut driver = Driver::start(&site.socket);
    let write = driver.post_write(6144, &[7; 4096]);
    driver.kick();
    let stalled = gate.next();
    site.run("truncate -s 1M disk.img");
    gate.allow(stalled);
    driver.expect([write], IOERR);
    assert_eq!(driver.read(4096, 4096), Err(IOERR));
    driver.assert_holds(0, &[1; 4096]);
}

#[test]
fn every_kind_of_change_moves_the_images_time() {
    for kind in Kind::all() {
        let site = Site::holding(kind, &noise(1, MIB as usize));
        let (_daemon, mut driver) = site.serve(&[]);
        let write = [header(OUT, 8), vec![7; 64 << 10]].concat();
        for request in [&write, &write, &write, &range(DISCARD, 0, 256, 0)] {
            site.run("touch -d @1000 disk.img");
            assert_eq!(driver.command(request), OK);
            assert!(site.image.metadata().unwrap().mtime() > 1000);
            assert_eq!(driver.flush(), OK);
        }
    }
}

#[test]
fn reading_another_users_sparse_image_in_memory_allocates_nothing() {
    let site = Site::holding(Kind::Mmap, &[7; 68 << 10]);
    site.run("truncate -s 4M disk.img; chmod 644 disk.img");
    as_root(&format!("chown 65534 {}", site.image.display()));
    let (before, bytes) = (site.image.metadata().unwrap().blocks(), site.contents());
    let (_daemon, mut driver) = site.serve(&["--read-only"]);
    for (index, chunk) in bytes.chunks(32 << 10).enumerate() {
        driver.assert_holds(index as u64 * 64, chunk);
    }
    assert_eq!(site.image.metadata().unwrap().blocks(), before);
}

#[test]
fn a_block_device_gets_a_discard_of_the_whole_blocks_in_the_range() {
    let device = LoopDevice::new("1M", "1M", 4096);
    let name = device.0.file_name().unwrap().display();
    let sectors_discarded = || {
        let figures = std::fs::read_to_string(format!("/sys/block/{name}/stat")).unwrap();
        figures
            .split_whitespace()
            .nth(13)
            .unwrap()
            .parse::<u64>()
            .unwrap()
    };
    for flags in [&["--engine", "sync"][..], &[], &["--direct"]] {
        let site = Site::bare(Kind::Uring);
        let mut daemon = site.spawn(daemon(&device.0, &site.socket).args(flags));
        let before = sectors_discarded();
        let status = Driver::start(&site.socket).command(&range(DISCARD, 3, 128, 0));
        assert_eq!((status, sectors_discarded() - before), (OK, 120));
        daemon.terminate();
    }
}

#[test]
fn a_write_that_faults_in_the_mapping_gives_ioerr_and_later_ones_reach_the_file() {
    let site = Site::holding(Kind::Mmap, &noise(1, MIB as usize));
    let (_daemon, mut driver) = site.serve(&[]);
    driver.read(0, MIB as usize).unwrap();
    site.run("truncate -s 512K disk.img");
    assert_eq!(driver.write(1536, &[7; 4096]), IOERR);
    assert_eq!(driver.write(0, &[7; 4096]), OK);
    assert_eq!(site.contents()[..4096], [7; 4096]);
}

#[test]
fn reading_a_sparse_image_in_memory_allocates_nothing() {
    let site = Site::empty(Kind::Mmap, 1 << 40);
    let (_daemon, mut driver) = site.serve(&[]);
    assert_eq!(driver.write(0, &[7; 1 << 20]), OK);
    driver.assert_holds(0, &[7; 1 << 20]);
    assert_eq!(driver.command(&range(DISCARD, 0, 2048, 0)), OK);
    for sector in [0, 1 << 20, 1 << 30] {
        driver.assert_holds(sector, &[0; 1 << 20]);
    }
    assert_eq!(site.image.metadata().unwrap().blocks(), 0);
}

#[test]
fn direct_io_on_4k_sectors_serves_512_byte_requests() {
    let device = LoopDevice::new("1M", "1M", 4096);
    for engine in ["io_uring", "sync"] {
        let site = Site::bare(Kind::Uring);
        let mut bytes = noise(1, MIB as usize);
        std::fs::write(&device.0, &bytes).unwrap();
        let mut daemon =
            site.spawn(daemon(&device.0, &site.socket).args(["--direct", "--engine", engine]));
        let mut driver = Driver::start(&site.socket);
        assert_eq!(
            [CAPACITY, BLOCK_SIZE, PHYSICAL_EXP].map(|field| driver.config(field)),
            [2048, 512, 3]
        );
        for (sector, sectors) in [(1, 1), (7, 2), (16, 8), (100, 700), (2047, 1)] {
            let data = noise(sector, sectors * 512);
            assert_eq!(driver.write(sector, &data), OK);
            driver.assert_holds(sector, &data);
            bytes[sector as usize * 512..][..data.len()].copy_from_slice(&data);
        }
        assert_eq!(driver.command(&range(WRITE_ZEROES, 901, 21, UNMAP)), OK);
        bytes[901 * 512..922 * 512].fill(0);
        assert_eq!(driver.command(&range(DISCARD, 902, 1, 0)), OK);
        assert_mentions(&site.set("size", "2M").unwrap_err(), &["block device"]);
        daemon.terminate();
        assert_same(&std::fs::read(&device.0).unwrap(), &bytes);
    }
}

#[test]
fn once_a_failing_disk_has_lost_writes_no_flush_on_any_queue_succeeds() {
    for engine in ["io_uring", "sync"] {
        let (site, device) = (Site::bare(Kind::Uring), LoopDevice::new("8M", "1M", 512));
        let _daemon =
            site.spawn(daemon(&device.0, &site.socket).args(["--queues", "2", "--engine", engine]));
        let mut driver = Driver::with(
            &site.socket,
            Options {
                queues: 2,
                ..options()
            },
        );
        assert_eq!(driver.flush(), OK);
        assert_eq!(driver.write(0, &[7; 2 << 20]), OK);
        // The kernel itself reports the loss only once.
        for queue in [0, 0, 1, 1] {
            driver.queue = queue;
            assert_eq!(driver.flush(), IOERR);
        }
        assert_eq!(site.stat("flush_failed"), true);
    }
}

fn with_failing_flush(site: &Site, flags: &[&str]) -> khv_rig::Process {
    site.spawn(failing(
        &mut site.command(flags),
        libc::SYS_fdatasync,
        libc::EIO,
    ))
}

#[test]
fn a_failed_flush_outlasts_the_daemon_until_it_is_forgotten() {
    for kind in [Kind::Sync, Kind::Qcow2] {
        let site = Site::empty(kind, MIB);
        let mut daemon = with_failing_flush(&site, &[]);
        assert_eq!(Driver::start(&site.socket).flush(), IOERR);
        daemon.kill();

        let forget = ["--forget-failed-flush"];
        for (flags, status) in [(&[][..], IOERR), (&forget, OK), (&[], OK)] {
            let (mut daemon, mut driver) = site.serve(flags);
            assert_eq!(driver.flush(), status);
            assert_eq!(daemon.output().contains(forget[0]), status == IOERR);
            daemon.terminate();
        }
    }
}

#[test]
fn a_flush_that_fails_later_is_not_forgotten_when_the_lock_is_taken_again() {
    let site = Site::empty(Kind::Sync, MIB);
    let mut daemon = with_failing_flush(&site, &["--migratable", "--forget-failed-flush"]);
    let mut driver = Driver::start(&site.socket);
    assert_eq!(driver.flush(), IOERR);
    driver.frontend.reboot();
    driver.assert_holds(0, &[0; 512]);
    daemon.kill();

    let (_daemon, mut driver) = site.serve(&[]);
    assert_eq!(driver.flush(), IOERR);
}

/// Whether a write is flushed shows in whether it fails with the flush.
#[test]
fn writes_are_flushed_if_the_host_or_the_guest_turns_the_cache_off_or_cannot_flush() {
    let site = Site::empty(Kind::Sync, MIB);
    let mut daemon = with_failing_flush(&site, &[]);
    let mut driver = Driver::start(&site.socket);
    assert_eq!(driver.config(WRITEBACK), 1);
    for (writeback, status) in [(1, OK), (0, IOERR), (1, OK)] {
        driver.frontend.set_config(WRITEBACK.0, &[writeback]);
        assert_eq!(driver.config(WRITEBACK), u64::from(writeback));
        assert_eq!(driver.write(0, &[7; 512]), status);
    }
    drop(driver);
    let no_flush = Options {
        device_features: options().device_features & !F_FLUSH,
        ..options()
    };
    assert_eq!(
        Driver::with(&site.socket, no_flush).write(0, &[7; 512]),
        IOERR
    );
    daemon.terminate();

    // By now the image itself says that its flushes fail, which io_uring has to honour too.
    let mut command = crate::site::daemon(&site.image, &site.socket);
    let _daemon = site.spawn(command.args(["--direct", "--write-cache", "off"]));
    let mut driver = Driver::start(&site.socket);
    assert_eq!(driver.config(WRITEBACK), 0);
    assert_eq!(driver.write(0, &[7; 512]), IOERR);
}

#[test]
fn the_guests_choice_of_write_through_survives_a_crash() {
    let site = Site::empty(Kind::Uring, MIB);
    let (mut daemon, mut driver) = site.serve(&[]);
    driver.frontend.set_config(WRITEBACK.0, &[0]);
    assert_eq!(driver.write(0, &[7; 512]), OK);
    daemon.kill();
    let _daemon = site.start(&[]);
    driver.frontend.reconnect(&site.socket, khv_rig::Base::Used);
    driver.assert_holds(0, &[7; 512]);
    assert_eq!(site.stat("write_cache"), false);
}
