//! Checked I/O on a disk, through khv-guest and the block driver of virtio-drivers.

use khv_guest::cpu::{EXTERNAL_INTERRUPT, TIMER_INTERRUPT, await_interrupt, time};
use khv_guest::virtio::{Dma, Slot};
use khv_guest::virtio_drivers::device::blk::{BlkReq, BlkResp, VirtIOBlk};
use khv_guest::virtio_drivers::transport::DeviceType;
use khv_guest::{Machine, Plic, sbi};

const BLOCK: usize = 4096;
/// A block is read back this many rounds after it was written.
const LAG: usize = 7;

struct Disk {
    driver: VirtIOBlk<Dma, Slot>,
    /// The source to wait for, unless it is polled.
    source: Option<u32>,
}

impl Disk {
    fn read(&mut self, sector: usize, data: &mut [u8]) {
        let Some(source) = self.source else {
            return self.driver.read_blocks(sector, data).unwrap();
        };
        let (plic, driver) = (Plic::of_hart(0), &mut self.driver);
        let (request, response) = (&mut BlkReq::default(), &mut BlkResp::default());
        // SAFETY: the buffers are left alone until the request is completed, below.
        let token = unsafe { driver.read_blocks_nb(sector, request, data, response) }.unwrap();
        loop {
            await_interrupt(EXTERNAL_INTERRUPT);
            assert_eq!(plic.claim(), Some(source));
            driver.ack_interrupt();
            plic.complete(source);
            if driver.peek_used() == Some(token) {
                break;
            }
        }
        // SAFETY: they are the same buffers.
        unsafe { driver.complete_read_blocks(token, request, data, response) }.unwrap();
    }
}

/// What round `round` writes: lines of its number.
fn contents(round: usize) -> [u8; BLOCK] {
    core::array::from_fn(|at| match at % 8 {
        7 => b'\n',
        place => b'0' + (round / 10usize.pow(6 - place as u32) % 10) as u8,
    })
}

/// Writes one block and checks another in each round, with `pause` milliseconds before each request.
pub fn run(machine: &Machine, polled: bool, rounds: usize, pause: usize) {
    let mut slot = Slot::find(DeviceType::Block).unwrap();
    let source = (!polled).then(|| slot.source());
    match source {
        Some(source) => Plic::of_hart(0).enable(source, 1),
        None => slot = slot.polled(),
    }
    let driver = VirtIOBlk::new(slot).unwrap();
    let blocks = driver.capacity() as usize * 512 / BLOCK;
    let mut disk = Disk { driver, source };
    let sector = |round| round % blocks * (BLOCK / 512);
    let rest = || {
        if pause != 0 {
            sbi::set_timer(time() + pause * machine.ticks_per_second / 1000);
            await_interrupt(TIMER_INTERRUPT);
        }
    };
    for round in 0..rounds {
        rest();
        let written = disk.driver.write_blocks(sector(round), &contents(round));
        written.unwrap();
        if let Some(earlier) = round.checked_sub(LAG) {
            let mut found = [0; BLOCK];
            rest();
            disk.read(sector(earlier), &mut found);
            assert!(found == contents(earlier), "round {earlier} was lost");
        }
        if round % 10 == 9 {
            say!("verified {}", round + 1);
        }
    }
}

/// Reads one block at a time between two marks, each after the daemon has gone to sleep.
pub fn count_reads(machine: &Machine, reads: usize) {
    let slot = Slot::find(DeviceType::Block).unwrap();
    let source = Some(slot.source());
    Plic::of_hart(0).enable(slot.source(), 1);
    let (driver, mut block) = (VirtIOBlk::new(slot).unwrap(), [0; BLOCK]);
    let mut disk = Disk { driver, source };
    for _ in 0..reads {
        sbi::set_timer(time() + machine.ticks_per_second / 200);
        await_interrupt(TIMER_INTERRUPT);
        crate::cost::marked(|| disk.read(0, &mut block));
    }
}
