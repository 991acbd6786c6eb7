//! Unpacking compressed clusters, and keeping the latest, since a guest reads less at a time.

use std::cell::RefCell;
use std::io;
use std::ops::Range;
use std::sync::Mutex;

use zlib_rs::{Inflate, InflateFlush};
use zstd_safe::DCtx;

use super::layer::Layer;
use super::layout::corrupt;
use super::wait::{Wait, lock};
use crate::buffers::Buffers;

/// The most that is kept: in bytes, and in clusters.
const BYTES: u64 = 8 << 20;
const CLUSTERS: u64 = 128;

#[derive(Default)]
struct Slot {
    /// The depth of the file, and where it has the packed bytes. Nothing compresses while an image
    /// is served, so that place never comes to hold other compressed data.
    key: Option<(u8, u64)>,
    cluster: Vec<u8>,
}

pub(super) struct Unpacked(Box<[Mutex<Slot>]>);

impl Unpacked {
    pub fn new(largest_cluster: u64) -> Self {
        let slots = CLUSTERS.min(BYTES / largest_cluster);
        Self((0..slots).map(|_| Mutex::default()).collect())
    }

    pub fn clear(&self) {
        self.0.iter().for_each(|slot| lock(slot).key = None);
    }

    /// Fills `data` from the disk's byte `offset` on, which lies in the cluster packed at `packed`.
    /// `read` fills a buffer from an offset in the layer's file.
    pub fn read(
        &self,
        layer: &Layer,
        packed: Range<u64>,
        (data, offset): (Buffers, u64),
        wait: Wait,
        read: impl FnOnce(Buffers, u64) -> io::Result<()>,
    ) -> io::Result<()> {
        let (size, key) = (
            layer.geometry.cluster_size(),
            Some((layer.tables.depth, packed.start)),
        );
        // Those who want the same cluster wait here while the first unpacks it.
        let slot = &mut *wait.lock(&self.0[(offset / size) as usize % self.0.len()])?;
        if slot.key != key {
            wait.allow()?;
            slot.key = None;
            slot.cluster.resize(size as usize, 0);
            let mut input = vec![0; (packed.end - packed.start) as usize];
            read((&mut input[..]).into(), packed.start)?;
            let unpack = if layer.geometry.zstd { zstd } else { deflate };
            unpack(&input, &mut slot.cluster)
                .ok_or_else(|| corrupt("a compressed cluster cannot be unpacked"))?;
            slot.key = key;
        }
        data.copy_from(&slot.cluster[(offset % size) as usize..]);
        Ok(())
    }
}

/// Both fill all of `output` or fail. The input may go on after the compressed data.
fn deflate(input: &[u8], output: &mut [u8]) -> Option<()> {
    thread_local!(static STATE: RefCell<Inflate> = RefCell::new(Inflate::new(false, 15)));
    STATE.with_borrow_mut(|state| {
        state.reset(false);
        state.decompress(input, output, InflateFlush::Finish).ok()?;
        (state.total_out() == output.len() as u64).then_some(())
    })
}

/// Whole frames are unpacked straight into `output`, so none can ask for a window of its own.
fn zstd(mut input: &[u8], mut output: &mut [u8]) -> Option<()> {
    thread_local!(static STATE: RefCell<DCtx<'static>> = RefCell::new(DCtx::create()));
    STATE.with_borrow_mut(|state| {
        while !output.is_empty() {
            let len = zstd_safe::find_frame_compressed_size(input).ok();
            let frame = input.split_off(..len.filter(|&len| len > 0)?)?;
            let len = state.decompress(output, frame).ok()?;
            output.split_off_mut(..len)?;
        }
        Some(())
    })
}
