//! `kill -9` and resets, with the rings full of verified I/O.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use khv_rig::{Base, Buffer, Frontend, Options};

use crate::driver::*;
use crate::site::{Kind, MIB, Site, noise};

const LANES: u64 = 32;
const BLOCK: usize = 4096;
/// Blocks lie this far apart, so that on qcow2 each needs a cluster of its own.
const SPACING: u64 = 64 << 10;
const BLOCKS_PER_LANE: u64 = 64;
const SIZE: u64 = LANES * BLOCKS_PER_LANE * SPACING;

/// One request at a time, on blocks that no other lane touches.
struct Lane {
    header: u64,
    data: u64,
    status: u64,
    /// What the read that is under way must return.
    expected: Option<Vec<u8>>,
}

/// Random reads, writes and zeroings that keep two queues busy.
struct Load {
    frontend: Frontend,
    lanes: Vec<Lane>,
    by_head: HashMap<(usize, u16), usize>,
    /// The seed of each block's contents. The others are zeros.
    seeds: HashMap<u64, u64>,
    random: fastrand::Rng,
}

impl Load {
    fn new(site: &Site) -> Self {
        let frontend = Frontend::start(
            &site.socket,
            Options {
                queues: 2,
                ..options()
            },
        );
        let alloc = |len| frontend.memory.alloc(len);
        let lane = |_| Lane {
            header: alloc(32),
            data: alloc(BLOCK),
            status: alloc(1),
            expected: None,
        };
        Self {
            lanes: (0..LANES).map(lane).collect(),
            frontend,
            by_head: HashMap::new(),
            seeds: HashMap::new(),
            random: fastrand::Rng::with_seed(1),
        }
    }

    fn contents(&self, block: u64) -> Vec<u8> {
        self.seeds
            .get(&block)
            .map_or(vec![0; BLOCK], |&seed| noise(seed, BLOCK))
    }

    fn issue(&mut self, number: usize) {
        let block = self.random.u64(..BLOCKS_PER_LANE) * LANES + number as u64;
        let (sector, old) = (block * SPACING / 512, self.contents(block));
        let (lane, memory) = (&mut self.lanes[number], &self.frontend.memory);
        lane.expected = None;
        let (request, data) = match self.random.u32(..40) {
            0 => (header(FLUSH, 0), None),
            1..4 => {
                self.seeds.remove(&block);
                (
                    range(WRITE_ZEROES, sector, SPACING as u32 / 512, UNMAP),
                    None,
                )
            }
            4..24 => {
                let seed = self.random.u64(..);
                self.seeds.insert(block, seed);
                memory.write(lane.data, &noise(seed, BLOCK));
                (
                    header(OUT, sector),
                    Some(Buffer::readable(lane.data, BLOCK as u32)),
                )
            }
            _ => {
                lane.expected = Some(old);
                memory.fill(lane.data, BLOCK, POISON);
                (
                    header(IN, sector),
                    Some(Buffer::writable(lane.data, BLOCK as u32)),
                )
            }
        };
        memory.write(lane.header, &request);
        memory.write(lane.status, &[POISON]);
        let ends = [
            Buffer::readable(lane.header, request.len() as u32),
            Buffer::writable(lane.status, 1),
        ];
        let buffers: Vec<_> = [Some(ends[0]), data, Some(ends[1])]
            .into_iter()
            .flatten()
            .collect();
        let ring = &mut self.frontend.rings[number % 2];
        self.by_head
            .insert((number % 2, ring.add(&buffers)), number);
        ring.kick();
    }

    fn fill(&mut self) {
        (0..self.lanes.len()).for_each(|lane| self.issue(lane));
    }

    /// Waits for a completion and checks it. The ring itself panics at a double one.
    fn reap(&mut self, queue: usize) -> usize {
        let used = self.frontend.rings[queue].wait();
        let number = self.by_head.remove(&(queue, used.head)).unwrap();
        let (lane, memory) = (&self.lanes[number], &self.frontend.memory);
        assert_eq!(memory.read_vec(lane.status, 1), [OK]);
        if let Some(expected) = &lane.expected {
            assert_same(&memory.read_vec(lane.data, BLOCK), expected);
        }
        number
    }

    /// Returns at a random moment of a busy daemon's work.
    fn run(&mut self) {
        for turn in 0..self.random.usize(2..200) {
            let lane = self.reap(turn % 2);
            self.issue(lane);
        }
        let end = Instant::now() + Duration::from_micros(self.random.u64(..300));
        while Instant::now() < end {}
    }

    fn settle(&mut self) {
        for queue in 0..2 {
            while self.frontend.rings[queue].outstanding() > 0 {
                self.reap(queue);
            }
        }
    }

    fn verify(mut self, site: &Site) {
        self.settle();
        self.frontend.disconnect();
        let mut driver = Driver::start(&site.socket);
        for block in 0..LANES * BLOCKS_PER_LANE {
            driver.assert_holds(block * SPACING / 512, &self.contents(block));
        }
    }
}

fn survives_kills(site: &Site, rounds: usize) {
    let flags = ["--queues", "2", "--lock-timeout", "1min"];
    let mut daemon = site.start(&flags);
    let mut load = Load::new(site);
    load.fill();
    for round in 0..rounds {
        load.run();
        daemon.kill();
        if site.kind.is_qcow2() {
            site.has_leaks();
        }
        daemon = site.start(&flags);
        load.frontend
            .reconnect(&site.socket, [Base::Available, Base::Used][round % 2]);
    }
    load.verify(site);
    assert!(daemon.terminate().success());
    assert!(!site.kind.is_qcow2() || !site.has_leaks());
}

/// With tiny clusters, most writes also make an L2 table, and the refcount table has to move.
fn tiny_clusters() -> Site {
    let site = Site::bare(Kind::Qcow2);
    site.run(&format!(
        "qemu-img create -f qcow2 -o cluster_size=512,refcount_bits=64 disk.img {}M",
        SIZE / MIB
    ));
    site
}

/// Each first write copies from the backing file. Its tables call all of its zeros data.
fn overlay(kind: Kind, options: &str) -> Site {
    let site = Site::bare(kind);
    site.run(&format!(
        "qemu-img create -f qcow2 -o preallocation=metadata base.img {SIZE}
         qemu-img create -f qcow2 -o {options} -b base.img -F qcow2 disk.img"
    ));
    site
}

#[test]
fn after_kill_9_an_overlay_has_every_write_that_copied_from_its_backing_file() {
    survives_kills(&overlay(Kind::Qcow2Direct, "extended_l2=on"), 10);
    survives_kills(&overlay(Kind::Qcow2Mmap, "compat=0.10"), 10);
}

#[test]
#[ignore = "a soak"]
fn soak_allocating_writes_survive_200_kills() {
    // A fresh image now and then keeps most of the writes allocating.
    for _ in 0..2 {
        for site in [
            Site::empty(Kind::Qcow2Direct, SIZE),
            tiny_clusters(),
            overlay(Kind::Qcow2, "cluster_size=64k"),
            overlay(Kind::Qcow2Direct, "extended_l2=on"),
            overlay(Kind::Qcow2Mmap, "compat=0.10"),
        ] {
            survives_kills(&site, 20);
        }
    }
}

#[test]
fn after_kill_9_each_request_completes_once_and_no_write_is_lost() {
    Kind::RAW
        .into_iter()
        .for_each(|kind| survives_kills(&Site::empty(kind, SIZE), 10));
}

#[test]
fn after_kill_9_a_qcow2_image_has_every_write_and_no_error_and_its_leaks_are_reclaimed() {
    for site in [
        Site::empty(Kind::Qcow2, SIZE),
        Site::empty(Kind::Qcow2Direct, SIZE),
        tiny_clusters(),
    ] {
        survives_kills(&site, 10);
    }
}

#[test]
#[ignore = "a soak"]
fn soak_every_engine_survives_200_kills() {
    for site in Kind::all()
        .map(|kind| Site::empty(kind, SIZE))
        .chain([tiny_clusters()])
    {
        survives_kills(&site, 200);
    }
}

#[test]
fn a_stopped_ring_has_nothing_in_flight_and_resumes_where_it_was() {
    for kind in [Kind::UringDirect, Kind::Qcow2] {
        let site = Site::empty(kind, SIZE);
        let _daemon = site.start(&["--queues", "2"]);
        let mut load = Load::new(&site);
        load.fill();
        for _ in 0..10 {
            load.run();
            let base = load.frontend.stop_ring(0);
            assert_eq!(base, load.frontend.rings[0].used_index());
            load.frontend.start_ring(0, Base::At(base));
        }
        load.verify(&site);
    }
}
