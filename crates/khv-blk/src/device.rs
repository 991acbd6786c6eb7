//! What the driver sees of a disk: its features and configuration space (virtio 1.2, 5.2.3-4).

use std::io;
use std::mem::offset_of;
use std::sync::atomic::Ordering::Relaxed;

use khv_transport::{Activation, Device, Handler, Signal};
use virtio_bindings::virtio_blk::*;
use virtio_bindings::virtio_ids::VIRTIO_ID_BLOCK;

use crate::handler::QueueHandler;
use crate::request::MAX_RANGE_SECTORS;
use crate::{Disk, SECTOR_SIZE};

/// With its header and status, a request then fits QEMU's default ring without an indirect table.
const MAX_SEGMENTS: u32 = 126;

const WRITEBACK: usize = offset_of!(virtio_blk_config, wce);

impl Device for Disk {
    fn id(&self) -> u32 {
        VIRTIO_ID_BLOCK
    }

    fn features(&self) -> u64 {
        let config = &self.0.config;
        let features = [
            (VIRTIO_BLK_F_SEG_MAX, true),
            (VIRTIO_BLK_F_BLK_SIZE, true),
            (VIRTIO_BLK_F_TOPOLOGY, true),
            (VIRTIO_BLK_F_FLUSH, true),
            (VIRTIO_BLK_F_CONFIG_WCE, true),
            (VIRTIO_BLK_F_MQ, true),
            (VIRTIO_BLK_F_RO, config.read_only),
            (VIRTIO_BLK_F_DISCARD, !config.read_only && config.discard),
            (VIRTIO_BLK_F_WRITE_ZEROES, !config.read_only),
        ];
        features
            .into_iter()
            .map(|(bit, offered)| u64::from(offered) << bit)
            .sum()
    }

    fn queue_count(&self) -> u16 {
        self.0.config.queues
    }

    fn queues_per_worker(&self) -> u16 {
        1
    }

    fn config(&self) -> Vec<u8> {
        let disk = &*self.0;
        let block_size = disk.config.block_size;
        let blocks_per_physical = disk.physical_block_size / block_size;
        let discard_alignment = disk.allocation_unit.max(block_size) / SECTOR_SIZE as u32;
        let mut space = vec![0; offset_of!(virtio_blk_config, max_secure_erase_sectors)];
        macro_rules! set {
            ($($field:ident: $value:expr,)*) => {$(
                let bytes = $value.to_le_bytes();
                space[offset_of!(virtio_blk_config, $field)..][..bytes.len()].copy_from_slice(&bytes);
            )*};
        }
        set! {
            capacity: self.size() / SECTOR_SIZE,
            seg_max: MAX_SEGMENTS,
            blk_size: block_size,
            physical_block_exp: blocks_per_physical.ilog2() as u8,
            min_io_size: blocks_per_physical as u16,
            wce: u8::from(self.write_cache()),
            num_queues: disk.config.queues,
            max_discard_sectors: MAX_RANGE_SECTORS,
            max_discard_seg: 1u32,
            discard_sector_alignment: discard_alignment,
            max_write_zeroes_sectors: MAX_RANGE_SECTORS,
            max_write_zeroes_seg: 1u32,
            write_zeroes_may_unmap: u8::from(disk.config.discard),
        }
        space
    }

    /// The choice outlasts a reset, because QEMU goes on showing it to the guest.
    fn write_config(&self, offset: usize, data: &[u8]) {
        if let Some(&writeback) = WRITEBACK
            .checked_sub(offset)
            .and_then(|index| data.get(index))
        {
            self.0.writeback.store(writeback != 0, Relaxed);
        }
    }

    fn config_changed(&self) -> Option<&Signal> {
        Some(&self.0.config_changed)
    }

    /// A driver that cannot flush relies on every write being durable (5.2.6.2).
    fn negotiated(&self, features: u64) {
        self.0
            .driver_flushes
            .store(features & 1 << VIRTIO_BLK_F_FLUSH != 0, Relaxed);
    }

    fn reset(&self) {
        self.0.driver_flushes.store(true, Relaxed);
    }

    fn handler(&self, activation: &Activation) -> io::Result<Box<dyn Handler>> {
        Ok(Box::new(QueueHandler::new(self.0.clone(), activation)?))
    }
}
