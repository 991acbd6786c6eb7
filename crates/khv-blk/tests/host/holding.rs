//! Requests that wait for room on full storage, or for a slow write.
//!
//! A limit on the size of files stands in for a full file system, which the board's tests have.

use khv_rig::{Base, Options, Process, wait_until};
use nix::libc;
use rustix::process::{Pid, Resource, Rlimit, prlimit};

use crate::driver::*;
use crate::gate::Gate;
use crate::site::{Kind, MIB, Site, failing, noise};

/// A sector that the limit keeps a raw image from having.
const FAR: u64 = 8192;

fn limit_file_size(daemon: &Process, current: Option<u64>) {
    let limit = Rlimit {
        current,
        maximum: None,
    };
    prlimit(Pid::from_raw(daemon.id() as i32), Resource::Fsize, limit).unwrap();
}

fn wait_until_held(site: &Site, count: u64) {
    wait_until("requests to be held", || site.stat("held") == count);
    assert_eq!(site.stat("storage_full"), count > 0);
}

/// Leaves a write of `data` held, and overtaken by a read.
fn hold_a_write(site: &Site, daemon: &Process, driver: &mut Driver, data: &[u8]) -> Ticket {
    assert_eq!(driver.write(0, &[7; 1 << 20]), OK);
    let len = site.image.metadata().unwrap().len();
    limit_file_size(daemon, Some(if site.kind.is_qcow2() { len } else { MIB }));
    let write = driver.post_write(FAR, data);
    driver.kick();
    wait_until_held(site, 1);
    driver.assert_holds(0, &[7; 4096]);
    write
}

#[test]
fn a_write_waits_for_room_while_other_requests_go_on() {
    for kind in Kind::all() {
        let site = Site::empty(kind, 8 * MIB);
        let (mut daemon, mut driver) = site.serve(&[]);
        let mut data = noise(1, 128 << 10);
        let first = hold_a_write(&site, &daemon, &mut driver, &data);
        let overlapping = driver.post_write(FAR + 8, &[9; 4096]);
        data[4096..8192].fill(9);
        assert_eq!(driver.write(0, &[8; 4096]), OK);
        assert_eq!(driver.flush(), OK);
        daemon.wait_until_idle();

        limit_file_size(&daemon, None);
        driver.expect([first, overlapping], OK);
        driver.assert_holds(FAR, &data);
        wait_until_held(&site, 0);
        assert_eq!(site.stat("errors"), 0);
        daemon.wait_for_output("has room again");
        assert_eq!(daemon.output().matches("is full").count(), 1);
        assert!(daemon.terminate().success());
    }
}

#[test]
fn a_held_write_outlasts_a_stop_of_its_ring_and_the_end_of_its_daemon() {
    let data = noise(1, 4096);
    for kind in [Kind::Uring, Kind::UringDirect, Kind::Qcow2] {
        for killed in [false, true] {
            let site = Site::empty(kind, 8 * MIB);
            let (mut daemon, mut driver) = site.serve(&[]);
            let write = hold_a_write(&site, &daemon, &mut driver, &data);
            let base = driver.frontend.stop_ring(0);
            wait_until_held(&site, 0);
            driver.frontend.start_ring(0, Base::At(base));
            wait_until_held(&site, 1);
            driver.assert_holds(0, &[7; 512]);
            match killed {
                true => daemon.kill(),
                false => assert!(daemon.terminate().success()),
            }

            let mut daemon = site.start(&[]);
            driver.frontend.reconnect(&site.socket, Base::Used);
            driver.expect([write], OK);
            driver.assert_holds(FAR, &data);
            daemon.terminate();
        }
    }
}

#[test]
fn a_held_write_that_reads_have_overtaken_completes_on_a_migrations_target() {
    let (site, data) = (Site::empty(Kind::Uring, 8 * MIB), noise(1, 4096));
    let source = site.start(&[]);
    // A migration carries no in-flight area.
    let options = Options {
        protocol: Options::default().protocol,
        ..options()
    };
    let mut driver = Driver::with(&site.socket, options);
    let write = hold_a_write(&site, &source, &mut driver, &data);
    let socket = site.socket.with_file_name("target.sock");
    let mut target = Process::spawn(&mut site.command_at(&socket, &["--migratable"]));
    target.wait_for_socket(&socket);

    driver.frontend.start_dirty_log();
    let base = driver.frontend.stop_ring(0);
    let available = driver.frontend.rings[0].layout().available;
    assert!(driver.frontend.is_dirty(available));
    driver.frontend.reconnect(&socket, Base::At(base));
    driver.expect([write], OK);
    driver.assert_holds(FAR, &data);
}

#[test]
fn zeroes_wait_for_a_quota_and_a_reset_drops_them() {
    for kind in Kind::RAW {
        let site = Site::holding(kind, &[7; 8192]);
        let mut command = site.command(&[]);
        let _daemon = site.spawn(failing(&mut command, libc::SYS_fallocate, libc::EDQUOT));
        let mut driver = Driver::start(&site.socket);
        driver.submit(&range(WRITE_ZEROES, 0, 8, 0), 0);
        wait_until_held(&site, 1);
        driver.frontend.reboot();
        driver.assert_holds(0, &[7; 8192]);
        wait_until_held(&site, 0);
    }
}

#[test]
fn a_flush_without_room_waits_only_if_no_completed_write_can_have_been_dropped() {
    let site = Site::empty(Kind::Sync, MIB);
    let (_daemon, gate) = Gate::start(&site, &mut site.command(&[]), libc::SYS_fdatasync);
    let mut driver = Driver::start(&site.socket);
    driver.submit(&header(FLUSH, 0), 0);
    gate.allow(gate.next());
    assert_eq!(driver.finish(0).0, OK);

    driver.frontend.set_config(WRITEBACK.0, &[0]);
    let write = driver.post_write(0, &[7; 4096]);
    driver.kick();
    let flush = gate.next();
    // As Linux drops the pages that it could not write.
    site.run("dd if=/dev/zero of=disk.img bs=4096 count=1 conv=notrunc");
    gate.fail(flush, libc::ENOSPC);
    let flush = gate.next();
    wait_until_held(&site, 1);
    gate.allow(flush);
    driver.expect([write], OK);
    driver.assert_holds(0, &[7; 4096]);
    assert_eq!(site.stat("flush_failed"), false);

    driver.frontend.set_config(WRITEBACK.0, &[1]);
    assert_eq!(driver.write(0, &[8; 4096]), OK);
    driver.submit(&header(FLUSH, 0), 0);
    gate.fail(gate.next(), libc::ENOSPC);
    assert_eq!(driver.finish(0).0, IOERR);
    assert_eq!(site.stat("flush_failed"), true);
}

#[test]
fn reads_pass_a_write_that_has_stalled() {
    for kind in [Kind::Uring, Kind::Sync, Kind::SyncDirect, Kind::Mmap] {
        let site = Site::empty(kind, MIB);
        let (_daemon, gate) = Gate::start(&site, &mut site.command(&[]), libc::SYS_pwritev);
        let mut driver = Driver::start(&site.socket);
        // The second round finds the daemon wary, and takes another path.
        for round in 1..=2 {
            let first = driver.post_write(0, &[0xff; 4096]);
            let same_batch = driver.post(&header(IN, 1024), 4096);
            driver.kick();
            let stalled = gate.next();
            driver.expect([same_batch], OK);
            let second = driver.post_write(0, &[round; 4096]);
            driver.assert_holds(1024, &[0; 4096]);

            gate.allow(stalled);
            gate.allow(gate.next());
            driver.expect([first, second], OK);
            driver.assert_holds(0, &[round; 4096]);
        }
    }
}

#[test]
fn reads_pass_a_flush_or_a_discard_that_has_stalled() {
    for (kind, call, request) in [
        (Kind::Sync, libc::SYS_fdatasync, header(FLUSH, 0)),
        (Kind::Mmap, libc::SYS_fallocate, range(DISCARD, 0, 8, 0)),
        (Kind::Uring, libc::SYS_fallocate, range(DISCARD, 0, 8, 0)),
    ] {
        let site = Site::holding(kind, &[7; 1 << 20]);
        let (_daemon, gate) = Gate::start(&site, &mut site.command(&[]), call);
        let mut driver = Driver::start(&site.socket);
        let request = driver.post(&request, 0);
        driver.kick();
        let stalled = gate.next();
        driver.assert_holds(1024, &[7; 4096]);
        gate.allow(stalled);
        driver.expect([request], OK);
    }
}
