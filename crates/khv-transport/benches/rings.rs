//! What the ring itself costs: a device that reads a header and writes a status, against the same
//! device on virtio-queue. Driver and device spin, each on its own CPU.

use std::hint::black_box;
use std::io::{self, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use khv_rig::bench::{self, Bench, Sample};
use khv_rig::{Buffer, Ring, feature};
use khv_transport::vm_memory::{Bytes, GuestAddress};
use khv_transport::{
    Activation, Device, Handler, Layout, Memory, Options, Poll, Queue, QueueConfig, Runner, Wake,
};
use virtio_queue::{QueueOwnedT, QueueT};

const SIZE: u16 = 256;
const FEATURES: u64 = feature::VERSION_1 | feature::EVENT_IDX;

struct Null;

impl Device for Null {
    fn id(&self) -> u32 {
        2
    }

    fn handler(&self, _: &Activation) -> io::Result<Box<dyn Handler>> {
        Ok(Box::new(Null))
    }
}

impl Handler for Null {
    fn process(&mut self, queues: &mut [Queue], _: &mut Wake) -> io::Result<()> {
        while let Some(chain) = queues[0].pop() {
            black_box(chain.reader().read_array::<16>());
            chain.writer().skip(4096).write_all(&[0])?;
            queues[0].complete(chain, 1);
        }
        Ok(())
    }
}

fn drive(memory: &khv_rig::Memory, ring: &mut Ring, depth: usize, duration: Duration) -> Sample {
    let request = |_| {
        let base = memory.alloc(8192);
        [
            Buffer::readable(base, 16),
            Buffer::writable(base + 4096, 4096),
            Buffer::writable(base + 16, 1),
        ]
    };
    let requests: Vec<_> = (0..depth).map(request).collect();
    let (start, mut sent) = (Instant::now(), 0);
    while start.elapsed() < duration {
        for _ in 0..100 {
            while ring.outstanding() < depth {
                ring.add(&requests[sent % depth]);
                sent += 1;
            }
            ring.disable_interrupts();
            ring.publish();
            ring.spin();
            while ring.pop().is_some() {}
        }
    }
    Sample::new(sent as f64 / start.elapsed().as_secs_f64())
}

fn ours(depth: usize, duration: Duration) -> Sample {
    let memory = khv_rig::Memory::new(16 << 20);
    let mut ring = Ring::new(&memory, SIZE, FEATURES);
    let options = Options {
        poll: Poll::Always,
        on_worker_start: Some(Arc::new(|_| {
            bench::pin_daemon();
            Ok(())
        })),
        ..Options::default()
    };
    let mut runner = Runner::new(
        Arc::new(Null),
        Memory::new(memory.mapping().clone()),
        options,
    );
    let config = QueueConfig {
        layout: Layout {
            size: SIZE,
            descriptors: ring.layout().descriptors,
            available: ring.layout().available,
            used: ring.layout().used,
        },
        kick: ring.kick_fd.try_clone().unwrap(),
        call: ring.call_fd.try_clone().ok(),
        error: None,
    };
    runner.set_features(FEATURES).unwrap();
    runner.start_queue(0, config).unwrap();
    drive(&memory, &mut ring, depth, duration)
}

/// Takes the descriptors as they come, which is faster than virtio-queue's `Reader` and `Writer`.
fn peer(depth: usize, duration: Duration) -> Sample {
    let memory = khv_rig::Memory::new(16 << 20);
    let mut ring = Ring::new(&memory, SIZE, FEATURES);
    let (layout, guest, done) = (ring.layout(), memory.mapping(), AtomicBool::new(false));
    let device = || {
        bench::pin_daemon();
        let mut queue = virtio_queue::Queue::new(SIZE).unwrap();
        queue
            .try_set_desc_table_address(GuestAddress(layout.descriptors))
            .unwrap();
        queue
            .try_set_avail_ring_address(GuestAddress(layout.available))
            .unwrap();
        queue
            .try_set_used_ring_address(GuestAddress(layout.used))
            .unwrap();
        queue.set_event_idx(true);
        queue.set_ready(true);
        let mut heads = Vec::new();
        while !done.load(Relaxed) {
            for mut chain in queue.iter(guest).unwrap() {
                heads.push(chain.head_index());
                black_box(
                    guest
                        .read_obj::<[u8; 16]>(chain.next().unwrap().addr())
                        .unwrap(),
                );
                guest.write_obj(0u8, chain.last().unwrap().addr()).unwrap();
            }
            if !heads.is_empty() {
                heads
                    .drain(..)
                    .for_each(|head| queue.add_used(guest, head, 1).unwrap());
                black_box(queue.needs_notification(guest).unwrap());
            }
        }
    };
    std::thread::scope(|scope| {
        scope.spawn(device);
        let sample = drive(&memory, &mut ring, depth, duration);
        done.store(true, Relaxed);
        sample
    })
}

fn main() {
    bench::pin_client();
    let mut bench = Bench::new("rings");
    for depth in [1, 32] {
        bench
            .case(&format!("three descriptors, depth {depth}"), "requests/s")
            .contender("khv-transport", |duration| ours(depth, duration))
            .contender("virtio-queue", |duration| peer(depth, duration))
            .compare("khv-transport", "virtio-queue")
            .run();
    }
    bench.finish();
}
