//! A load on several disks that verifies its reads, and can tell whether images show one instant.
//!
//! Each lane has one request at a time, on stripes that share blocks with other lanes' stripes. A
//! clock counts up whenever a request is made or seen to complete.

use std::collections::HashMap;
use std::ops::{Range, RangeInclusive};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use khv_rig::{Base, Buffer, Frontend, Options};

use crate::driver::*;
use crate::site::{MIB, Site};

pub const SIZE: u64 = 6 * MIB;
const SECTORS: usize = SIZE as usize / 512;
const LANES: usize = 8;
const STRIPE: usize = 12;

/// It gives `sectors` the contents of `stamp`, where 0 is zeros.
struct Change {
    sectors: Range<usize>,
    stamp: u64,
    issued: u64,
    completed: u64,
}

struct Lane {
    /// The header, the data and the status.
    buffers: [u64; 3],
    changes: Vec<Change>,
    /// What the read that is under way must return.
    expected: Option<Vec<u8>>,
}

struct Disk {
    frontend: Frontend,
    lanes: Vec<Lane>,
    by_head: HashMap<(usize, u16), usize>,
    stamps: Vec<u64>,
}

pub struct Load<'a> {
    disks: Vec<Disk>,
    clock: &'a AtomicU64,
    /// It picks the third of each disk that is changed.
    pub phase: usize,
    random: fastrand::Rng,
}

fn sector(number: usize, stamp: u64) -> Vec<u8> {
    let word = if stamp == 0 {
        0
    } else {
        stamp << 16 | number as u64
    };
    word.to_le_bytes().repeat(64)
}

impl<'a> Load<'a> {
    /// The disks must be empty.
    pub fn start(sites: &[Site], clock: &'a AtomicU64) -> Self {
        let disk = |site: &Site| {
            let frontend = Frontend::start(
                &site.socket,
                Options {
                    queues: 2,
                    ..options()
                },
            );
            let lane = |_| Lane {
                buffers: [32, STRIPE * 512, 1].map(|len| frontend.memory.alloc(len)),
                changes: Vec::new(),
                expected: None,
            };
            Disk {
                lanes: (0..LANES).map(lane).collect(),
                frontend,
                by_head: HashMap::new(),
                stamps: vec![0; SECTORS],
            }
        };
        let mut load = Self {
            disks: sites.iter().map(disk).collect(),
            clock,
            phase: 0,
            random: fastrand::Rng::with_seed(1),
        };
        (0..sites.len() * LANES).for_each(|it| load.issue(it / LANES, it % LANES));
        load
    }

    fn issue(&mut self, disk: usize, number: usize) {
        let (disk, random) = (&mut self.disks[disk], &mut self.random);
        let stripes = std::iter::repeat_with(|| random.usize(..SECTORS / STRIPE / LANES));
        let mut starts = stripes.map(|it| (it * LANES + number) * STRIPE);
        let stripe = starts
            .find(|start| start / 1024 % 3 == self.phase % 3)
            .unwrap();
        let start = stripe + random.usize(..STRIPE);
        let sectors = start..random.usize(start + 1..=stripe + STRIPE);
        let (lane, memory) = (&mut disk.lanes[number], &disk.frontend.memory);
        let ([head, data, status], len) = (lane.buffers, sectors.len() as u32 * 512);
        let contents = |stamps: &[u64]| {
            Vec::from_iter(sectors.clone().map(|it| sector(it, stamps[it]))).concat()
        };

        let (issued, kind) = (self.clock.fetch_add(1, SeqCst) + 1, random.u32(..10));
        lane.expected = (kind < 3).then(|| contents(&disk.stamps));
        if lane.expected.is_none() {
            let stamp = if kind == 3 { 0 } else { issued };
            disk.stamps[sectors.clone()].fill(stamp);
            lane.changes.push(Change {
                sectors: sectors.clone(),
                stamp,
                issued,
                completed: u64::MAX,
            });
        }
        let (request, buffer) = match kind {
            ..3 => (header(IN, start as u64), Some(Buffer::writable(data, len))),
            3 => (range(WRITE_ZEROES, start as u64, len / 512, UNMAP), None),
            _ => {
                memory.write(data, &contents(&disk.stamps));
                (header(OUT, start as u64), Some(Buffer::readable(data, len)))
            }
        };
        memory.write(head, &request);
        memory.write(status, &[POISON]);
        let mut buffers = vec![Buffer::readable(head, request.len() as u32)];
        buffers.extend(buffer.into_iter().chain([Buffer::writable(status, 1)]));
        let ring = &mut disk.frontend.rings[number % 2];
        disk.by_head
            .insert((number % 2, ring.add(&buffers)), number);
        ring.kick();
    }

    /// Waits for a completion, checks it, and gives its lane.
    fn reap(&mut self, disk: usize, queue: usize) -> usize {
        let disk = &mut self.disks[disk];
        let used = disk.frontend.rings[queue].wait();
        let number = disk.by_head.remove(&(queue, used.head)).unwrap();
        let (lane, memory) = (&mut disk.lanes[number], &disk.frontend.memory);
        let now = self.clock.fetch_add(1, SeqCst) + 1;
        assert_eq!(memory.read_vec(lane.buffers[2], 1), [OK]);
        match &lane.expected {
            Some(bytes) => assert_same(&memory.read_vec(lane.buffers[1], bytes.len()), bytes),
            None => lane.changes.last_mut().unwrap().completed = now,
        }
        number
    }

    /// Completes a request of every queue, and makes another.
    pub fn step(&mut self) {
        for (disk, queue) in (0..self.disks.len() * 2).map(|it| (it / 2, it % 2)) {
            let lane = self.reap(disk, queue);
            self.issue(disk, lane);
        }
    }

    pub fn reconnect(&mut self, disk: usize, site: &Site) {
        self.disks[disk]
            .frontend
            .reconnect(&site.socket, Base::Used);
    }

    /// Waits for all requests, and gives the time.
    pub fn stop(&mut self) -> u64 {
        for (disk, queue) in (0..self.disks.len() * 2).map(|it| (it / 2, it % 2)) {
            while self.disks[disk].frontend.rings[queue].outstanding() > 0 {
                self.reap(disk, queue);
            }
        }
        self.clock.load(SeqCst)
    }

    /// Checks that there is one moment in `window` at which every disk could have held its image:
    /// with all changes that had completed by then, and none that were made later.
    #[track_caller]
    pub fn assert_one_instant(&self, images: &[Vec<u8>], window: RangeInclusive<u64>) {
        assert_eq!(images.len(), self.disks.len());
        let mut moments = Vec::from_iter(window.clone());
        for (disk, image) in self.disks.iter().zip(images) {
            assert_eq!(image.len() as u64, SIZE);
            let stamp = |(number, bytes): (usize, &[u8])| {
                let stamp = u64::from_le_bytes(bytes[..8].try_into().unwrap()) >> 16;
                assert!(bytes == sector(number, stamp), "sector {number} is torn");
                stamp
            };
            let stamps = Vec::from_iter(image.chunks(512).enumerate().map(stamp));
            for (number, lane) in disk.lanes.iter().enumerate() {
                let spans = lane.spans(number, &stamps);
                moments.retain(|moment| spans.iter().any(|span| span.contains(moment)));
                assert!(
                    !moments.is_empty(),
                    "lane {number} is at {spans:?}, unlike others in {window:?}"
                );
            }
        }
    }
}

impl Lane {
    /// The times at which the lane's stripes could have held `image`.
    fn spans(&self, number: usize, image: &[u64]) -> Vec<Range<u64>> {
        let own = (0..SECTORS).filter(|it| it / STRIPE % LANES == number);
        let mut wrong = own.filter(|&it| image[it] != 0).count();
        let (mut stamps, mut spans, mut since) = (vec![0; SECTORS], Vec::new(), 0);
        for change in &self.changes {
            spans.extend((wrong == 0).then_some(since..change.completed));
            for it in change.sectors.clone() {
                wrong += usize::from(change.stamp != image[it]);
                wrong -= usize::from(std::mem::replace(&mut stamps[it], change.stamp) != image[it]);
            }
            since = change.issued;
        }
        spans.extend((wrong == 0).then_some(since..u64::MAX));
        spans
    }
}
