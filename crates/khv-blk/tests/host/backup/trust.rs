//! When the record of changes is trusted, and when the backup is a full one.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, PermissionsExt};

use nix::libc;

use super::vault::*;
use crate::driver::{Driver, IOERR};
use crate::site::{Kind, MIB, Site, assert_mentions, failing};

/// A disk that has been backed up, and has changed in one cluster since.
fn backed_up(kind: Kind) -> (Running, Vault) {
    let (mut disk, vault) = (Running::new(kind, MIB), Vault::new());
    finish(vault.start(&disk.site));
    disk.write(CLUSTER, 512);
    (disk, vault)
}

#[test]
fn the_record_outlasts_daemons_that_exit_but_not_one_that_is_killed() {
    for kind in [Kind::Sync, Kind::UringDirect, Kind::Qcow2] {
        let (mut disk, vault) = backed_up(kind);
        for cluster in [5, 9] {
            disk.daemon.terminate();
            disk.serve_again();
            disk.write(cluster * CLUSTER, 512);
        }
        disk.assert_incremental(&vault, 3);

        // The successor has read the record, and must not leave it behind as it was.
        disk.daemon.terminate();
        disk.serve_again();
        let time = disk.site.image.metadata().unwrap().modified().unwrap();
        disk.write(0, 512);
        disk.daemon.kill();
        // A power cut can lose the file's time, and keep its bytes.
        File::open(&disk.site.image)
            .unwrap()
            .set_modified(time)
            .unwrap();
        disk.serve_again();
        disk.assert_full(&vault, "as after a crash");
        disk.assert_incremental(&vault, 0);
    }
}

#[test]
fn the_record_outlasts_an_exit_on_every_kind_of_qcow2_image() {
    for create in [
        "qemu-img create -f qcow2 -o compat=0.10 disk.img 1M",
        "qemu-img create -f qcow2 -o data_file=data.img disk.img 1M",
        "qemu-img create -f qcow2 -o extended_l2=on disk.img 1M; qemu-img bitmap --add disk.img b",
    ] {
        let (site, vault) = (Site::bare(Kind::Qcow2), Vault::new());
        site.run(create);
        let mut disk = Running::on(site, vec![0; MIB as usize]);
        finish(vault.start(&disk.site));
        disk.write(CLUSTER, 512);
        disk.daemon.terminate();
        disk.serve_again();
        disk.assert_incremental(&vault, 1);
    }
}

#[test]
fn another_programs_write_between_two_daemons_makes_the_backup_a_full_one() {
    let cases = [
        (Kind::Sync, "-f raw disk.img"),
        (Kind::Qcow2, "-f qcow2 disk.img"),
        (Kind::Qcow2, "-f raw base.img"),
    ];
    for (kind, file) in cases {
        let (mut disk, vault) = backed_up(kind);
        disk.daemon.terminate();
        disk.site
            .run(&format!("qemu-io -c 'write -P 3 512k 512' {file}"));
        disk.model[512 << 10..][..512].fill(3);
        disk.serve_again();
        disk.assert_full(&vault, "another program has changed the image");
    }
}

#[test]
fn a_program_that_writes_despite_the_lock_fails_a_backup_and_makes_the_next_a_full_one() {
    let (mut disk, vault) = backed_up(Kind::Uring);
    disk.site.run("cat disk.img >/dev/null; chmod 600 disk.img");
    disk.assert_incremental(&vault, 1);

    let backup = vault.start(&disk.site);
    disk.site
        .run("dd if=/dev/zero of=disk.img count=1 conv=notrunc");
    disk.model[..512].fill(0);
    disk.write(CLUSTER, 512);
    assert_mentions(
        &try_finish(backup).unwrap_err().to_string(),
        &["another program"],
    );
    disk.assert_full(&vault, "another program has had the image open for writing");
}

#[test]
fn nothing_is_built_on_a_chain_that_is_changed_or_incomplete() {
    let (disk, vault) = (Running::new(Kind::Mmap, MIB), Vault::new());
    let chain = || {
        let full = finish(vault.start(&disk.site));
        disk.assert_incremental(&vault, 0);
        full.file
    };
    let file = chain();
    fs::set_permissions(&file, fs::Permissions::from_mode(0o600)).unwrap();
    File::options()
        .write(true)
        .open(file)
        .unwrap()
        .write_all_at(b"x", CLUSTER)
        .unwrap();
    let file = disk.assert_full(&vault, "has been changed").file;
    chain();
    fs::remove_file(file).unwrap();
    let file = disk.assert_full(&vault, "disk.qcow2 is missing").file;
    chain();
    fs::remove_dir_all(file.parent().unwrap()).unwrap();
    disk.assert_full(&vault, "Z is missing");
}

#[test]
fn after_a_failed_flush_every_backup_is_a_full_one() {
    let (mut disk, vault) = backed_up(Kind::Sync);
    disk.daemon.terminate();
    let mut command = disk.site.command(&[]);
    disk.daemon = disk
        .site
        .spawn(failing(&mut command, libc::SYS_fdatasync, libc::EIO));
    disk.driver = Driver::start(&disk.site.socket);
    disk.assert_incremental(&vault, 1);
    assert_eq!(disk.driver.flush(), IOERR);
    for _ in 0..2 {
        disk.assert_full(&vault, "a flush of the image has failed");
    }
}

#[test]
fn the_record_goes_with_the_lock_and_a_backup_never_holds_that_up() {
    let (mut disk, vault) = backed_up(Kind::Sync);
    disk.daemon.terminate();
    let sockets = [
        disk.site.socket.clone(),
        disk.site.socket.with_extension("target"),
    ];
    let _daemons = sockets.each_ref().map(|socket| {
        let mut daemon =
            khv_rig::Process::spawn(&mut disk.site.command_at(socket, &["--migratable"]));
        daemon.wait_for_socket(socket);
        daemon
    });
    let refusal = vault.try_start(&sockets[..1]).err().unwrap();
    assert_mentions(&refusal.to_string(), &["does not hold the image's lock"]);

    disk.driver = Driver::start(&sockets[0]);
    disk.write(2 * CLUSTER, 512);
    let backup = vault.start(&disk.site);
    disk.driver = Driver::start(&sockets[1]);
    disk.write(3 * CLUSTER, 512);
    assert_mentions(
        &try_finish(backup).unwrap_err().to_string(),
        &["let go of the image"],
    );
    disk.site.socket = sockets[1].clone();
    disk.assert_incremental(&vault, 3);
}
