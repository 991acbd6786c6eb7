//! qcow2 images, which any number of threads read and write at once.
//!
//! A request finds its place through the `chain` of files, each a `layer`, whose tables are in one
//! `cache`. If that is a single transfer, `route` leaves it to the engines that raw images use.
//! The rest is done by blocking calls: `write`, `zero` and `grow`, with clusters from the `allocator`.
//!
//! Two rules order all changes. A table entry is in the file before its request completes, so
//! `kill -9` loses nothing. And whatever an entry relies on has been flushed before the entry is
//! written, so a power cut, which keeps any mix of the writes since the last flush, leaks at most.

mod allocator;
mod append;
mod barrier;
mod bitmaps;
mod cache;
mod chain;
mod compressed;
mod entry;
mod grow;
mod keeper;
mod layer;
mod layout;
mod marking;
mod marks;
mod open;
mod pins;
mod refcounts;
mod reserve;
mod route;
mod survey;
mod take_over;
mod tally;
#[cfg(test)]
mod tests;
mod wait;
mod write;
mod zero;

use std::ffi::OsString;
use std::io;
use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Acquire;
use std::sync::{Arc, Mutex};

pub(crate) use self::open::suit_to_clusters;
pub(crate) use self::pins::Pin;
pub(crate) use self::refcounts::push_run;
pub(crate) use self::route::Route;

use self::allocator::Allocator;
use self::barrier::Barrier;
use self::chain::Chain;
use self::entry::Place;
use self::layout::Geometry;
use self::marks::Marks;
use self::wait::{Held, Wait};
use crate::buffers::Buffers;
use crate::image::{FlushRecord, ImageFile, Medium};
use crate::{Config, Error};

/// An open qcow2 image.
///
/// When the storage is full, an operation fails with the storage's own error number. It leaves a
/// consistent image, and may be tried again.
pub(crate) struct Qcow2 {
    chain: Chain,
    /// The file of the tables, and the file of the data. Mostly they are one.
    image: Arc<Medium>,
    data: Arc<Medium>,
    /// What the header calls its backing file.
    backing_name: Option<OsString>,
    len: AtomicU64,
    allocator: Arc<Allocator>,
    marks: Marks,
    /// Held to change the L1 table, after a range of clusters.
    making_table: Mutex<()>,
}

impl Qcow2 {
    /// Opens the chain. Serving it needs [`Self::take_over`].
    pub fn open(
        file: Arc<ImageFile>,
        flushes: Arc<FlushRecord>,
        config: &Config,
    ) -> Result<Self, Error> {
        let (chain, backing_name) = open::chain(&file, config)?;
        let top = chain.top();
        let data = Arc::new(Medium::new(top.data.clone(), config.engine, top.size())?);
        let (mut image, mut files) = (data.clone(), vec![file.reopen()?]);
        if top.geometry.external {
            files.push(top.data.reopen()?);
            image = Arc::new(Medium::unmapped(file));
        }
        Ok(Self {
            len: top.size().into(),
            chain,
            image,
            data,
            backing_name,
            allocator: Allocator::new(Barrier::new(flushes, files)),
            marks: Marks::default(),
            making_table: Mutex::default(),
        })
    }

    /// From the top down, with any data files: every file but the image itself.
    pub fn backing_files(&self) -> impl Iterator<Item = &ImageFile> {
        let layers = self.chain.layers.iter().flat_map(|layer| {
            let data = layer.geometry.external.then_some(&*layer.data);
            [&*layer.tables.file].into_iter().chain(data)
        });
        let base = self.chain.base.iter().map(|(file, _)| &**file);
        layers.chain(base).skip(1)
    }

    /// How many files hold the guest's data.
    pub fn data_files(&self) -> usize {
        self.chain.depth()
    }

    /// Number 0 is the only one that is written.
    #[inline]
    pub fn data_file(&self, number: usize) -> &ImageFile {
        self.chain.data(number)
    }

    pub fn medium(&self) -> &Medium {
        &self.data
    }

    #[inline]
    pub fn len(&self) -> u64 {
        self.len.load(Acquire)
    }

    pub fn cluster_size(&self) -> u64 {
        self.geometry().cluster_size()
    }

    #[inline]
    fn geometry(&self) -> &Geometry {
        &self.chain.top().geometry
    }

    #[inline]
    fn file(&self) -> &ImageFile {
        &self.image.file
    }

    /// Any change may allocate a cluster past a cut, and so turn what is missing into a hole.
    fn check_uncut(&self) -> io::Result<()> {
        if self.geometry().external {
            self.data.file.check_uncut()?;
        }
        self.file().check_uncut()
    }

    /// Keeps others from changing the entries of a range of the disk.
    fn hold(&self, bytes: &Range<u64>, wait: Wait) -> io::Result<Held<'_>> {
        (self.allocator.busy).lock(self.geometry().clusters(bytes), wait)
    }

    pub fn read(&self, data: Buffers, offset: u64) -> io::Result<()> {
        let _pinned = self.allocator.pins.pin();
        self.chain.read(data, offset)
    }

    /// Whether the byte at `start` is known to read as zero, and where a run of bytes like it ends.
    pub fn extent(&self, start: u64, end: u64) -> io::Result<(bool, u64)> {
        let _pinned = self.allocator.pins.pin();
        let run = self.chain.find(0, start, end - start, Wait::Yes)?;
        match &self.chain.base {
            Some((base, _)) if run.depth == self.chain.layers.len() => {
                base.extent(start, start + run.len)
            }
            _ => Ok((run.place == Place::Zero, start + run.len)),
        }
    }

    /// Makes the writes so far survive a power cut.
    pub fn flush(&self) -> io::Result<()> {
        self.check_uncut()?;
        self.data.restamp();
        self.allocator.flush()
    }

    /// Flushes an image that no queue is using, and leaves nothing for the next opener to mend.
    pub fn settle(&self) -> io::Result<()> {
        self.allocator.settle(Wait::Yes).and(self.flush())
    }
}

impl Drop for Qcow2 {
    fn drop(&mut self) {
        self.allocator.keeper.dismiss();
    }
}
