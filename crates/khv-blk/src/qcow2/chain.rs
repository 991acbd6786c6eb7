//! An image and its backing files: which of them has a byte of the disk, and reading it.

use std::io::{self, ErrorKind};
use std::ops::Range;
use std::sync::Arc;

use super::compressed::Unpacked;
use super::entry::Place;
use super::layer::Layer;
use super::wait::Wait;
use crate::buffers::Buffers;
use crate::image::ImageFile;

/// The files are numbered by their depth, from 0 for the image itself.
pub(super) struct Chain {
    pub layers: Vec<Layer>,
    /// A raw file below them all, with the length that it had when it was opened.
    pub base: Option<(Arc<ImageFile>, u64)>,
    pub unpacked: Unpacked,
}

/// A run of the disk's bytes. Its place is never [`Place::Below`].
pub(super) struct Run {
    pub depth: usize,
    pub place: Place,
    pub len: u64,
}

impl Chain {
    #[inline]
    pub fn top(&self) -> &Layer {
        &self.layers[0]
    }

    pub fn depth(&self) -> usize {
        self.layers.len() + usize::from(self.base.is_some())
    }

    /// The file that has the data of a depth.
    #[inline]
    pub fn data(&self, depth: usize) -> &ImageFile {
        match (self.layers.get(depth), &self.base) {
            (None, Some((file, _))) => file,
            _ => &self.layers[depth].data,
        }
    }

    /// The first run of `len` bytes at `offset`, as the files from depth `from` down show it.
    #[inline]
    pub fn find(&self, from: usize, offset: u64, mut len: u64, wait: Wait) -> io::Result<Run> {
        let run = |depth, place, len| Ok(Run { depth, place, len });
        for (depth, layer) in self.layers.iter().enumerate().skip(from) {
            // A file that is shorter than the one above also ends those below.
            let rest = layer.size().saturating_sub(offset);
            if rest == 0 {
                return run(0, Place::Zero, len);
            }
            match layer.place(offset, len.min(rest), wait)? {
                (Place::Below, shorter) => len = shorter,
                (place, len) => return run(depth, place, len),
            }
        }
        match self.base {
            Some((_, end)) if offset < end => {
                let place = Place::Data { offset, own: false };
                run(self.layers.len(), place, len.min(end - offset))
            }
            _ => run(0, Place::Zero, len),
        }
    }

    /// Whether a range is known to read as zeros from depth `from` down, without reading it.
    pub fn is_zero(&self, from: usize, range: &Range<u64>, wait: Wait) -> io::Result<bool> {
        let mut offset = range.start;
        while offset < range.end {
            let run = self.find(from, offset, range.end - offset, wait)?;
            if run.place != Place::Zero && self.hole_in_base(&run, offset)? < run.len {
                return Ok(false);
            }
            offset += run.len;
        }
        Ok(true)
    }

    /// How many bytes at the start of a run are a hole in a raw backing file.
    fn hole_in_base(&self, run: &Run, offset: u64) -> io::Result<u64> {
        match run.depth == self.layers.len() {
            true => self.data(run.depth).hole_len(offset, run.len),
            false => Ok(0),
        }
    }

    pub fn read(&self, mut data: Buffers, mut offset: u64) -> io::Result<()> {
        while !data.is_empty() {
            let run = self.find(0, offset, data.len() as u64, Wait::Yes)?;
            let len = run.len as usize;
            self.read_run(run, data.take(len), offset, Wait::Yes)?;
            (data, offset) = (data.skip(len), offset + len as u64);
        }
        Ok(())
    }

    /// Reads the run that is at `offset` of the disk.
    pub fn read_run(&self, run: Run, data: Buffers, offset: u64, wait: Wait) -> io::Result<()> {
        let read = |data: Buffers, at| self.read_file(run.depth, data, at);
        match run.place {
            Place::Zero | Place::Below => data.fill_zeroes(),
            Place::Data { offset, .. } => wait.allow().and_then(|()| read(data, offset))?,
            Place::Compressed(packed) => {
                let layer = &self.layers[run.depth];
                (self.unpacked).read(layer, packed, (data, offset), wait, read)?;
            }
        }
        Ok(())
    }

    fn read_file(&self, depth: usize, data: Buffers, offset: u64) -> io::Result<()> {
        let file = self.data(depth);
        let missing = data.skip(file.read_some(data, offset)?);
        // A sound qcow2 file may end inside its last cluster, whose rest is then zeros.
        let unit = (self.layers.get(depth)).map_or(1, |layer| layer.geometry.cluster_size());
        let end = offset + data.len() as u64;
        if !missing.is_empty() && end > file.len()?.next_multiple_of(unit) {
            let message =
                "the qcow2 tables point past the end of the file, as if it were truncated";
            return Err(io::Error::new(ErrorKind::UnexpectedEof, message));
        }
        missing.fill_zeroes();
        Ok(())
    }
}
