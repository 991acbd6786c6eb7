//! A libblkio client that keeps a number of requests in flight.

use std::mem::MaybeUninit;
use std::path::Path;
use std::time::{Duration, Instant};

use blkio::{Blkio, Blkioq, Completion, ReqFlags};

const MAX_DEPTH: usize = 32;

/// qemu-img's default.
pub const CLUSTER: u64 = 64 << 10;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Order {
    Random,
    Sequential,
    /// Each request goes to another cluster, all over the disk. The run ends with the last.
    FreshClusters,
}

#[derive(Clone, Copy)]
pub struct Workload {
    pub order: Order,
    pub write: bool,
    pub block: usize,
    pub depth: usize,
    /// Poll for completions, instead of sleeping until an interrupt.
    pub spin: bool,
}

pub struct Client {
    queue: Blkioq,
    buffers: *mut u8,
    workload: Workload,
    blocks: u64,
    issued: u64,
    random: fastrand::Rng,
    _blkio: Blkio,
}

impl Client {
    pub fn of_daemon(socket: &Path, workload: Workload) -> Self {
        Self::start(
            Blkio::new("virtio-blk-vhost-user").unwrap(),
            socket,
            workload,
        )
    }

    /// Direct I/O on the image itself, with no daemon.
    pub fn of_file(image: &Path, workload: Workload) -> Self {
        let mut blkio = Blkio::new("io_uring").unwrap();
        blkio.set_bool("direct", true).unwrap();
        Self::start(blkio, image, workload)
    }

    fn start(mut blkio: Blkio, path: &Path, workload: Workload) -> Self {
        blkio.set_str("path", path.to_str().unwrap()).unwrap();
        blkio.connect().unwrap();
        if workload.spin {
            blkio.set_i32("num-queues", 0).unwrap();
            blkio.set_i32("num-poll-queues", 1).unwrap();
        }
        let started = blkio.start().unwrap();
        let region = blkio
            .alloc_mem_region(workload.depth * workload.block)
            .unwrap();
        blkio.map_mem_region(&region).unwrap();
        let buffers = region.addr as *mut u8;
        // SAFETY: the region is ours, and no request uses it yet.
        unsafe { buffers.write_bytes(0x5a, region.len) };
        let mut client = Self {
            queue: started
                .queues
                .into_iter()
                .chain(started.poll_queues)
                .next()
                .unwrap(),
            buffers,
            workload,
            blocks: blkio.get_u64("capacity").unwrap() / workload.block as u64,
            issued: 0,
            random: fastrand::Rng::new(),
            _blkio: blkio,
        };
        (0..workload.depth).for_each(|slot| client.issue(slot));
        client
    }

    fn clusters(&self) -> u64 {
        self.blocks * self.workload.block as u64 / CLUSTER
    }

    fn is_spent(&self) -> bool {
        self.workload.order == Order::FreshClusters && self.issued >= self.clusters()
    }

    fn issue(&mut self, slot: usize) {
        let len = self.workload.block;
        let offset = match self.workload.order {
            Order::Random => self.random.u64(..self.blocks) * len as u64,
            Order::Sequential => self.issued % self.blocks * len as u64,
            // The factor is a prime, so no cluster comes twice.
            Order::FreshClusters => self.issued * 2_654_435_761 % self.clusters() * CLUSTER,
        };
        self.issued += 1;
        let buffer = self.buffers.wrapping_add(slot * len);
        match self.workload.write {
            true => self
                .queue
                .write(offset, buffer, len, slot, ReqFlags::empty()),
            false => self
                .queue
                .read(offset, buffer, len, slot, ReqFlags::empty()),
        }
    }

    /// Waits for at least `least` completions, and returns their slots.
    fn reap(&mut self, least: usize) -> impl Iterator<Item = usize> + use<> {
        let mut completions = [const { MaybeUninit::<Completion>::uninit() }; MAX_DEPTH];
        let count = self
            .queue
            .do_io(&mut completions, least, None, None)
            .unwrap();
        completions.into_iter().take(count).map(|completion| {
            // SAFETY: `do_io` has filled the first `count`.
            let completion = unsafe { completion.assume_init() };
            assert_eq!(completion.ret, 0);
            completion.user_data
        })
    }

    /// Discards a cluster and writes to another. Returns how long the write took. The depth must be 1.
    pub fn write_after_discard(&mut self, discarded: u64, written: u64) -> Duration {
        let none = ReqFlags::empty();
        self.reap(1).for_each(drop);
        self.queue.discard(discarded * CLUSTER, CLUSTER, 0, none);
        self.reap(1).for_each(drop);
        // SAFETY: no request uses the buffer. A read may have left zeros, which would allocate nothing.
        unsafe { self.buffers.write_bytes(0x5a, self.workload.block) };
        let (start, len) = (Instant::now(), self.workload.block);
        (self.queue).write(written * CLUSTER, self.buffers, len, 0, none);
        self.reap(1).for_each(drop);
        let elapsed = start.elapsed();
        self.issue(0);
        elapsed
    }

    /// Returns how many requests completed.
    pub fn run(&mut self, duration: Duration) -> u64 {
        let (start, mut completed) = (Instant::now(), 0);
        while start.elapsed() < duration && !self.is_spent() {
            for slot in self.reap(1) {
                self.issue(slot);
                completed += 1;
            }
        }
        completed
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            self.reap(self.workload.depth).for_each(drop);
        }
    }
}
