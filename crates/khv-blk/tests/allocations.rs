//! Counting allocations takes a program of its own.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use khv_blk::{Config, Disk, Engine};
use khv_rig::{Buffer, Ring};
use khv_transport::{Memory, Options, QueueConfig, Runner};

struct Counting(AtomicUsize);

#[global_allocator]
static ALLOCATOR: Counting = Counting(AtomicUsize::new(0));

// SAFETY: it passes everything on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        self.0.fetch_add(1, Relaxed);
        // SAFETY: the caller's contract is the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's contract is the same.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[test]
fn a_warm_queue_allocates_nothing_for_reads_writes_and_flushes() {
    let on_disk = env!("CARGO_TARGET_TMPDIR");
    for (folder, engine, direct) in [
        ("/dev/shm", Engine::Mmap, false),
        (on_disk, Engine::IoUring, false),
        (on_disk, Engine::IoUring, true),
        (on_disk, Engine::Sync, true),
    ] {
        let image = tempfile::NamedTempFile::new_in(folder).unwrap();
        std::fs::write(&image, vec![1; 1 << 20]).unwrap();
        let mut config = Config::default();
        (config.engine, config.direct) = (Some(engine), direct);
        let disk = Arc::new(Disk::open(&image, &config).unwrap());
        let guest = khv_rig::Memory::new(1 << 20);
        let mut runner = Runner::new(
            disk.clone(),
            Memory::new(guest.mapping().clone()),
            Options::default(),
        );
        runner.set_features(runner.offered_features()).unwrap();
        let mut ring = Ring::new(&guest, 8, runner.offered_features());
        let khv_rig::Layout {
            size,
            descriptors,
            available,
            used,
        } = ring.layout();
        let layout = khv_transport::Layout {
            size,
            descriptors,
            available,
            used,
        };
        let (kick, call) = (
            ring.kick_fd.try_clone().unwrap(),
            ring.call_fd.try_clone().ok(),
        );
        runner
            .start_queue(
                0,
                QueueConfig {
                    layout,
                    kick,
                    call,
                    error: None,
                },
            )
            .unwrap();

        let [read, write, flush] =
            [0, 1, 4u128].map(|kind| Buffer::readable(guest.alloc_with(&kind.to_le_bytes()), 16));
        // The first sector is written through a copy, and the others are not.
        let further = guest.alloc_with(&(1 | 8u128 << 64).to_le_bytes());
        let (data, status) = (guest.alloc(4096), Buffer::writable(guest.alloc(1), 1));
        let mut round = || {
            ring.request(&[write, Buffer::readable(data, 4096), status]);
            let further = Buffer::readable(further, 16);
            ring.request(&[further, Buffer::readable(data, 4096), status]);
            ring.request(&[flush, status]);
            ring.request(&[read, Buffer::writable(data, 4096), status]);
            ALLOCATOR.0.load(Relaxed)
        };
        let warm = round();
        (0..20).for_each(|_| assert_eq!(round(), warm, "{engine}"));
        assert_eq!((disk.counts().reads, disk.counts().errors), (21, 0));
    }
}
