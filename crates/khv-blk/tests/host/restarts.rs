//! What a guest keeps when its daemon ends and another takes over.

use std::os::unix::net::UnixStream;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::Command;

use khv_rig::{Base, Options, Process, Protocol};
use nix::libc;

use crate::driver::*;
use crate::sharing::attach;
use crate::site::{Kind, MIB, Site, assert_mentions, assert_refused, daemon, failing, noise};

const F_CONFIG_WCE: u64 = 1 << 11;

/// Kills `daemon`, starts `command`, and hands it the guest.
fn restart(site: &Site, daemon: &mut Process, command: &mut Command, driver: &mut Driver) {
    daemon.kill();
    *daemon = site.spawn(command);
    driver.frontend.reconnect(&site.socket, Base::Used);
}

/// A daemon whose flushes fail, so that a write's status shows whether it was flushed.
fn unflushable(site: &Site, flags: &[&str]) -> Command {
    let mut command = site.command(flags);
    failing(&mut command, libc::SYS_fdatasync, libc::EIO);
    command
}

/// A frontend that brings no notes, as after a migration.
fn without_notes() -> Options {
    Options {
        protocol: options().protocol - Protocol::INFLIGHT_SHMFD,
        ..options()
    }
}

/// A frontend that read the configuration from an earlier daemon, and starts a new driver.
fn with_an_old_copy() -> Options {
    Options {
        protocol: options().protocol - Protocol::CONFIG,
        ..options()
    }
}

#[test]
fn write_through_outlives_a_reset_and_then_a_restart() {
    use khv_rig::vhost::vhost_user::VhostUserFrontend;

    let site = Site::empty(Kind::Sync, MIB);
    let (mut daemon, mut driver) = site.serve(&[]);
    driver.frontend.set_config(WRITEBACK.0, &[0]);
    driver.frontend.vhost.reset_device().unwrap();
    restart(
        &site,
        &mut daemon,
        &mut unflushable(&site, &[]),
        &mut driver,
    );
    assert_eq!(driver.config(WRITEBACK), 0);
    assert_eq!(driver.write(0, &[7; 512]), IOERR);
}

#[test]
fn a_guest_with_a_cache_keeps_it_over_a_restart_without_ever_flushing() {
    let site = Site::empty(Kind::Sync, MIB);
    let mut command = unflushable(&site, &[]);
    let mut daemon = site.spawn(&mut command);
    let mut driver = Driver::start(&site.socket);
    assert_eq!(driver.write(0, &[7; 512]), OK);
    restart(&site, &mut daemon, &mut command, &mut driver);
    assert_eq!(driver.write(0, &[7; 512]), OK);
    drop(driver);
    let mut driver = Driver::with(&site.socket, with_an_old_copy());
    assert_eq!(driver.write(0, &[7; 512]), OK);
}

#[test]
fn a_guest_that_may_have_been_shown_write_through_gets_it_until_it_flushes() {
    for (options, flags) in [
        (without_notes(), &[][..]),
        (options(), &["--write-cache", "off"]),
    ] {
        let site = Site::empty(Kind::Sync, MIB);
        let mut daemon = site.start(flags);
        let mut driver = Driver::with(&site.socket, options);
        assert_eq!(driver.write(0, &[7; 512]), OK);
        restart(&site, &mut daemon, &mut site.command(&[]), &mut driver);
        // The frontend may show the next driver what it showed this one.
        for _boot in 0..2 {
            assert_eq!(driver.write(0, &[7; 512]), OK);
            assert_eq!(site.stat("write_cache"), false);
            assert_eq!(driver.flush(), OK);
            assert_eq!(site.stat("write_cache"), true);
            driver.frontend.reboot();
        }
    }
}

#[test]
fn a_driver_that_cannot_see_the_mode_keeps_its_cache_when_it_brings_no_notes() {
    let site = Site::empty(Kind::Sync, MIB);
    let mut daemon = site.start(&[]);
    let mut options = without_notes();
    options.device_features &= !F_CONFIG_WCE;
    let mut driver = Driver::with(&site.socket, options);
    assert_eq!(driver.write(0, &[7; 512]), OK);
    restart(
        &site,
        &mut daemon,
        &mut unflushable(&site, &[]),
        &mut driver,
    );
    assert_eq!(driver.write(0, &[7; 512]), OK);
}

#[test]
fn write_through_outlives_a_restart_between_two_drivers_and_binds_no_new_guest() {
    let site = Site::empty(Kind::Sync, MIB);
    let (mut daemon, mut driver) = site.serve(&[]);
    driver.frontend.set_config(WRITEBACK.0, &[0]);
    daemon.kill();

    let _daemon = site.spawn(&mut unflushable(&site, &[]));
    for (options, status) in [(with_an_old_copy(), IOERR), (options(), OK)] {
        let mut driver = Driver::with(&site.socket, options);
        assert_eq!(driver.write(0, &[7; 512]), status);
    }
}

#[test]
fn a_clean_exit_flushes_the_image_and_says_if_it_cannot() {
    for kind in [Kind::Uring, Kind::Sync, Kind::SyncDirect] {
        let site = Site::empty(kind, MIB);
        let mut daemon = site.spawn(&mut unflushable(&site, &[]));
        assert_eq!(Driver::start(&site.socket).write(0, &[7; 512]), OK);
        assert_eq!(daemon.terminate().code(), Some(1));
        assert_mentions(&daemon.output(), &["cannot flush", "disk.img"]);
    }
}

#[test]
fn a_failed_flush_on_a_block_device_outlasts_the_daemon_until_it_is_forgotten() {
    let site = Site::empty(Kind::Sync, MIB);
    let (device, _attached) = attach(&site.image, "");
    let command = |flags: &[&str]| {
        let mut command = daemon(&device, &site.socket);
        command.args(["--engine", "sync"]).args(flags);
        command
    };
    let mut daemon = site.spawn(failing(&mut command(&[]), libc::SYS_fdatasync, libc::EIO));
    let mut driver = Driver::start(&site.socket);
    assert_eq!(driver.flush(), IOERR);

    let forget = ["--forget-failed-flush"];
    for (flags, status) in [(&[][..], IOERR), (&[], IOERR), (&forget, OK), (&[], OK)] {
        restart(&site, &mut daemon, &mut command(flags), &mut driver);
        assert_eq!(driver.flush(), status);
        assert_eq!(daemon.output().contains(forget[0]), status == IOERR);
    }
}

#[test]
fn a_block_devices_flush_that_fails_at_an_exit_or_a_migration_is_not_forgotten() {
    let site = Site::empty(Kind::Sync, MIB);
    let (device, _attached) = attach(&site.image, "");
    let command = || daemon(&device, &site.socket);
    let mut first = site.spawn(failing(&mut command(), libc::SYS_fdatasync, libc::EIO));
    let mut driver = Driver::start(&site.socket);
    assert_eq!(driver.write(8, &[7; 512]), OK);
    assert_eq!(first.terminate().code(), Some(1));

    let mut second = site.spawn(&mut command());
    driver.frontend.reconnect(&site.socket, Base::Used);
    assert_eq!(driver.flush(), IOERR);
    driver.frontend.start_dirty_log();
    driver.frontend.stop_ring(0);
    second.wait_for_output("keeping the lock");
}

#[test]
fn a_guest_may_write_an_archive_to_a_block_device_and_is_served_again() {
    let site = Site::empty(Kind::Sync, MIB);
    let (device, _attached) = attach(&site.image, "");
    let mut gzip = [0; 512];
    gzip[..3].copy_from_slice(b"\x1f\x8b\x08");
    let mut first = site.spawn(&mut daemon(&device, &site.socket));
    assert_eq!(Driver::start(&site.socket).write(0, &gzip), OK);
    assert!(first.terminate().success());
    let _second = site.spawn(&mut daemon(&device, &site.socket));
    assert_eq!(Driver::start(&site.socket).read(0, 512).unwrap(), gzip);
}

#[track_caller]
fn assert_turned_away(site: &Site, daemon: &mut Process, driver: &mut Driver) {
    let reconnect = || driver.frontend.reconnect(&site.socket, Base::Used);
    assert!(catch_unwind(AssertUnwindSafe(reconnect)).is_err());
    daemon.wait_for_output("--switch-image");
    assert_mentions(&daemon.output(), &["was using another file"]);
    UnixStream::connect(&site.socket).expect("the daemon still listens");
}

#[test]
fn a_restart_never_switches_a_running_guest_to_another_file_but_a_new_guest_gets_it() {
    let raw = "head -c 4096 /dev/zero";
    for (kind, replace) in [
        (Kind::Sync, format!("{raw} >new; mv new disk.img")),
        (Kind::Sync, format!("rm disk.img; {raw} >disk.img")),
        (Kind::Sync, format!("{raw} >new; ln -sf new disk.img")),
        (Kind::Qcow2, format!("{raw} >new; mv new base.img")),
        (Kind::Qcow2, "truncate -s 0 base.img".into()),
    ] {
        let site = Site::holding(kind, &[7; 4096]);
        let (mut daemon, mut driver) = site.serve(&[]);
        driver.assert_holds(0, &[7; 4096]);
        daemon.kill();
        site.run(&replace);
        let mut daemon = site.start(&[]);
        assert_turned_away(&site, &mut daemon, &mut driver);
        Driver::start(&site.socket).assert_holds(0, &[0; 4096]);
    }
}

#[test]
fn a_restart_never_switches_a_running_guest_to_another_format() {
    let site = Site::empty(Kind::Qcow2, MIB);
    let (mut first, mut driver) = site.serve(&[]);
    first.kill();
    let mut raw = site.spawn(daemon(&site.image, &site.socket).args(["--format", "raw"]));
    assert_turned_away(&site, &mut raw, &mut driver);
    raw.terminate();
}

#[test]
fn a_running_guest_follows_its_image_to_a_new_name_and_to_a_copy_when_told() {
    let site = Site::holding(Kind::Sync, &[7; 4096]);
    let (mut serving, mut driver) = site.serve(&[]);
    for (script, flags) in [
        ("mv disk.img moved.img", &[][..]),
        ("cp moved.img new; mv new moved.img", &["--switch-image"]),
        ("true", &[]),
    ] {
        site.run(script);
        let mut command = daemon(&site.path("moved.img"), &site.socket);
        restart(&site, &mut serving, command.args(flags), &mut driver);
        driver.assert_holds(0, &[7; 4096]);
    }
}

#[test]
fn a_guest_never_sees_its_disk_shrink_nor_zeros_for_what_was_cut_off() {
    for (kind, shrink) in [
        (Kind::Mmap, "truncate -s 524400 disk.img"),
        (Kind::Sync, "truncate -s 524400 disk.img"),
        (Kind::Qcow2, "qemu-img resize --shrink disk.img 512K"),
    ] {
        let bytes = noise(1, MIB as usize);
        let site = Site::holding(kind, &bytes);
        let (mut daemon, mut driver) = site.serve(&[]);
        site.set("size", "2M").unwrap();
        daemon.terminate();
        site.run(shrink);
        for _ in 0..2 {
            restart(&site, &mut daemon, &mut site.command(&[]), &mut driver);
            assert_eq!(driver.config(CAPACITY), 4096);
            driver.assert_holds(0, &bytes[..512 << 10]);
            assert_eq!(driver.read(1024, 512), Err(IOERR));
            assert_eq!(driver.write(4000, &[7; 512]), IOERR);
            assert_mentions(&daemon.output(), &["has shrunk from 2 MiB"]);
            assert_mentions(&site.set("size", "1M").unwrap_err(), &["shrinking"]);
            assert_mentions(&site.set("size", "4M").unwrap_err(), &["cut off"]);
        }
        if !kind.is_qcow2() {
            site.run("truncate -s 2M disk.img");
            // This also makes the daemon measure the image.
            assert_mentions(&site.set("size", "4M").unwrap_err(), &["cut off"]);
            assert_eq!(driver.read(1024, 512), Err(IOERR));
        }
    }
}

#[test]
fn growing_an_image_that_was_cut_off_under_the_daemon_is_refused() {
    let site = Site::empty(Kind::Sync, MIB);
    let _daemon = site.start(&[]);
    site.run("truncate -s 512K disk.img");
    assert_mentions(&site.set("size", "2M").unwrap_err(), &["cut off"]);
    assert_eq!(site.image.metadata().unwrap().len(), 512 << 10);
}

#[test]
fn limits_that_were_set_outlive_a_restart_and_a_resize_is_not_done_again() {
    let site = Site::empty(Kind::Sync, MIB);
    let (mut daemon, mut driver) = site.serve(&["--iops", "9000"]);
    for (name, value) in [("bps", "50M"), ("iops", "off"), ("size", "2M")] {
        site.set(name, value).unwrap();
    }
    daemon.kill();
    site.run("truncate -s 3M disk.img");
    let mut command = site.command(&["--iops", "9000"]);
    restart(&site, &mut daemon, &mut command, &mut driver);
    assert_eq!(
        ["bps", "iops", "size"].map(|name| site.stat(name)),
        [50 * MIB, 0, 3 * MIB]
    );
    assert!(!daemon.output().contains("resize"), "{}", daemon.output());
}

fn sector_with(offset: usize, magic: &[u8]) -> Vec<u8> {
    let mut sector = vec![0; 512];
    sector[offset..][..magic.len()].copy_from_slice(magic);
    sector
}

#[test]
fn a_header_that_the_guest_wrote_is_served_again_as_it_is_and_excuses_no_later_file() {
    for (offset, magic) in [
        (0, &b"QFI\xfb\0\0\0\x03"[..]),
        (0, b"KDMV"),
        (0, b"\x1f\x8b\x08"),
        (257, b"ustar"),
    ] {
        let site = Site::empty(Kind::Sync, MIB);
        let (mut daemon, mut driver) = site.serve(&[]);
        driver.shape.readable_cuts = vec![16 + offset as u32 + 1];
        for sector in [sector_with(offset, magic), vec![0; 512]] {
            assert_eq!(driver.write(0, &sector), OK);
            restart(&site, &mut daemon, &mut site.command(&[]), &mut driver);
            driver.assert_holds(0, &sector);
        }
        daemon.kill();
        std::fs::write(&site.image, sector_with(offset, magic)).unwrap();
        assert_refused(&mut site.command(&[]), &["no format was given"]);
    }
}

#[test]
fn where_no_attribute_can_excuse_a_guests_header_the_write_is_refused_with_the_remedy() {
    let site = Site::empty(Kind::Sync, MIB);
    let (device, _attached) = attach(&site.image, "");
    let header = sector_with(0, b"QFI\xfb\0\0\0\x03");
    let mut command = daemon(&device, &site.socket);
    let mut daemon = site.spawn(&mut command);
    let mut driver = Driver::start(&site.socket);
    assert_eq!(driver.write(0, &header), IOERR);
    assert_eq!(driver.write(1, &header), OK);
    assert_mentions(&daemon.output(), &["qcow2 header", "--format raw"]);
    restart(&site, &mut daemon, &mut command, &mut driver);
    driver.assert_holds(0, &[0; 512]);

    command.args(["--format", "raw"]);
    restart(&site, &mut daemon, &mut command, &mut driver);
    assert_eq!(driver.write(0, &header), OK);
}

#[test]
fn backing_files_are_flushed_before_a_guest_writes_on_top_of_them() {
    let site = Site::holding(Kind::Qcow2, &[7; 512]);
    let daemon = site.spawn(&mut unflushable(&site, &[]));
    assert_mentions(&daemon.output(), &["cannot flush", "base.img"]);
}
