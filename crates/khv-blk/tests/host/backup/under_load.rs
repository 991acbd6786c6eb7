//! Backups of two disks at once, under a load that verifies, and with daemons that are killed.

use std::ops::RangeInclusive;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;

use khv_backup::Report;
use khv_client::Result;
use khv_rig::{Process, Qemu, wait_until};

use super::load::{Load, SIZE};
use super::vault::*;
use crate::driver::assert_same;
use crate::site::{Kind, MIB, Site};

const FLAGS: [&str; 4] = ["--queues", "2", "--lock-timeout", "1min"];

/// A backup, with the times between which its instant must lie.
type Taken = (Report, RangeInclusive<u64>);

/// Makes a backup, and lets the load go on for a while between any two of its steps.
fn take(sites: &[Site], vault: &Vault, clock: &AtomicU64) -> Result<Taken> {
    let before = clock.load(SeqCst);
    let backup = vault.try_start(&Vec::from_iter(sites.iter().map(|it| &it.socket)))?;
    let (after, mut steps) = (clock.load(SeqCst), 0);
    let report = backup.finish(|_, _| {
        steps += 1;
        wait_until("the load", || clock.load(SeqCst) > after + 40 * steps);
        Ok(())
    });
    Ok((report?, before..=after))
}

/// `meanwhile` is called after each step of the load.
fn take_under_load(
    sites: &[Site],
    vault: &Vault,
    (load, clock): (&mut Load, &AtomicU64),
    mut meanwhile: impl FnMut(&mut Load),
) -> Result<Taken> {
    thread::scope(|scope| {
        let taking = scope.spawn(|| take(sites, vault, clock));
        while !taking.is_finished() {
            load.step();
            meanwhile(load);
        }
        taking.join().unwrap()
    })
}

#[track_caller]
fn assert_restores(load: &Load, (report, window): &Taken) {
    let images = Vec::from_iter(report.disks.iter().map(restore));
    load.assert_one_instant(&images, window.clone());
}

/// Stops the load, and checks that the disks have lost nothing.
fn assert_whole(mut load: Load, sites: &[Site], daemons: &mut [Process]) {
    let now = load.stop();
    daemons
        .iter_mut()
        .for_each(|it| assert!(it.terminate().success()));
    load.assert_one_instant(&Vec::from_iter(sites.iter().map(Site::contents)), now..=now);
}

fn three_backups_restore_to_their_instants(kinds: [Kind; 2]) {
    let (sites, vault) = (kinds.map(|kind| Site::empty(kind, SIZE)), Vault::new());
    let mut daemons = sites.each_ref().map(|site| site.start(&FLAGS));
    let clock = AtomicU64::new(0);
    let mut load = Load::start(&sites, &clock);
    for phase in 1..4 {
        (0..100).for_each(|_| load.step());
        load.phase = phase;
    }
    // Between any two instants, a third of each disk stays as it is.
    let backups = [0, 1, 2].map(|phase| {
        load.phase = phase;
        (0..50).for_each(|_| load.step());
        take_under_load(&sites, &vault, (&mut load, &clock), |_| ()).unwrap()
    });
    for (number, taken) in backups.iter().enumerate() {
        for disk in &taken.0.disks {
            assert_eq!(disk.base.is_some(), number > 0, "{disk:?}");
            assert!(number == 0 || disk.bytes_read < SIZE - MIB, "{disk:?}");
        }
        assert_restores(&load, taken);
    }
    assert_whole(load, &sites, &mut daemons);
}

#[test]
fn a_full_and_two_incremental_backups_of_cached_disks_restore_to_their_instants() {
    three_backups_restore_to_their_instants([Kind::Mmap, Kind::Qcow2]);
    three_backups_restore_to_their_instants([Kind::Uring, Kind::Qcow2Mmap]);
}

#[test]
fn a_full_and_two_incremental_backups_of_direct_disks_restore_to_their_instants() {
    three_backups_restore_to_their_instants([Kind::UringDirect, Kind::Qcow2Direct]);
}

fn survives_kills(kills: usize) {
    let sites = [
        Site::empty(Kind::UringDirect, SIZE),
        Site::bare(Kind::Qcow2),
    ];
    // The load's zeros free such small clusters, so its writes never cease to allocate.
    sites[1].run(&format!(
        "qemu-img create -f qcow2 -o cluster_size=1024 disk.img {SIZE}"
    ));
    let vault = Vault::new();
    let mut daemons = sites.each_ref().map(|site| site.start(&FLAGS));
    let (clock, mut random) = (AtomicU64::new(0), fastrand::Rng::with_seed(1));
    let mut load = Load::start(&sites, &clock);
    let (mut killed, mut whole, mut failed) = (0, 0, 0);
    while killed < kills {
        load.phase += 1;
        // Every third backup is left alone. The others are hit at any time from their start on.
        let mut due = match load.phase % 3 {
            0 => u32::MAX,
            _ => 1 << random.u32(..7),
        };
        let taken = take_under_load(&sites, &vault, (&mut load, &clock), |load| {
            due = due.wrapping_sub(1);
            if due == 0 {
                let disk = random.usize(..2);
                daemons[disk].kill();
                daemons[disk] = sites[disk].start(&FLAGS);
                load.reconnect(disk, &sites[disk]);
                killed += 1;
            }
        });
        match taken {
            Ok(taken) => {
                assert_restores(&load, &taken);
                whole += 1;
            }
            Err(error) => {
                assert!(!load.phase.is_multiple_of(3), "{error}");
                failed += 1;
            }
        }
        assert_eq!(vault.count(), whole);
    }
    assert!(whole > 0 && failed > 0, "{whole} and {failed}");
    assert_whole(load, &sites, &mut daemons);
}

#[test]
fn kills_during_backups_lose_nothing_and_leave_no_partial_backup() {
    survives_kills(6);
}

#[test]
#[ignore = "a soak"]
fn soak_200_kills_during_backups_lose_nothing() {
    survives_kills(200);
}

#[test]
fn a_guest_of_qemu_verifies_its_writes_while_it_is_backed_up() {
    let (site, vault) = (Site::empty(Kind::Qcow2, 8 * MIB), Vault::new());
    let _daemon = site.start(&[]);
    let machine = Qemu::new().vhost_user("disk", &site.socket);
    let mut guest = machine
        .device("vhost-user-blk-pci,chardev=disk")
        .program("fio")
        .boot();
    let mut pass = |pattern: u8| {
        guest.run(&format!(
            "fio --name=verify --filename=/dev/vda --direct=1 --ioengine=libaio --iodepth=32 \
             --rw=randwrite --bs=16k --size=4m --offset={pattern}m --verify=pattern \
             --verify_pattern={pattern} --verify_fatal=1 --verify_state_save=0"
        ));
        site.contents()
    };
    let mut before = pass(1);
    for pattern in [2, 3] {
        let backup = vault.start(&site);
        let after = pass(pattern);
        let report = finish(backup);
        assert_eq!(report.base.is_some(), pattern == 3);
        assert_same(&restore(&report), &std::mem::replace(&mut before, after));
    }
}
