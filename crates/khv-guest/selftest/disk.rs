//! Writing a disk of 1 MiB, and reading it back with interrupts.

use khv_guest::cpu::{EXTERNAL_INTERRUPT, await_interrupt};
use khv_guest::virtio::{Dma, Slot};
use khv_guest::virtio_drivers::device::blk::{BlkReq, BlkResp, VirtIOBlk};
use khv_guest::virtio_drivers::transport::DeviceType;
use khv_guest::{Machine, Plic};

use crate::latency::{report, timed};

const BLOCK: usize = 4096;

/// Aligned, so that the root's storage reaches it directly.
#[repr(align(4096))]
struct Block([u8; BLOCK]);

/// Each word holds its own offset in the disk, inverted.
fn contents(block: usize) -> Block {
    Block(core::array::from_fn(|at| {
        (!(block * BLOCK + at / 8 * 8)).to_le_bytes()[at % 8]
    }))
}

pub fn write_and_read(machine: &Machine) {
    let slot = Slot::find(DeviceType::Block).expect("khv-blk serves it");
    let (plic, source) = (Plic::of_hart(0), slot.source());
    plic.enable(source, 1);
    let mut disk = VirtIOBlk::<Dma, _>::new(slot).expect("the disk starts");
    for block in 0..disk.capacity() as usize / 8 {
        disk.write_blocks(8 * block, &contents(block).0)
            .expect("the disk is written");
    }
    disk.flush().expect("the disk is flushed");

    report(machine, "reading 4 KiB from a disk", 1, |block| {
        // Dirty in the cache, where it would overwrite the data if nobody flushed it.
        let mut found = Block([0x55; BLOCK]);
        let (request, response) = (&mut BlkReq::default(), &mut BlkResp::default());
        let time = timed(|| {
            // SAFETY: the buffers are left alone until the request is completed, below.
            let token = unsafe { disk.read_blocks_nb(8 * block, request, &mut found.0, response) };
            let token = token.expect("the ring has room");
            loop {
                await_interrupt(EXTERNAL_INTERRUPT);
                plic.claim();
                disk.ack_interrupt();
                plic.complete(source);
                if disk.peek_used() == Some(token) {
                    break;
                }
            }
            // SAFETY: they are the same buffers.
            unsafe { disk.complete_read_blocks(token, request, &mut found.0, response) }
                .expect("the disk is read");
        });
        assert!(
            found.0 == contents(block).0,
            "block {block} reads back wrong"
        );
        time
    });
}
