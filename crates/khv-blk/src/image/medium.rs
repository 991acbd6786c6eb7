//! A file that is changed, with its mapping if it is in memory. The mapping must hear of each hole.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use super::ImageFile;
use super::mapped::Mapped;
use crate::buffers::Buffers;
use crate::{Engine, Error, error};

pub(crate) struct Medium {
    pub file: Arc<ImageFile>,
    map: Option<Mapped>,
}

impl Medium {
    /// Maps the file if `engine` allows. It may come to hold `growth` more bytes than it does.
    pub fn new(file: Arc<ImageFile>, engine: Option<Engine>, growth: u64) -> Result<Self, Error> {
        let (path, map) = (file.path(), || Mapped::new(&file, growth));
        let map = match engine {
            Some(Engine::Mmap) if !file.is_in_memory() => {
                let reason = "the mmap engine needs an image in memory, as on tmpfs";
                return Err(error::image(path, reason, "leave out --engine"));
            }
            Some(Engine::Mmap) => Some(map().map_err(error::io("map", path))?),
            // An image too large for the address space is served by system calls.
            None if file.is_in_memory() => map().ok(),
            _ => None,
        };
        Ok(Self { file, map })
    }

    pub fn unmapped(file: Arc<ImageFile>) -> Self {
        Self { file, map: None }
    }

    #[inline]
    pub fn is_mapped(&self) -> bool {
        self.map.is_some()
    }

    /// See [`Mapped::open_up`].
    pub fn open_up(&self) -> io::Result<()> {
        (self.map.iter()).try_for_each(|map| map.open_up(&self.file))
    }

    /// Returns whether the read could be done by a copy.
    #[inline]
    pub fn try_read(&self, data: Buffers, offset: u64) -> bool {
        (self.map.as_ref()).is_some_and(|map| map.try_read(&self.file, data, offset))
    }

    /// Returns whether the write could be done by a copy.
    #[inline]
    pub fn try_write(&self, data: Buffers, offset: u64) -> bool {
        (self.map.as_ref()).is_some_and(|map| map.try_write(&self.file, data, offset))
    }

    /// Writes by a system call.
    #[inline]
    pub fn write(&self, data: Buffers, offset: u64) -> io::Result<()> {
        match &self.map {
            Some(map) => map.write(&self.file, data, offset),
            None => self.file.write(data, offset),
        }
    }

    /// Has the next write change the file's time.
    pub fn restamp(&self) {
        self.map.iter().for_each(Mapped::restamp);
    }

    pub fn discard(&self, offset: u64, len: u64) -> io::Result<()> {
        self.making_hole(offset, len, || self.file.discard(offset, len))
    }

    pub fn zero(&self, offset: u64, len: u64, may_free: bool) -> io::Result<()> {
        self.making_hole(offset, len, || self.file.zero(offset, len, may_free))
    }

    /// Makes a range read as zeros, as a hole if it can, and the file long enough to hold it.
    pub fn clear(&self, bytes: Range<u64>) -> io::Result<()> {
        let (file, old) = (&self.file, self.file.len()?);
        if bytes.end > old && file.is_block_device() {
            return Err(nix::Error::ENOSPC.into());
        } else if bytes.end > old {
            file.set_len(bytes.end)?;
        }
        match bytes.end.min(old).saturating_sub(bytes.start) {
            0 => Ok(()),
            len => self.zero(bytes.start, len, true),
        }
    }

    /// Cuts off what a regular file has beyond `len`.
    pub fn shorten(&self, len: u64) -> io::Result<()> {
        match self.file.len()?.saturating_sub(len) {
            cut if cut == 0 || self.file.is_block_device() => Ok(()),
            cut => self.making_hole(len, cut, || self.file.shorten(len)),
        }
    }

    fn making_hole(
        &self,
        offset: u64,
        len: u64,
        work: impl FnOnce() -> io::Result<()>,
    ) -> io::Result<()> {
        let forget = || self.map.iter().for_each(|map| map.forget(offset, len));
        // Other threads go on copying meanwhile, and may find the range still present.
        forget();
        let result = work();
        forget();
        result
    }
}
