//! The storage that imago sees, which holds changes to the image's tables back until a commit.
//!
//! imago writes tables one by one with no barrier, and links a new L2 table into the L1 table
//! before the refcount that reserves it is written. A kill in between corrupts the image. So only
//! clusters that the file still counts as free are written at once. Changes to the others are
//! staged, and [`Staging::commit`] applies them together.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::{fmt, io};

use imago::io_buffers::{IoVector, IoVectorMut};
use imago::storage::drivers::CommonStorageHelper;

use super::layout::{self, AUTOCLEAR, DIRTY, DIRTY_BYTE, FIXED, Layout};
use super::publish::Publisher;
use crate::buffers::Buffers;
use crate::image::ImageFile;

/// One file of a qcow2 chain. Only the top one is ever written.
#[derive(Debug)]
pub(super) struct Staging {
    pub file: Arc<ImageFile>,
    /// The size of a cluster, or 1 for a raw file.
    unit: u64,
    state: Mutex<State>,
    helper: CommonStorageHelper,
}

#[derive(Debug)]
struct State {
    /// The header as it stands in the file, if this is a qcow2 file.
    layout: Option<Layout>,
    /// The 8-byte words that differ from the file, by offset.
    words: BTreeMap<u64, [u8; 8]>,
}

impl State {
    /// A table has moved, and its old clusters may be reused while the file still needs them.
    fn header_changed(&self) -> bool {
        self.words
            .first_key_value()
            .is_some_and(|(&offset, _)| offset < DIRTY_BYTE)
    }
}

impl Staging {
    /// `layout` is `None` for a raw backing file.
    pub fn new(file: Arc<ImageFile>, layout: Option<Layout>) -> Self {
        let state = Mutex::new(State {
            layout,
            words: BTreeMap::new(),
        });
        Self {
            file,
            // imago refuses an image whose cluster size is out of range, once it has read that.
            unit: layout.map_or(1, |layout| 1 << layout.cluster_bits.min(21)),
            state,
            helper: CommonStorageHelper::default(),
        }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn layout(&self) -> Layout {
        self.state()
            .layout
            .expect("only a qcow2 file is asked for its layout")
    }

    pub fn staged_words(&self) -> usize {
        self.state().words.len()
    }

    pub fn header_changed(&self) -> bool {
        self.state().header_changed()
    }

    fn spare_header(&self, offset: u64) -> io::Result<()> {
        match offset < self.layout().cluster_size() {
            true => Err(header_is_free()),
            false => Ok(()),
        }
    }

    /// Reads a guest's data, as it is in the file.
    pub fn read_data(&self, data: Buffers, offset: u64) -> io::Result<()> {
        let missing = data.skip(self.file.read_some(data, offset)?);
        // A sound file may end inside its last cluster, whose rest is then zeros.
        let end = offset.saturating_add(data.len() as u64);
        if !missing.is_empty() && end > self.file.len()?.next_multiple_of(self.unit) {
            let message =
                "the qcow2 tables point past the end of the file, as if it were truncated";
            return Err(io::Error::new(io::ErrorKind::UnexpectedEof, message));
        }
        missing.fill_zeroes();
        Ok(())
    }

    /// Reads bytes as they will be after the next commit.
    pub fn read_staged(&self, bytes: &mut [u8], offset: u64) -> io::Result<()> {
        self.read_data((&mut *bytes).into(), offset)?;
        let range = offset..offset + bytes.len() as u64;
        for (&start, word) in self.state().words.range(offset & !7..range.end) {
            for (at, &byte) in (start..).zip(word).filter(|(at, _)| range.contains(at)) {
                bytes[(at - offset) as usize] = byte;
            }
        }
        Ok(())
    }

    /// Writes a guest's data, which is staged only while a table moves.
    pub fn write_data(&self, data: Buffers, offset: u64) -> io::Result<()> {
        self.spare_header(offset)?;
        if !self.header_changed() {
            return self.file.write(data, offset);
        }
        let mut bytes = vec![0; data.len()];
        data.copy_to(&mut bytes);
        self.write_or_stage(&mut bytes, offset)
    }

    pub fn write_or_stage(&self, mut bytes: &mut [u8], mut offset: u64) -> io::Result<()> {
        let State { layout, words } = &mut *self.state();
        let layout = layout.as_ref().ok_or(io::ErrorKind::ReadOnlyFilesystem)?;
        while !bytes.is_empty() {
            let room = layout.cluster_size() - offset % layout.cluster_size();
            let (piece, rest) = bytes.split_at_mut(bytes.len().min(room as usize));
            if offset >= layout.cluster_size() && layout.refcount(&self.file, offset)? == 0 {
                self.file.write(piece.into(), offset)?;
            } else {
                self.stage(words, piece, offset)?;
            }
            (bytes, offset) = (rest, offset + room);
        }
        Ok(())
    }

    fn stage(
        &self,
        words: &mut BTreeMap<u64, [u8; 8]>,
        bytes: &[u8],
        offset: u64,
    ) -> io::Result<()> {
        let start = offset & !7;
        let lead = (offset - start) as usize;
        let mut old = vec![0; (lead + bytes.len()).next_multiple_of(8)];
        layout::read(&self.file, &mut old, start)?;
        let old_byte = |at: u64| old.get(at.checked_sub(start)? as usize);
        let new_byte = |at: u64| bytes.get(at.checked_sub(offset)? as usize);
        let mut fixed = FIXED.into_iter().flatten();
        if fixed.any(|at| new_byte(at).is_some_and(|new| Some(new) != old_byte(at))) {
            return Err(header_is_free());
        }
        let mut new = old.clone();
        for (at, word) in words.extract_if(start..start + old.len() as u64, |_, _| true) {
            new[(at - start) as usize..][..8].copy_from_slice(&word);
        }
        new[lead..][..bytes.len()].copy_from_slice(bytes);
        if let Some(index) = DIRTY_BYTE
            .checked_sub(start)
            .filter(|&i| i < old.len() as u64)
        {
            new[index as usize] = old[index as usize];
        }
        let pairs = (start..)
            .step_by(8)
            .zip(old.as_chunks().0.iter().zip(new.as_chunks().0));
        words.extend(
            pairs
                .filter(|(_, (old, new))| old != new)
                .map(|(at, (_, new))| (at, *new)),
        );
        Ok(())
    }

    /// Applies all that is staged, in one step as far as a signal is concerned.
    pub fn commit(&self, publisher: &Publisher) -> io::Result<()> {
        let mut state = self.state();
        publisher.publish(&state.words)?;
        if state.header_changed() {
            state.layout = Some(Layout::read(&self.file)?);
        }
        state.words.clear();
        Ok(())
    }
}

/// A corrupt image's entries can lead to the header's cluster being freed, and then allocated.
fn header_is_free() -> io::Error {
    io::Error::other(
        "the qcow2 image is corrupt, and this would overwrite its header: see `qemu-img check`",
    )
}

impl fmt::Display for Staging {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.file.path().display().fmt(f)
    }
}

/// A [`Staging`] that both imago and its owner hold.
#[derive(Debug)]
pub(super) struct Shared(pub Arc<Staging>);

impl fmt::Display for Shared {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl imago::Storage for Shared {
    fn size(&self) -> io::Result<u64> {
        // imago takes what lies past the end of a raw backing file for zeros.
        self.0.file.check_uncut()?;
        self.0.file.len()
    }

    unsafe fn pure_readv(&self, buffers: IoVectorMut<'_>, mut offset: u64) -> io::Result<()> {
        for mut bytes in buffers.into_inner() {
            self.0.read_staged(&mut bytes, offset)?;
            let range = offset..offset + bytes.len() as u64;
            // These flags are ours to handle. imago would refuse the image for the first, and would
            // clear the others, which drops the bitmaps. A version 2 header ends before them.
            if self.0.state().layout.is_some_and(|it| it.version > 2) {
                let flags = AUTOCLEAR.map(|at| (at, !0)).chain([(DIRTY_BYTE, DIRTY)]);
                for (at, mask) in flags.filter(|(at, _)| range.contains(at)) {
                    bytes[(at - offset) as usize] &= !mask;
                }
            }
            offset = range.end;
        }
        Ok(())
    }

    unsafe fn pure_writev(&self, buffers: IoVector<'_>, offset: u64) -> io::Result<()> {
        let mut bytes = vec![0; buffers.len() as usize];
        buffers.copy_into_slice(&mut bytes);
        self.0.write_or_stage(&mut bytes, offset)
    }

    /// imago zeroes only data clusters, around the bytes that a guest is about to write.
    unsafe fn pure_write_zeroes(&self, offset: u64, len: u64) -> io::Result<()> {
        self.0.spare_header(offset)?;
        if self.0.header_changed() {
            return self.0.write_or_stage(&mut vec![0; len as usize], offset);
        }
        self.0.file.zero(offset, len, true)
    }

    fn flush(&self) -> io::Result<()> {
        Ok(())
    }

    fn sync(&self) -> io::Result<()> {
        Ok(())
    }

    unsafe fn invalidate_cache(&self) -> io::Result<()> {
        Ok(())
    }

    fn get_storage_helper(&self) -> &CommonStorageHelper {
        &self.0.helper
    }
}
