//! Requests that touch the same blocks at the same time.

use khv_rig::Options;
use nix::libc;

use crate::driver::*;
use crate::gate::Gate;
use crate::site::{Kind, MIB, Site, daemon, noise};
use crate::storage::LoopDevice;

fn with_queues(site: &Site, queues: usize) -> Driver {
    Driver::with(
        &site.socket,
        Options {
            queues,
            ..options()
        },
    )
}

#[test]
fn direct_changes_that_share_a_block_keep_each_others_bytes_on_any_queues() {
    let device = LoopDevice::new("1M", "1M", 4096);
    for engine in ["io_uring", "sync"] {
        let site = Site::bare(Kind::Uring);
        std::fs::write(&device.0, vec![1; MIB as usize]).unwrap();
        let flags = ["--direct", "--queues", "2", "--engine", engine];
        let mut daemon = site.spawn(daemon(&device.0, &site.socket).args(flags));
        let mut driver = with_queues(&site, 2);
        for first in (0..2048).step_by(256) {
            let mut tickets = Vec::new();
            // Each pair of blocks gets a change that ends within the second, and one for the rest.
            for sector in (first..first + 256).step_by(16) {
                driver.queue = 0;
                tickets.push(driver.post_write(sector, &[2; 4096]));
                tickets.push(driver.post(&range(WRITE_ZEROES, sector + 4, 8, 0), 0));
                driver.queue = sector as usize / 16 % 2;
                tickets.push(driver.post_write(sector + 12, &[3; 2048]));
            }
            driver.kick();
            driver.expect(tickets, OK);
        }
        let pair = [[2; 2048], [0; 2048], [0; 2048], [3; 2048]].concat();
        driver.assert_holds(0, &pair.repeat(128));
        daemon.terminate();
    }
}

#[test]
fn overlapping_changes_of_one_batch_take_effect_in_its_order() {
    // The last block is partial, and so is the last sector.
    const LEN: usize = 17 * 512 + 100;
    for kind in Kind::RAW {
        let mut model = noise(0, LEN);
        let site = Site::holding(kind, &model);
        model.resize(18 * 512, 0);
        let (_daemon, mut driver) = site.serve(&[]);
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..16 {
            let mut tickets = Vec::new();
            for _ in 0..16 {
                let start = random.usize(..18);
                let sectors = random.usize(1..=18 - start);
                let bytes = &mut model[start * 512..][..sectors * 512];
                tickets.push(if random.bool() {
                    random.fill(bytes);
                    driver.post_write(start as u64, bytes)
                } else {
                    bytes.fill(0);
                    let flags = random.u32(..=UNMAP);
                    driver.post(&range(WRITE_ZEROES, start as u64, sectors as u32, flags), 0)
                });
            }
            driver.kick();
            driver.expect(tickets, OK);
            driver.assert_holds(0, &model);
        }
        assert!(site.image.metadata().unwrap().len() <= 18 * 512);
    }
}

#[test]
fn a_direct_write_waits_for_an_overlapping_one_on_another_queue() {
    let site = Site::empty(Kind::SyncDirect, MIB);
    let mut command = site.command(&["--queues", "2"]);
    let (_daemon, gate) = Gate::start(&site, &mut command, libc::SYS_pwritev);
    let mut driver = with_queues(&site, 2);
    let first = driver.post_write(0, &[1; 8192]);
    driver.kick();
    let stalled = gate.next();
    driver.queue = 1;
    let second = driver.post_write(8, &[2; 8192]);
    driver.assert_holds(1024, &[0; 4096]);
    assert!(!gate.has_call());

    gate.allow(stalled);
    gate.allow(gate.next());
    driver.expect([first, second], OK);
    driver.assert_holds(0, &[[1; 4096], [2; 4096], [2; 4096]].concat());
}
