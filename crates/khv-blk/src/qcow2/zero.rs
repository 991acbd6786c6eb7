//! Zeroing and discarding.

use std::io;
use std::ops::Range;

use super::Qcow2;
use super::entry::{Entry, Place};
use super::refcounts::push_run;
use super::wait::Wait;
use super::write::Write;

impl Qcow2 {
    /// Makes a range read as zeros.
    pub fn zero(&self, offset: u64, len: u64, may_free: bool) -> io::Result<()> {
        let range = offset..self.len().min(offset + len);
        self.check_uncut()?;
        self.record(&range, Wait::Yes)?;
        if range.is_empty() {
            return Ok(());
        }
        let _held = self.hold(&range, Wait::Yes)?;
        self.zero_held(range, may_free)
    }

    /// Frees the clusters that a range covers. They then read as zeros, not as the backing file.
    pub fn discard(&self, offset: u64, len: u64) -> io::Result<()> {
        let whole = self.whole_clusters(&(offset..offset + len), self.len());
        self.zero(whole.start, whole.end - whole.start, true)
    }

    /// The part of a range that covers whole clusters, which may be empty. The disk's last cluster
    /// is covered by a range that reaches the disk's end.
    fn whole_clusters(&self, range: &Range<u64>, disk_end: u64) -> Range<u64> {
        let size = self.cluster_size();
        let start = range.start.next_multiple_of(size).min(range.end);
        match range.end >= disk_end {
            true => start..range.end,
            false => start..(range.end / size * size).max(start),
        }
    }

    pub(super) fn zero_held(&self, range: Range<u64>, may_free: bool) -> io::Result<()> {
        let (top, size) = (self.chain.top(), self.cluster_size());
        if self.geometry().raw_data {
            return (self.data).zero(range.start, range.end - range.start, may_free);
        }
        let (pinned, mut unmapped) = (self.allocator.pins.pin(), false);
        let mut rest = self.whole_clusters(&range, top.size());
        for part in [range.start..rest.start, rest.end..range.end] {
            let zeros = &mut vec![0; (part.end - part.start) as usize][..];
            let (data, offset) = (zeros.into(), part.start);
            if !part.is_empty() {
                self.write_step(Write { data, offset }, &part)?;
            }
        }
        while !rest.is_empty() {
            let run = (self.chain).find(0, rest.start, rest.end - rest.start, Wait::Yes)?;
            let is_void = run.place == Place::Zero && top.table(rest.start, Wait::Yes)?.is_none();
            if is_void && run.len >= size {
                rest.start += run.len / size * size;
            } else {
                let step = top.step(&rest);
                unmapped |= self.zero_step(&step, may_free)?;
                rest.start = step.end;
            }
        }
        drop(pinned);
        // The space is given back now, unless a request that is under way has it pinned.
        match unmapped {
            true => self.allocator.flush(),
            false => Ok(()),
        }
    }

    /// Zeroes whole clusters, and returns whether any has lost its space.
    fn zero_step(&self, step: &Range<u64>, may_free: bool) -> io::Result<bool> {
        let (top, geometry) = (self.chain.top(), self.geometry());
        let table = top.table(step.start, Wait::Yes)?;
        let mut pieces = top.pieces(table, step, Wait::Yes)?;
        let (mut left, mut wiped, mut covers) = (Vec::new(), Vec::new(), Vec::new());
        let mut changed = false;
        for (index, piece) in pieces.iter_mut().enumerate() {
            let (old, extent) = (piece.entry, piece.entry.extent(geometry));
            if extent.is_none() && self.chain.is_zero(0, &piece.bytes, Wait::Yes)? {
                continue;
            }
            let own = top.own_host(old).filter(|_| table.is_some_and(|it| it.own));
            let kept = own.filter(|_| !may_free);
            if !geometry.is_version_2 && (kept.is_some() || self.chain.depth() > 1) {
                piece.entry = Entry::zeros(geometry, kept);
            } else if kept.is_none() && self.chain.is_zero(1, &piece.bytes, Wait::Yes)? {
                piece.entry = Entry::default();
            } else if let Some(host) = own {
                // Version 2 can only show zeros by holding them.
                push_run(&mut wiped, host..host + geometry.cluster_size());
                continue;
            } else {
                covers.push(index);
            }
            changed |= piece.entry != old || covers.last() == Some(&index);
            match extent.filter(|_| kept.is_none()) {
                Some(extent) if geometry.external => push_run(&mut wiped, extent),
                Some(extent) => push_run(&mut left, geometry.clusters(&extent)),
                None => {}
            }
        }
        let unmapped = !left.is_empty() || geometry.external && !wiped.is_empty();
        if changed {
            let table = self.own_table(step.start, Wait::Yes)?;
            if !left.is_empty() {
                self.allocator.unsettle()?;
            }
            let taken = self.allocator.take(covers.len(), Wait::Yes)?;
            for (index, cluster) in covers.into_iter().zip(&taken) {
                let bytes = geometry.bytes(&(*cluster..cluster + 1));
                pieces[index].entry = Entry::data(geometry, bytes.start);
                push_run(&mut wiped, bytes);
            }
            self.or_retire(top.put(table, &pieces), &taken)?;
            self.allocator.retire(left);
        }
        for bytes in wiped {
            (self.data).zero(bytes.start, bytes.end - bytes.start, may_free)?;
        }
        Ok(unmapped)
    }
}
