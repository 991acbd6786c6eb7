//! libblkio as the frontend.

use std::mem::MaybeUninit;

use blkio::{Blkio, Blkioq, ReqFlags};
use khv_rig::DEADLINE;

use crate::driver::assert_same;
use crate::site::{Kind, MIB, Site, noise};

const BLOCK: usize = 64 << 10;
const BLOCKS: usize = 16;

fn finish(queue: &mut Blkioq, count: usize) {
    let mut completions: Vec<_> = (0..count).map(|_| MaybeUninit::uninit()).collect();
    assert_eq!(
        queue
            .do_io(&mut completions, count, Some(&mut { DEADLINE }), None)
            .unwrap(),
        count
    );
    for completion in completions {
        // SAFETY: `do_io` has filled them all.
        assert_eq!(unsafe { completion.assume_init() }.ret, 0);
    }
}

#[test]
fn libblkio_reads_back_on_one_queue_what_it_wrote_on_another() {
    for kind in Kind::all() {
        let site = Site::empty(kind, MIB);
        let _daemon = site.start(&["--queues", "2"]);
        let mut client = Blkio::new("virtio-blk-vhost-user").unwrap();
        client
            .set_str("path", site.socket.to_str().unwrap())
            .unwrap();
        client.connect().unwrap();
        client.set_i32("num-queues", 2).unwrap();
        let mut queues = client.start().unwrap().queues;
        assert_eq!(client.get_u64("capacity").unwrap(), MIB);
        let region = client.alloc_mem_region(2 * BLOCKS * BLOCK).unwrap();
        client.map_mem_region(&region).unwrap();
        let (source, target) = (
            region.addr as *mut u8,
            (region.addr + BLOCKS * BLOCK) as *mut u8,
        );
        let mut bytes = noise(1, BLOCKS * BLOCK);
        // SAFETY: the region holds twice as much.
        unsafe { source.copy_from(bytes.as_ptr(), bytes.len()) };

        let offsets = (0..BLOCKS).map(|block| block * BLOCK);
        for at in offsets.clone() {
            queues[0].write(
                at as u64,
                source.wrapping_add(at),
                BLOCK,
                0,
                ReqFlags::empty(),
            );
        }
        finish(&mut queues[0], BLOCKS);
        queues[0].write_zeroes(512, 8192, 0, ReqFlags::empty());
        bytes[512..][..8192].fill(0);
        queues[0].flush(0, ReqFlags::empty());
        finish(&mut queues[0], 2);
        for at in offsets {
            queues[1].read(
                at as u64,
                target.wrapping_add(at),
                BLOCK,
                0,
                ReqFlags::empty(),
            );
        }
        finish(&mut queues[1], BLOCKS);

        // SAFETY: this is the region's second half, and no request is under way.
        assert_same(
            unsafe { std::slice::from_raw_parts(target, bytes.len()) },
            &bytes,
        );
        assert_same(&site.contents(), &bytes);
    }
}
