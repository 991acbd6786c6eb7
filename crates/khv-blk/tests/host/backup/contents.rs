//! What a backup holds, and how much it reads.

use std::os::unix::fs::{FileExt, MetadataExt};

use khv_backup::{Backup, Options};
use khv_rig::sh;

use super::vault::*;
use crate::driver::*;
use crate::site::{Kind, MIB, Site, noise};

#[test]
fn writes_zeros_and_discards_after_the_instant_go_to_the_next_backup_on_every_engine() {
    for kind in Kind::all() {
        let (mut disk, vault) = (Running::new(kind, 8 * MIB + 1536), Vault::new());
        let (backup, before) = (vault.start(&disk.site), disk.model.clone());
        disk.write(512, 512);
        disk.write(CLUSTER - 1024, 8192);
        disk.write(8 * MIB + 512, 1024);
        for (request, start, len) in [(WRITE_ZEROES, MIB / 2, 4608), (DISCARD, 2 * MIB, 5 * MIB)] {
            let range = range(request, start / 512, len as u32 / 512, 0);
            assert_eq!(disk.driver.command(&range), OK);
            disk.model[start as usize..][..len as usize].fill(0);
        }
        assert_same(&restore(&finish(backup)), &before);

        // What has become a hole is not read.
        let report = disk.back_up(&vault);
        assert_eq!(report.bytes_read, 3 * CLUSTER + 1536, "{report:?}");
        assert!(report.file.metadata().unwrap().len() < MIB);
    }
}

#[test]
fn detained_changes_to_the_same_bytes_keep_their_order() {
    let (mut disk, vault) = (Running::new(Kind::Mmap, MIB), Vault::new());
    let backup = vault.start(&disk.site);
    disk.write(0, 8192);
    // The first must wait for its second block to be saved. The other needs no saving.
    let first = disk.driver.post_write(8, &[1; 8192]);
    let second = disk.driver.post_write(8, &[2; 4096]);
    disk.driver.kick();
    disk.driver.expect([first, second], OK);
    disk.driver
        .assert_holds(8, &[[2; 4096], [1; 4096]].concat());
    assert_same(&restore(&finish(backup)), &noise(0, MIB as usize));
}

#[test]
fn of_a_large_sparse_disk_only_the_data_is_read_and_written() {
    for kind in [Kind::Uring, Kind::Qcow2] {
        let (site, vault) = (Site::empty(kind, 2 << 40), Vault::new());
        let (_daemon, mut driver) = site.serve(&[]);
        let places = [0, 511 * MIB, 512 * MIB, 1 << 40, (2 << 40) - 4096];
        for at in places {
            assert_eq!(driver.write(at / 512, &[7; 4096]), OK);
        }
        let backup = vault.start(&site);
        assert_eq!(driver.command(&range(DISCARD, 0, 1 << 21, 0)), OK);
        let report = finish(backup);
        assert_eq!(report.bytes_read, 5 * CLUSTER);
        assert!(report.file.metadata().unwrap().len() < MIB);
        let reads = places.map(|at| format!("-c 'read -P 7 {at} 4k'")).join(" ");
        let file = report.file.display();
        sh(&format!(
            "qemu-img check {file}; qemu-io -r {reads} -c 'read -P 0 4k 1M' {file}"
        ));
    }
}

#[test]
fn a_disk_that_has_grown_gets_an_incremental_backup() {
    for kind in [Kind::Uring, Kind::Qcow2] {
        let (mut disk, vault) = (Running::new(kind, MIB + 512), Vault::new());
        let backup = vault.start(&disk.site);
        disk.site.set("size", "2M").unwrap();
        let before = disk.model.clone();
        disk.model.resize(2 * MIB as usize, 0);
        disk.write(MIB + 512, 512);
        disk.write(2 * MIB - 512, 512);
        assert_same(&restore(&finish(backup)), &before);
        disk.assert_incremental(&vault, 16);
    }
}

#[test]
fn each_folder_has_a_chain_of_its_own_and_a_full_backup_starts_a_new_one() {
    let (mut disk, often, seldom) = (Running::new(Kind::Mmap, MIB), Vault::new(), Vault::new());
    disk.assert_full(&seldom, "has no backup yet");
    finish(often.start(&disk.site));
    // These are more than a daemon keeps checkpoints.
    for cluster in 0..10 {
        disk.write(cluster * CLUSTER, 512);
        assert_eq!(finish(often.start(&disk.site)).bytes_read, CLUSTER);
    }
    disk.assert_incremental(&often, 0);
    disk.assert_incremental(&seldom, 10);

    let full =
        finish(Backup::start(&[&disk.site.socket], often.path(), &Options::default()).unwrap());
    assert_eq!((&full.base, &full.full_because), (&None, &None));
    assert_eq!(disk.assert_incremental(&often, 0).base, Some(full.file));
}

#[test]
fn disks_of_the_same_name_keep_their_own_chains_in_any_order() {
    let (mut disks, vault) = (
        [MIB; 2].map(|size| Running::new(Kind::Mmap, size)),
        Vault::new(),
    );
    disks[1].write(0, MIB);
    for (order, is_incremental) in [([0, 1], false), ([1, 0], true)] {
        let sockets = order.map(|index| &disks[index].site.socket);
        let report = try_finish(vault.try_start(&sockets).unwrap()).unwrap();
        for ((report, index), name) in report.disks.iter().zip(order).zip(["disk", "disk-2"]) {
            assert_eq!(
                (&*report.name, report.base.is_some()),
                (name, is_incremental)
            );
            assert_same(&restore(report), &disks[index].model);
        }
    }
}

#[test]
fn a_read_only_disk_with_no_guest_is_backed_up_privately_under_its_serial() {
    let (site, vault) = (Site::holding(Kind::Mmap, &noise(1, 1000)), Vault::new());
    let _daemon = site.start(&["--read-only", "--serial", "my data"]);
    let report = finish(vault.start(&site));
    assert_same(&restore(&report), &[noise(1, 1000), vec![0; 24]].concat());
    assert!(report.file.ends_with("my_data.qcow2"));
    let modes =
        [&report.file, report.file.parent().unwrap()].map(|it| it.metadata().unwrap().mode());
    assert_eq!(modes.map(|mode| mode & 0o777), [0o400, 0o700]);
}

#[test]
fn a_chain_ends_while_khv_blk_can_still_serve_an_overlay_on_it() {
    let (disk, vault) = (Running::new(Kind::Mmap, CLUSTER), Vault::new());
    let last = (0..60)
        .map(|_| finish(vault.start(&disk.site)))
        .fold(None, |_, it| Some(it));
    disk.assert_full(&vault, "has reached 60 files");

    let restored = Site::bare(Kind::Qcow2);
    let file = last.unwrap().file;
    restored.run(&format!(
        "qemu-img create -f qcow2 -F qcow2 -b {} disk.img",
        file.display()
    ));
    let (_daemon, mut driver) = restored.serve(&["--backing", vault.path().to_str().unwrap()]);
    driver.assert_holds(0, &disk.model);
}

#[test]
#[ignore = "a soak"]
fn soak_a_backup_with_several_refcount_blocks_is_sound() {
    let (site, vault) = (Site::empty(Kind::Uring, 2112 * MIB), Vault::new());
    let image = std::fs::File::options()
        .write(true)
        .open(&site.image)
        .unwrap();
    for at in (0..2112 * MIB).step_by(CLUSTER as usize) {
        image.write_all_at(&(at + 1).to_le_bytes(), at).unwrap();
    }
    let _daemon = site.start(&[]);
    let file = finish(vault.start(&site)).file;
    let file = file.display();
    site.run(&format!(
        "qemu-img check {file}; qemu-img compare -U -F raw {file} disk.img"
    ));
}
