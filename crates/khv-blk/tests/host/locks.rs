//! The image's lock: against QEMU's tools, against other daemons, and in a migration.

use std::os::fd::OwnedFd;
use std::process::{Command, Stdio};
use std::time::Duration;

use khv_rig::{Base, Process};
use rustix::process::{PidfdGetfdFlags, pidfd_getfd};

use crate::driver::{Driver, IN, OK, OUT, header};
use crate::site::{Kind, MIB, Site, assert_mentions, assert_refused};

const NO_WAIT: [&str; 2] = ["--lock-timeout", "0"];

#[track_caller]
fn assert_locked_out(site: &Site, script: &str) {
    let output = site.try_run(script);
    assert!(!output.status.success(), "{script}");
    assert_mentions(
        &String::from_utf8_lossy(&output.stderr),
        &["Failed to get", "lock"],
    );
}

/// A `qemu-io` that has the image open.
fn qemu_io(site: &Site, flags: &str) -> Process {
    let script =
        format!("exec stdbuf -oL qemu-io {flags} -c 'read 0 512' -c 'sleep 600000' disk.img");
    let mut command = Command::new("sh");
    let mut tool = Process::spawn(
        command
            .args(["-c", &script])
            .current_dir(&site.folder)
            .stdin(Stdio::null()),
    );
    tool.wait_for_output("read 512/512");
    tool
}

#[test]
fn qemu_tools_respect_our_lock() {
    let site = Site::empty(Kind::Uring, MIB);
    let mut daemon = site.start(&[]);
    assert_locked_out(&site, "qemu-io -f raw -c 'write 0 512' disk.img");
    assert_locked_out(&site, "qemu-img resize -f raw disk.img 2M");
    assert_locked_out(&site, "qemu-img convert -f raw disk.img copy.img");
    daemon.terminate();

    let mut daemon = site.start(&["--read-only"]);
    assert_locked_out(&site, "qemu-io -f raw -c 'write 0 512' disk.img");
    site.run("qemu-img convert -f raw disk.img copy.img");
    daemon.terminate();
    site.run("qemu-io -f raw -c 'write 0 512' disk.img");
}

#[test]
fn we_respect_the_locks_of_qemu_tools() {
    for (kind, format) in [(Kind::Uring, "raw"), (Kind::Qcow2, "qcow2")] {
        let site = Site::empty(kind, MIB);
        let _writer = qemu_io(&site, &format!("-f {format}"));
        assert_refused(
            &mut site.command(&NO_WAIT),
            &["disk.img", "open for writing", "stop it"],
        );
        assert_refused(
            site.command(&NO_WAIT).arg("--read-only"),
            &["open for writing"],
        );
    }
    let site = Site::empty(Kind::Qcow2, MIB);
    let _reader = qemu_io(&site, "-r -f qcow2");
    assert_refused(&mut site.command(&NO_WAIT), &["allows no writer"]);
    site.start(&["--read-only"]);
}

#[test]
fn readers_share_an_image_and_a_writer_shares_it_with_nobody() {
    let site = Site::empty(Kind::Mmap, MIB);
    let other = || {
        let mut command = crate::site::daemon(&site.image, &site.socket.with_extension("2"));
        command.args(NO_WAIT);
        command
    };
    let mut writer = site.start(&[]);
    assert_refused(&mut other(), &["open for writing"]);
    assert_refused(other().arg("--read-only"), &["open for writing"]);
    writer.terminate();

    let _reader = site.start(&["--read-only"]);
    assert_refused(&mut other(), &["allows no writer"]);
    Process::spawn(other().arg("--read-only")).wait_for_socket(site.socket.with_extension("2"));
}

#[test]
fn a_backing_file_is_locked_against_writers() {
    let site = Site::holding(Kind::Qcow2, &[1; 512]);
    let _daemon = site.start(&[]);
    assert_locked_out(&site, "qemu-io -f raw -c 'write 0 512' base.img");
}

/// Holding the ring stands in for a slow request, which keeps it alive in the same way.
fn hold_ring(daemon: &Process) -> OwnedFd {
    let mut files = std::fs::read_dir(format!("/proc/{}/fd", daemon.id()))
        .unwrap()
        .flatten();
    let is_ring = |file: &std::fs::DirEntry| {
        file.path()
            .read_link()
            .is_ok_and(|to| to.ends_with("anon_inode:[io_uring]"))
    };
    let number = files
        .find(is_ring)
        .unwrap()
        .file_name()
        .to_str()
        .unwrap()
        .parse()
        .unwrap();
    let process = khv_client::sys::pidfd(daemon.id()).unwrap();
    pidfd_getfd(process, number, PidfdGetfdFlags::empty()).unwrap()
}

#[test]
fn a_successor_waits_until_a_killed_daemons_io_uring_is_gone() {
    let site = Site::empty(Kind::UringDirect, MIB);
    let mut daemon = site.start(&[]);
    let ring = hold_ring(&daemon);
    daemon.kill();

    let mut patient = Process::spawn(&mut site.command(&["--lock-timeout", "1min"]));
    assert_refused(
        &mut site.command(&["--lock-timeout", "200ms"]),
        &["cannot lock"],
    );
    drop(ring);
    patient.wait_for_socket(&site.socket);
}

#[test]
fn a_readers_successor_waits_for_its_reads_and_another_guests_reader_does_not() {
    let site = Site::holding(Kind::UringDirect, &[7; 4096]);
    let (mut daemon, mut driver) = site.serve(&["--read-only"]);
    driver.assert_holds(0, &[7; 4096]);
    let ring = hold_ring(&daemon);
    daemon.kill();

    let mut successor = site.start(&["--read-only"]);
    Driver::start(&site.socket).assert_holds(0, &[7; 4096]);
    driver.frontend.reconnect(&site.socket, Base::Used);
    driver.submit(&header(IN, 0), 4096);
    successor.wait_for_output("an earlier daemon's reads");
    assert_eq!(driver.frontend.rings[0].pop(), None);
    drop(ring);
    assert_eq!(driver.finish(4096), (OK, vec![7; 4096]));
}

#[test]
fn a_migration_hands_the_lock_to_the_target_and_a_failed_one_takes_it_back() {
    for kind in [Kind::Uring, Kind::Qcow2] {
        let site = Site::empty(kind, MIB);
        let (_source, mut old) = site.serve(&[]);
        let socket = site.socket.with_extension("target");
        let mut target = Process::spawn(&mut site.command_at(&socket, &["--migratable"]));
        target.wait_for_socket(&socket);
        assert_eq!(old.write(0, &[1; 512]), OK);

        // A guest that merely stops its rings keeps the image.
        let mut new = Driver::start(&socket);
        new.submit(&[header(OUT, 1024), vec![2; 512]].concat(), 0);
        target.wait_for_output("requests wait");
        let base = old.frontend.stop_ring(0);
        assert_eq!(
            new.frontend.rings[0].wait_timeout(Duration::from_millis(100)),
            None
        );

        old.frontend.start_ring(0, Base::At(base));
        old.frontend.start_dirty_log();
        let base = old.frontend.stop_ring(0);
        assert_eq!(new.finish(0).0, OK);
        new.assert_holds(0, &[1; 512]);

        new.frontend.stop_ring(0);
        old.frontend.start_ring(0, Base::At(base));
        old.assert_holds(1024, &[2; 512]);
        assert_eq!(old.write(512, &[3; 512]), OK);
    }
}
