//! What the driver sees of a disk: its features and configuration space (virtio 1.2, 5.2.3-4).

use std::io;
use std::mem::offset_of;
use std::ops::Range;

use khv_transport::{Activation, Device, Handler, History, Notes, Signal};
use virtio_bindings::virtio_blk::*;
use virtio_bindings::virtio_ids::VIRTIO_ID_BLOCK;

use crate::handler::QueueHandler;
use crate::request::MAX_RANGE_SECTORS;
use crate::{Config, Disk, SECTOR_SIZE};

/// With its header and status, a request then fits QEMU's default ring without an indirect table.
const MAX_SEGMENTS: u32 = 126;

/// Segments of any size are served. This is only offered because a guest that comes from
/// qemu-storage-daemon has accepted the feature. SeaBIOS multiplies it by [`MAX_SEGMENTS`] in 32
/// bits and keeps 16 bits of the sectors, which must not come to 0.
const MAX_SEGMENT_SIZE: u32 = 4 << 20;

const WRITEBACK: usize = offset_of!(virtio_blk_config, wce);

impl Device for Disk {
    fn id(&self) -> u32 {
        VIRTIO_ID_BLOCK
    }

    fn features(&self) -> u64 {
        let config = &self.0.config;
        // A migration's target must offer all that the source did: see `ignored_features`.
        let offers_changes = !config.read_only || config.migratable;
        let features = [
            (VIRTIO_BLK_F_SIZE_MAX, true),
            (VIRTIO_BLK_F_SEG_MAX, true),
            (VIRTIO_BLK_F_BLK_SIZE, true),
            (VIRTIO_BLK_F_TOPOLOGY, true),
            (VIRTIO_BLK_F_FLUSH, true),
            (VIRTIO_BLK_F_CONFIG_WCE, true),
            (VIRTIO_BLK_F_MQ, true),
            (VIRTIO_BLK_F_RO, config.read_only),
            (VIRTIO_BLK_F_DISCARD, offers_changes && config.discard),
            (VIRTIO_BLK_F_WRITE_ZEROES, offers_changes),
        ];
        features
            .into_iter()
            .map(|(bit, offered)| u64::from(offered) << bit)
            .sum()
    }

    /// qemu-storage-daemon offers these on every disk, even a read-only one.
    fn ignored_features(&self) -> u64 {
        (1 << VIRTIO_BLK_F_DISCARD | 1 << VIRTIO_BLK_F_WRITE_ZEROES) & !self.features()
    }

    fn queue_count(&self) -> u16 {
        self.0.config.queues
    }

    fn queue_shortage(&self, wanted: u16) -> Option<String> {
        let fewer = format!("give QEMU num-queues={}", self.queue_count());
        Some(match wanted <= Config::MAX_QUEUES {
            true => format!("leave out khv-blk's --queues or raise it, or {fewer}"),
            false => fewer,
        })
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
            size_max: MAX_SEGMENT_SIZE,
            seg_max: MAX_SEGMENTS,
            blk_size: block_size,
            physical_block_exp: blocks_per_physical.ilog2() as u8,
            min_io_size: blocks_per_physical as u16,
            wce: u8::from(disk.cache.shown_mode()),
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

    fn config_requested(&self, bytes: Range<usize>) {
        let copies = bytes.start == 0 && bytes.contains(&WRITEBACK);
        self.0.cache.config_requested(copies);
    }

    fn write_config(&self, offset: usize, data: &[u8]) {
        if let Some(&writeback) = WRITEBACK
            .checked_sub(offset)
            .and_then(|index| data.get(index))
        {
            self.0.cache.choose(writeback != 0);
        }
    }

    fn config_changed(&self) -> Option<&Signal> {
        Some(&self.0.config_changed)
    }

    fn negotiated(&self, features: u64) {
        self.0.cache.negotiated(features);
    }

    fn reset(&self) {
        self.0.cache.reset();
    }

    fn recall(&self, notes: &Notes, history: History) -> io::Result<()> {
        self.0.recall(notes, history)
    }

    fn frontend_changed(&self, present: bool) {
        self.0.frontend_changed(present);
    }

    fn handler(&self, activation: &Activation) -> io::Result<Box<dyn Handler>> {
        self.0.cache.activate(activation);
        Ok(Box::new(QueueHandler::new(self.0.clone(), activation)?))
    }
}
