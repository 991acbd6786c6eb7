//! qcow2 images. imago maps and allocates clusters; we move the data, and order the writes.
//!
//! A write that changes the tables is complete only after a commit, which goes:
//!
//! 1. Set the header's dirty flag, and flush: new clusters are on the disk before any pointer to
//!    them.
//! 2. Change the tables, indivisibly for a signal. So `kill -9` leaves a consistent image.
//!
//! A power cut can still keep part of step 2. The dirty flag, which stays until the next flush,
//! has the next opener check for that.

mod chain;
mod layout;
mod publish;
mod staging;

use std::io;
use std::sync::Arc;

use imago::format::PreallocateMode;
use imago::{Mapping, ShallowMapping};

use self::chain::{Chain, Loaded};
pub(crate) use self::layout::MAGIC;
use self::layout::{DIRTY, DIRTY_BYTE};
use self::publish::{MAX_WORDS, Publisher};
use crate::buffers::Buffers;
use crate::image::{FlushRecord, ImageFile};
use crate::{Config, Error};

/// How many clusters one step may map. Each changes a table entry and a refcount or two, so the
/// staged words stay within what can be committed indivisibly.
const STEP: u64 = MAX_WORDS as u64 / 8;

/// An open qcow2 image.
pub(crate) struct Qcow2 {
    chain: Chain,
    loaded: Loaded,
    publisher: Publisher,
    flushes: Arc<FlushRecord>,
    /// Whether imago holds changes that a commit has yet to apply.
    changed: bool,
    /// Whether the file's dirty flag is set.
    dirty: bool,
}

impl Qcow2 {
    /// Opens the chain for reading. Writing needs [`Self::take_over`].
    pub fn open(
        file: Arc<ImageFile>,
        flushes: Arc<FlushRecord>,
        config: &Config,
    ) -> Result<Self, Error> {
        let publisher = Publisher::new(file.reopen()?).map_err(Error::io("open", file.path()))?;
        let chain = Chain::open(file, config.lock_timeout)?;
        let loaded = chain.load(false)?;
        Ok(Self {
            chain,
            loaded,
            publisher,
            flushes,
            changed: false,
            dirty: false,
        })
    }

    /// Reads the tables as the last holder of the lock left them.
    pub fn take_over(&mut self) -> Result<(), Error> {
        let file = self.chain.top();
        let loaded = self.chain.load(file.is_writable())?;
        let dirty = file.is_writable() && loaded.layout.is_dirty();
        if file.is_writable() {
            let (layout, unread) = (&loaded.layout, || Error::io("read", file.path()));
            let sound = layout.reserves_its_tables(file).map_err(unread())?
                && (!dirty || layout.refcounts_are_sound(file).map_err(unread())?);
            if !sound {
                let reason = match dirty {
                    true => "it was not closed cleanly, and its refcounts are out of date",
                    false => "its refcounts say that its own header or tables are free",
                };
                let remedy = "bring them up to date with `qemu-img check -r all`";
                return Err(Error::image(file.path(), reason, remedy));
            }
        }
        // imago stages a header change here if it must invalidate QEMU's dirty bitmaps.
        self.changed = loaded.staging.staged_words() > 0;
        (self.loaded, self.dirty) = (loaded, dirty);
        self.commit()
            .map_err(|error| Error::io("write", self.chain.top().path())(error))
    }

    pub fn len(&self) -> u64 {
        self.loaded.access.size()
    }

    pub fn cluster_size(&self) -> u64 {
        self.loaded.layout.cluster_size()
    }

    pub fn read(&self, mut data: Buffers, mut offset: u64) -> io::Result<()> {
        let access = &self.loaded.access;
        while !data.is_empty() {
            let (mapping, len) = access.get_mapping(offset, data.len() as u64)?;
            let piece = if mapping.is_eof() {
                data
            } else {
                data.take(len as usize)
            };
            match mapping {
                Mapping::Raw {
                    storage, offset, ..
                } => {
                    piece
                        .skip(storage.0.file.read_some(piece, offset)?)
                        .fill_zeroes();
                }
                Mapping::Zero { .. } | Mapping::Eof { .. } => piece.fill_zeroes(),
                _ => {
                    let mut inflated = vec![0; piece.len()];
                    access.read(&mut inflated, offset)?;
                    piece.copy_from(&inflated);
                }
            }
            (data, offset) = (data.skip(piece.len()), offset + piece.len() as u64);
        }
        Ok(())
    }

    /// The write may be reported only after the next [`Self::commit`].
    pub fn write(&mut self, data: Buffers, mut offset: u64) -> io::Result<()> {
        // The size need not be a multiple of the sector size.
        let mut data = data.take(self.len().saturating_sub(offset) as usize);
        while !data.is_empty() {
            let len = self.write_step(data, offset)?;
            (data, offset) = (data.skip(len as usize), offset + len);
        }
        Ok(())
    }

    /// Writes to a run of clusters of one kind, and returns how much that took.
    fn write_step(&mut self, data: Buffers, offset: u64) -> io::Result<u64> {
        let Loaded {
            access,
            staging,
            layout,
        } = &self.loaded;
        let most = (data.len() as u64).min(STEP * layout.cluster_size());
        let (old, len) = access.get_shallow_mapping(offset, most)?;
        if let ShallowMapping::Raw {
            offset,
            writable: true,
            ..
        } = old
        {
            return staging
                .write_data(data.take(len as usize), offset)
                .map(|()| len);
        }
        let frees = matches!(old, ShallowMapping::Special { .. });
        self.changed = true;
        let new = access.prepare_data_mapping(offset, len, true)?;
        let len = new.length();
        staging.write_data(data.take(len as usize), new.offset())?;
        access.commit_data_mapping(new)?;
        self.end_step(frees).map(|()| len)
    }

    /// A cluster that was freed may be reused only once the disk knows that it is free.
    fn end_step(&mut self, frees: bool) -> io::Result<()> {
        self.loaded.access.flush()?;
        if frees || self.loaded.staging.header_changed() {
            self.flush()
        } else if self.loaded.staging.staged_words() > MAX_WORDS / 2 {
            self.commit()
        } else {
            Ok(())
        }
    }

    /// Makes a range read as zeros.
    pub fn zero(&mut self, offset: u64, len: u64, may_free: bool) -> io::Result<()> {
        let (start, end) = self.whole_clusters(offset, len);
        self.zero_clusters(start, end, may_free)?;
        for (start, end) in [(offset, start), (end, offset + len)] {
            self.write((&mut vec![0; (end - start) as usize][..]).into(), start)?;
        }
        Ok(())
    }

    /// Frees the clusters that a range covers. They then read as zeros, not as the backing file.
    pub fn discard(&mut self, offset: u64, len: u64) -> io::Result<()> {
        let (start, end) = self.whole_clusters(offset, len);
        self.zero_clusters(start, end, true)
    }

    /// The part of a range that covers whole clusters, which may be empty.
    fn whole_clusters(&self, offset: u64, len: u64) -> (u64, u64) {
        let size = self.cluster_size();
        let start = offset.next_multiple_of(size).min(offset + len);
        (start, ((offset + len) / size * size).max(start))
    }

    fn zero_clusters(&mut self, mut offset: u64, end: u64, may_free: bool) -> io::Result<()> {
        let end = end.min(self.len());
        let size = self.cluster_size();
        // The data clusters that we free, to give back to the file system.
        let mut freed = Vec::new();
        let mut frees = false;
        while offset < end {
            let access = &mut self.loaded.access;
            let (old, len) = access.get_shallow_mapping(offset, end - offset)?;
            let len = match old {
                ShallowMapping::Zero { .. } => {
                    offset += len;
                    continue;
                }
                ShallowMapping::Raw {
                    offset,
                    writable: true,
                    ..
                } if may_free => {
                    freed.push((offset, len.min(STEP * size)));
                    len.min(STEP * size)
                }
                _ => len.min(STEP * size),
            };
            frees |= !matches!(old, ShallowMapping::Indirect { .. });
            self.changed = true;
            if may_free {
                access.discard_to_zero(offset, len)?;
            } else {
                access.write_zeroes(offset, len)?;
            }
            self.end_step(false)?;
            offset += len;
        }
        self.end_step(frees)?;
        // A step may have taken a freed cluster for a new table.
        let (file, layout) = (self.chain.top(), self.loaded.staging.layout());
        for (start, len) in freed {
            let mut counts = (start..start + len)
                .step_by(size as usize)
                .map(|at| layout.refcount(file, at));
            if counts.all(|count| matches!(count, Ok(0))) {
                file.discard(start, len)?;
            }
        }
        Ok(())
    }

    pub fn grow(&mut self, len: u64) -> io::Result<()> {
        let (old, size) = (self.len(), self.cluster_size());
        self.changed = true;
        self.loaded.access.resize_grow(len, PreallocateMode::None)?;
        self.flush()?;
        // A backing file that is longer than the old size must not show through.
        let mut offset = old;
        while offset < len {
            let (mapping, run) = self.loaded.access.get_mapping(offset, len - offset)?;
            let run = if matches!(mapping, Mapping::Zero { .. }) {
                run
            } else {
                let run = run.min(STEP * size);
                self.zero(offset, run, true)?;
                run
            };
            offset += run;
        }
        self.flush()
    }

    /// Makes the writes so far survive the daemon.
    pub fn commit(&mut self) -> io::Result<()> {
        if !self.changed {
            return Ok(());
        }
        self.loaded.access.flush()?;
        if self.loaded.staging.staged_words() > 0 {
            self.set_dirty(true)?;
            self.flushes.flush(self.publisher.file())?;
            self.loaded.staging.commit(&self.publisher)?;
        }
        self.changed = false;
        Ok(())
    }

    /// Makes the writes so far survive a power cut.
    pub fn flush(&mut self) -> io::Result<()> {
        self.commit()?;
        self.flushes.flush(self.publisher.file())?;
        self.set_dirty(false)
    }

    fn set_dirty(&mut self, dirty: bool) -> io::Result<()> {
        if dirty != self.dirty {
            // We serve no image with another of this byte's flags.
            let mut byte = [if dirty { DIRTY } else { 0 }];
            self.chain.top().write((&mut byte[..]).into(), DIRTY_BYTE)?;
            self.dirty = dirty;
        }
        Ok(())
    }
}
