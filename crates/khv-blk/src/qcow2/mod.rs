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

mod bitmaps;
mod chain;
mod cut_off;
mod layout;
mod marking;
mod publish;
mod staging;
#[cfg(test)]
mod tests;
mod zero;

use std::io;
use std::ops::Range;
use std::sync::Arc;

use imago::format::PreallocateMode;
use imago::{Mapping, ShallowMapping};

use self::bitmaps::Bitmaps;
use self::chain::{Chain, Loaded};
use self::layout::{DIRTY, DIRTY_BYTE};
use self::publish::{MAX_WORDS, Publisher};
use crate::buffers::Buffers;
use crate::image::{FlushRecord, ImageFile};
use crate::{Config, Error, error};

/// How many clusters one step may map. Each changes a table entry and a refcount or two, so the
/// staged words stay within what can be committed indivisibly.
const STEP: u64 = MAX_WORDS as u64 / 8;

/// An open qcow2 image.
///
/// When the storage is full, an operation fails with the storage's own error number. It leaves a
/// consistent image, and may be tried again.
pub(crate) struct Qcow2 {
    chain: Chain,
    loaded: Loaded,
    bitmaps: Bitmaps,
    publisher: Publisher,
    flushes: Arc<FlushRecord>,
    /// Whether imago holds changes that a commit has yet to apply.
    changed: bool,
    /// Whether the file's dirty flag is set.
    dirty: bool,
    /// Whether a change has failed half-way since the last flush.
    unsettled: bool,
    /// What has been unmapped, and is yet to be given back to the storage.
    unmapped: Vec<Range<u64>>,
    /// The size before a growth that has not been finished.
    growing_from: Option<u64>,
}

impl Qcow2 {
    /// Opens the chain. Serving it needs [`Self::take_over`].
    pub fn open(
        file: Arc<ImageFile>,
        flushes: Arc<FlushRecord>,
        config: &Config,
    ) -> Result<Self, Error> {
        let publisher = Publisher::new(file.reopen()?).map_err(error::io("open", file.path()))?;
        let chain = Chain::open(file, publisher.file(), config)?;
        let loaded = chain.load(false)?;
        Ok(Self {
            chain,
            loaded,
            bitmaps: Bitmaps::default(),
            publisher,
            flushes,
            changed: false,
            dirty: false,
            unsettled: false,
            unmapped: Vec::new(),
            growing_from: None,
        })
    }

    /// Reads the tables as the last holder of the lock left them. It writes nothing.
    pub fn take_over(&mut self) -> Result<(), Error> {
        let file = self.chain.top();
        let unread = || error::io("read", file.path());
        let loaded = self.chain.load(file.is_writable())?;
        let layout = &loaded.layout;
        cut_off::check(file, layout)?;
        let dirty = file.is_writable() && layout.is_dirty();
        if file.is_writable() {
            let sound = layout.reserves_its_tables(file).map_err(unread())?
                && (!dirty || layout.refcounts_are_sound(file).map_err(unread())?);
            if !sound {
                let reason = match dirty {
                    true => "it was not closed cleanly, and its refcounts are out of date",
                    false => "its refcounts say that its own header or tables are free",
                };
                let remedy = "bring them up to date with `qemu-img check -r all`";
                return Err(error::image(file.path(), reason, remedy));
            }
            self.bitmaps = Bitmaps::load(file, layout)?;
        }
        (self.loaded, self.dirty) = (loaded, dirty);
        (self.changed, self.unsettled) = (false, false);
        self.unmapped.clear();
        Ok(())
    }

    /// From the top down.
    pub fn backing_files(&self) -> impl Iterator<Item = &ImageFile> {
        self.chain.backing_files()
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
                // A change that failed may have left data staged, which only imago's reads see.
                Mapping::Raw {
                    storage, offset, ..
                } if !self.unsettled => storage.0.read_data(piece, offset)?,
                Mapping::Zero { .. } | Mapping::Eof { .. } => piece.fill_zeroes(),
                _ => {
                    let mut bytes = vec![0; piece.len()];
                    access.read(&mut bytes, offset)?;
                    piece.copy_from(&bytes);
                }
            }
            (data, offset) = (data.skip(piece.len()), offset + piece.len() as u64);
        }
        Ok(())
    }

    /// Every change to the image goes through here. `range` is the part of the disk that it alters.
    fn change(
        &mut self,
        range: Range<u64>,
        work: impl FnOnce(&mut Self) -> io::Result<()>,
    ) -> io::Result<()> {
        // Any change may allocate a cluster past the cut, and so turn what is missing into a hole.
        self.chain.top().check_uncut()?;
        // The failed change may have freed clusters or moved a table, and not got to its flush.
        if self.unsettled {
            self.flush()?;
        }
        let range = range.start..range.end.min(self.len());
        let result = self.record(range).and_then(|()| work(self));
        self.unsettled = result.is_err();
        result
    }

    /// The write may be reported only after the next [`Self::commit`].
    pub fn write(&mut self, data: Buffers, offset: u64) -> io::Result<()> {
        let range = offset..offset + data.len() as u64;
        self.change(range, |this| this.write_steps(data, offset))
    }

    fn write_steps(&mut self, data: Buffers, mut offset: u64) -> io::Result<()> {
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
            // Nothing else orders a write in place after the bits that record it.
            if self.bitmaps.unflushed {
                self.flushes.flush(self.publisher.file())?;
                self.bitmaps.unflushed = false;
            }
            return staging
                .write_data(data.take(len as usize), offset)
                .map(|()| len);
        }
        let frees = matches!(old, ShallowMapping::Special { .. });
        self.reserve_for_refcount_table()?;
        self.changed = true;
        let new = access.prepare_data_mapping(offset, len, true)?;
        let len = new.length();
        staging.write_data(data.take(len as usize), new.offset())?;
        access.commit_data_mapping(new)?;
        self.end_step(frees).map(|()| len)
    }

    /// imago leaks clusters if the storage fills up while it moves the refcount table. So when a step
    /// could outgrow that table, the file first gets the room for its successor.
    fn reserve_for_refcount_table(&self) -> io::Result<()> {
        let (top, layout) = (self.chain.top(), self.loaded.staging.layout());
        let (size, entries) = (layout.cluster_size(), layout.refcount_table_entries());
        let covered = entries.saturating_mul(layout.refcounts_per_block() * size);
        let len = top.len()?;
        if len + 2 * STEP * size < covered || top.is_block_device() {
            return Ok(());
        }
        // The new table is a cluster longer, and comes with refcount blocks of its own.
        let end = covered + 2 * entries * 8 + 4 * size;
        let zeros = &mut vec![0; size as usize][..];
        let mut clusters = (len..end).step_by(size as usize);
        clusters.try_for_each(|at| top.write((&mut *zeros).into(), at))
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

    pub fn grow(&mut self, len: u64) -> io::Result<()> {
        let old = self.growing_from.unwrap_or(self.len());
        self.change(0..0, |this| {
            this.make_room_in_bitmaps(len)?;
            this.changed = true;
            this.loaded.access.resize_grow(len, PreallocateMode::None)?;
            this.growing_from = Some(old);
            this.grow_bitmaps()?;
            this.flush()
        })?;
        // A backing file that is longer than the old size must not show through.
        let (mut offset, len) = (old, self.len());
        while offset < len {
            let (mapping, run) = self.loaded.access.get_mapping(offset, len - offset)?;
            let run = if matches!(mapping, Mapping::Zero { .. }) {
                run
            } else {
                let run = run.min(STEP * self.cluster_size());
                self.zero(offset, run, true)?;
                run
            };
            offset += run;
        }
        self.growing_from = None;
        self.flush()
    }

    /// Makes the writes so far survive the daemon.
    pub fn commit(&mut self) -> io::Result<()> {
        if !self.changed {
            return Ok(());
        }
        self.chain.top().check_uncut()?;
        self.loaded.access.flush()?;
        if self.loaded.staging.staged_words() > 0 {
            self.pad()?;
            self.set_dirty(true)?;
            self.flushes.flush(self.publisher.file())?;
            self.bitmaps.unflushed = false;
            self.loaded.staging.commit(&self.publisher)?;
        }
        self.changed = false;
        Ok(())
    }

    /// Makes the writes so far survive a power cut.
    pub fn flush(&mut self) -> io::Result<()> {
        self.chain.top().check_uncut()?;
        // Tables that find no room must not keep the writes that have completed from the disk.
        let committed = self.commit();
        self.flushes.flush(self.publisher.file())?;
        committed?;
        (self.unsettled, self.bitmaps.unflushed) = (false, false);
        self.set_dirty(false)
    }

    /// Makes the file end with a whole cluster, so that whoever opens it can tell if it is cut off.
    fn pad(&self) -> io::Result<()> {
        let (file, size) = (self.chain.top(), self.cluster_size());
        match file.len()? {
            len if len.is_multiple_of(size) || file.is_block_device() => Ok(()),
            len => file.set_len(len.next_multiple_of(size)),
        }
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
