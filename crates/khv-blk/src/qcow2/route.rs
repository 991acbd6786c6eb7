//! What a queue's own thread does with a read or a write: all that takes no waiting.

use std::io;

use super::Qcow2;
use super::entry::Place;
use super::pins::Pin;
use super::wait::Wait;
use super::write::Write;
use crate::buffers::Buffers;

pub(crate) enum Route {
    /// The request has been carried out.
    Done,
    /// It is one transfer at this offset of [`Qcow2::data_file`] number `file`. The pin goes to
    /// [`Qcow2::unpin`] after that.
    Transfer { file: usize, offset: u64, pin: Pin },
    /// It takes a blocking call, which also reports any error.
    Blocking,
}

impl Qcow2 {
    /// Reads by a copy from a mapping if it can, and says whether it did.
    #[inline]
    pub fn try_read(&self, data: Buffers, offset: u64) -> bool {
        let (top, len) = (self.chain.top(), data.len() as u64);
        if !self.data.is_mapped() || offset + len > self.len() {
            return false;
        }
        let _pinned = self.allocator.pins.pin();
        match top.place(offset, len, Wait::No) {
            Ok((Place::Data { offset, .. }, run)) => run == len && self.data.try_read(data, offset),
            _ => false,
        }
    }

    /// Likewise for a write.
    #[inline]
    pub fn try_write(&self, data: Buffers, offset: u64) -> bool {
        let range = offset..offset + data.len() as u64;
        if !self.data.is_mapped() || range.end > self.len() || self.is_known_cut() {
            return false;
        }
        let _pinned = self.allocator.pins.pin();
        match (self.record(&range, Wait::No)).and_then(|()| self.in_place(&range, Wait::No)) {
            Ok(Some((host, len))) => offset + len == range.end && self.data.try_write(data, host),
            _ => false,
        }
    }

    #[inline]
    fn is_known_cut(&self) -> bool {
        self.file().is_known_cut() || self.data.file.is_known_cut()
    }

    #[inline]
    pub fn route_read(&self, data: Buffers, offset: u64) -> Route {
        let (pinned, len) = (self.allocator.pins.pin(), data.len() as u64);
        let run = match self.chain.find(0, offset, len, Wait::No) {
            Ok(run) if run.len == len => run,
            _ => return Route::Blocking,
        };
        if let Place::Data { offset, .. } = run.place {
            let (file, pin) = (run.depth, pinned.keep());
            return Route::Transfer { file, offset, pin };
        }
        let read = self.chain.read_run(run, data, offset, Wait::No);
        read.map_or(Route::Blocking, |()| Route::Done)
    }

    #[inline]
    pub fn route_write(&self, data: Buffers, offset: u64) -> Route {
        (self.map_now(Write { data, offset })).unwrap_or(Route::Blocking)
    }

    #[inline]
    fn map_now(&self, write: Write) -> io::Result<Route> {
        let (range, wait) = (write.range(), Wait::No);
        if range.end > self.len() {
            return Ok(Route::Blocking);
        }
        self.check_uncut()?;
        self.record(&range, wait)?;
        let pinned = self.allocator.pins.pin();
        let whole = || {
            let run = self.in_place(&range, wait)?;
            io::Result::Ok(run.filter(|&(_, len)| range.start + len == range.end))
        };
        let mut run = whole()?;
        if run.is_none() && self.chain.top().step(&range) == range {
            let _held = self.hold(&range, wait)?;
            if self.is_needless(write, &range, wait)? {
                return Ok(Route::Done);
            }
            self.map_empty(write, &range, wait)?;
            run = whole()?;
        }
        Ok(run.map_or(Route::Blocking, |(offset, _)| Route::Transfer {
            file: 0,
            offset,
            pin: pinned.keep(),
        }))
    }

    #[inline]
    pub fn unpin(&self, pin: Pin) {
        self.allocator.pins.unpin(pin);
    }
}
