//! What many queues cost, used and unused.

use khv_rig::{Options, Process};

use crate::driver::*;
use crate::site::{Kind, MIB, Site};

/// How many threads it has, how many rings, and how often it has the image open.
fn belongings(daemon: &Process) -> [usize; 3] {
    daemon.wait_until_idle();
    let list = |what| std::fs::read_dir(format!("/proc/{}/{what}", daemon.id())).unwrap();
    let open = |name| {
        let files = list("fd").flat_map(|entry| entry?.path().read_link());
        files.filter(|file| file.ends_with(name)).count()
    };
    [
        list("task").count(),
        open("anon_inode:[io_uring]"),
        open("disk.img"),
    ]
}

#[test]
fn queues_that_are_not_used_take_no_threads_rings_or_files() {
    for kind in [Kind::Mmap, Kind::Uring, Kind::Qcow2] {
        let site = Site::empty(kind, MIB);
        let [few, many] = ["16", "256"].map(|queues| {
            let mut daemon = site.start(&["--queues", queues]);
            let found = belongings(&daemon);
            daemon.terminate();
            found
        });
        assert_eq!(few, many);
    }
}

#[test]
fn more_queues_than_there_are_rings_are_served_at_once() {
    const QUEUES: usize = 24;
    for kind in [Kind::Uring, Kind::UringDirect] {
        let site = Site::empty(kind, MIB);
        let (_daemon, queues) = (site.start(&["--queues", "24"]), QUEUES);
        let mut driver = Driver::with(
            &site.socket,
            Options {
                queues,
                ..options()
            },
        );
        let mut on_every_queue = |post: &dyn Fn(&mut Driver, u8) -> Ticket| {
            let tickets = (0..4 * QUEUES).map(|block| {
                driver.queue = block % QUEUES;
                post(&mut driver, block as u8)
            });
            let tickets: Vec<_> = tickets.collect();
            driver.kick();
            driver.expect(tickets, OK)
        };
        on_every_queue(&|driver, block| driver.post_write(u64::from(block) * 8, &[block; 4096]));
        on_every_queue(&|driver, _| driver.post(&header(FLUSH, 0), 0));
        let read =
            on_every_queue(&|driver, block| driver.post(&header(IN, u64::from(block) * 8), 4096));
        for (block, data) in read.iter().enumerate() {
            assert_same(data, &[block as u8; 4096]);
        }
    }
}
