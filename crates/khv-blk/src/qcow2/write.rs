//! Writing, and mapping the clusters that a write needs.
//!
//! A cluster that reads as zeros is mapped to one from the reserve, which holds zeros too. That
//! changes nothing for a reader, so the entry and the data may reach the storage in any order, and
//! no flush is needed. Any other cluster is copied, and its entry is written only after a flush.

use std::io;
use std::ops::Range;

use super::Qcow2;
use super::entry::{Entry, Place};
use super::layer::{Piece, Table};
use super::layout::COPIED;
use super::refcounts::push_run;
use super::wait::{Wait, lock};
use crate::buffers::Buffers;

/// Enough for direct I/O on any common storage.
const ALIGNMENT: usize = 4096;

/// Data, and where on the disk it goes.
#[derive(Clone, Copy)]
pub(super) struct Write<'a> {
    pub data: Buffers<'a>,
    pub offset: u64,
}

impl<'a> Write<'a> {
    pub fn range(&self) -> Range<u64> {
        self.offset..self.offset + self.data.len() as u64
    }

    pub fn part(&self, range: &Range<u64>) -> Buffers<'a> {
        let rest = self.data.skip((range.start - self.offset) as usize);
        rest.take((range.end - range.start) as usize)
    }
}

impl Qcow2 {
    pub fn write(&self, data: Buffers, offset: u64) -> io::Result<()> {
        // The size need not be a multiple of the sector size.
        let data = data.take(self.len().saturating_sub(offset) as usize);
        let write = Write { data, offset };
        let mut rest = write.range();
        self.check_uncut()?;
        self.record(&rest, Wait::Yes)?;
        while !rest.is_empty() {
            let _pinned = self.allocator.pins.pin();
            if let Some((host, len)) = self.in_place(&rest, Wait::Yes)? {
                let run = rest.start..rest.start + len;
                self.data.write(write.part(&run), host)?;
                rest.start = run.end;
            } else {
                let step = self.chain.top().step(&rest);
                let _held = self.hold(&step, Wait::Yes)?;
                self.write_step(write, &step)?;
                rest.start = step.end;
            }
        }
        Ok(())
    }

    /// Where the start of a range may be overwritten, and how much of it.
    #[inline]
    pub(super) fn in_place(
        &self,
        range: &Range<u64>,
        wait: Wait,
    ) -> io::Result<Option<(u64, u64)>> {
        let top = self.chain.top();
        // Past the end of the file, a write would turn what is missing into zeros.
        let exists = |offset, len| offset + len <= top.data.known_len();
        Ok(
            match top.place(range.start, range.end - range.start, wait)? {
                (Place::Data { offset, own: true }, len) if exists(offset, len) => {
                    Some((offset, len))
                }
                _ => None,
            },
        )
    }

    /// Whether part of a write is zeros where the disk reads as zeros.
    pub(super) fn is_needless(
        &self,
        write: Write,
        part: &Range<u64>,
        wait: Wait,
    ) -> io::Result<bool> {
        Ok(write.part(part).is_zero() && self.chain.is_zero(0, part, wait)?)
    }

    /// The step must be held.
    pub(super) fn write_step(&self, write: Write, step: &Range<u64>) -> io::Result<()> {
        if self.is_needless(write, step, Wait::Yes)? {
            return Ok(());
        }
        let (top, geometry) = (self.chain.top(), self.geometry());
        let (table, mut pieces) = self.map_empty(write, step, Wait::Yes)?;
        let (mut direct, mut copies) = (Vec::new(), Vec::new());
        for (index, piece) in pieces.iter().enumerate() {
            if self.overwritable(piece.entry, &piece.bytes).is_some() {
                push_run(&mut direct, piece.bytes.clone());
            } else if !self.is_needless(write, &piece.bytes, Wait::Yes)? {
                copies.push(index);
            }
        }
        for mut rest in direct {
            while !rest.is_empty() {
                let run = top.place(rest.start, rest.end - rest.start, Wait::Yes)?;
                let (Place::Data { offset, .. }, len) = run else {
                    return Err(super::layout::corrupt("its tables overlap"));
                };
                let part = rest.start..rest.start + len;
                self.data.write(write.part(&part), offset)?;
                rest.start = part.end;
            }
        }
        if copies.is_empty() {
            return Ok(());
        }

        let is_homeless = |&&index: &&usize| self.home(&pieces[index]).is_none();
        let taken = (self.allocator).take(copies.iter().filter(is_homeless).count(), Wait::Yes)?;
        let (mut unused, mut left) = (taken.iter(), Vec::new());
        let copied = copies.into_iter().try_for_each(|index| {
            let piece = &mut pieces[index];
            let host = self.home(piece).unwrap_or_else(|| {
                left.extend(
                    piece
                        .entry
                        .extent(geometry)
                        .map(|it| geometry.clusters(&it)),
                );
                unused.next().expect("one was taken for each") << geometry.cluster_bits
            });
            self.copy(write, piece, host)
        });
        let result = copied
            .and_then(|()| self.allocator.barrier.flush())
            .and_then(|()| top.put(table, &pieces));
        self.or_retire(result, &taken)?;
        self.allocator.retire(left);
        Ok(())
    }

    /// Gives back clusters that have been taken for a change, if that has failed.
    pub(super) fn or_retire(&self, result: io::Result<()>, taken: &[u64]) -> io::Result<()> {
        let clusters = taken.iter().map(|&cluster| cluster..cluster + 1);
        result.inspect_err(|_| self.allocator.retire(clusters.collect()))
    }

    /// Where all of some bytes of a cluster may be overwritten.
    fn overwritable(&self, entry: Entry, bytes: &Range<u64>) -> Option<u64> {
        self.chain.top().own_host(entry)?;
        match entry.place(self.geometry(), bytes.start) {
            (Place::Data { offset, .. }, len) if bytes.start + len >= bytes.end => Some(offset),
            _ => None,
        }
    }

    /// The cluster of the file that a piece goes to, unless it needs a new one.
    fn home(&self, piece: &Piece) -> Option<u64> {
        match self.geometry().external {
            true => Some(piece.cluster.start),
            false => self.chain.top().own_host(piece.entry),
        }
    }

    /// Maps the clusters of a step that have no space and read as zeros, unless the write leaves
    /// them so. The step must be held.
    pub(super) fn map_empty(
        &self,
        write: Write,
        step: &Range<u64>,
        wait: Wait,
    ) -> io::Result<(Table, Vec<Piece>)> {
        let (top, geometry) = (self.chain.top(), self.geometry());
        let table = self.own_table(step.start, wait)?;
        let mut pieces = top.pieces(Some(table), step, wait)?;
        let (size, mut empty) = (geometry.cluster_size(), Vec::new());
        for piece in &mut pieces {
            if piece.entry.extent(geometry).is_none()
                && !write.part(&piece.bytes).is_zero()
                && self.chain.is_zero(0, &piece.cluster, wait)?
                && (!geometry.external || top.data.hole_len(piece.cluster.start, size)? == size)
            {
                empty.push(piece);
            }
        }
        if !empty.is_empty() {
            let count = if geometry.external { 0 } else { empty.len() };
            let taken = self.allocator.take(count, wait)?;
            for (nth, piece) in empty.into_iter().enumerate() {
                let host = taken.get(nth).map_or(piece.cluster.start, |it| it * size);
                piece.entry = Entry::data(geometry, host);
            }
            self.or_retire(top.put(table, &pieces), &taken)?;
        }
        Ok((table, pieces))
    }

    /// Writes a piece to the cluster at `host`, with as much of what surrounds it as its new entry
    /// will claim, and gives the piece that entry.
    fn copy(&self, write: Write, piece: &mut Piece, host: u64) -> io::Result<()> {
        let (geometry, old, cluster) = (self.geometry(), piece.entry, piece.cluster.clone());
        let at = |offset: u64| host + offset - cluster.start;
        if old.extent(geometry).is_some() && old.host(geometry) != Some(host) {
            piece.entry = Entry::data(geometry, host);
            return self.write_padded(write, &piece.bytes, &cluster, host);
        }
        // Subclusters that hold data are being written in place by others, so they get no padding.
        let (unit, mut rest) = (1 << geometry.subcluster_bits(), piece.bytes.clone());
        while !rest.is_empty() {
            let (place, len) = old.place(geometry, rest.start);
            let run = rest.start..rest.end.min(rest.start + len);
            let padded = match place {
                Place::Data { .. } => run.clone(),
                _ => run.start / unit * unit..run.end.next_multiple_of(unit),
            };
            self.write_padded(write, &run, &padded, at(padded.start))?;
            rest.start = run.end;
        }
        piece.entry = old.with_data(geometry, host, &piece.bytes);
        Ok(())
    }

    /// Writes the disk's range `padded` to `host`: `part` from the write, and the rest as it is.
    fn write_padded(
        &self,
        write: Write,
        part: &Range<u64>,
        padded: &Range<u64>,
        host: u64,
    ) -> io::Result<()> {
        if part == padded {
            return self.data.write(write.part(part), host);
        }
        let len = (padded.end - padded.start) as usize;
        let mut buffer = vec![0; len + ALIGNMENT];
        let start = buffer.as_ptr().align_offset(ALIGNMENT);
        let bytes = &mut buffer[start..][..len];
        self.chain.read((&mut *bytes).into(), padded.start)?;
        (write.part(part)).copy_to(&mut bytes[(part.start - padded.start) as usize..]);
        // A data file is no longer than the disk.
        let len = len.min((self.chain.top().size() - padded.start) as usize);
        self.data.write((&mut bytes[..len]).into(), host)
    }

    /// The L2 table for a byte of the disk. It is made if there is none, and copied if a snapshot
    /// shares it. Some range must be held.
    pub(super) fn own_table(&self, offset: u64, wait: Wait) -> io::Result<Table> {
        let (top, geometry) = (self.chain.top(), self.geometry());
        if let Some(table) = top.table(offset, wait)?.filter(|table| table.own) {
            return Ok(table);
        }
        wait.allow()?;
        let _making = lock(&self.making_table);
        let old = match top.table(offset, wait)? {
            Some(table) if table.own => return Ok(table),
            old => old.map(|table| table.offset..table.offset + geometry.cluster_size()),
        };
        let taken = self.allocator.take(1, wait)?;
        let new = geometry.bytes(&(taken[0]..taken[0] + 1));
        let linked = (old.clone())
            .map_or(Ok(()), |old| self.copy_table(old, new.start))
            .and_then(|()| {
                top.tables.forget(new.clone());
                (top.tables).put(top.l1_entry_at(offset), &[new.start | COPIED])
            });
        self.or_retire(linked, &taken)?;
        (self.allocator).retire(Vec::from_iter(old.map(|old| geometry.clusters(&old))));
        Ok(Table {
            offset: new.start,
            own: true,
        })
    }

    /// Copies a table that nobody is changing, and flushes, so that the copy can be pointed to.
    pub(super) fn copy_table(&self, old: Range<u64>, new: u64) -> io::Result<()> {
        let (file, mut bytes) = (self.file(), vec![0; (old.end - old.start) as usize]);
        file.read_cached(&mut bytes, old.start)?;
        file.write_cached(&mut bytes, new)?;
        self.allocator.barrier.flush()
    }
}
