//! The bytes that wait in one direction of a port.

use std::collections::VecDeque;

use crate::spool::Spool;

/// A queue in which each byte has a position, counted from the first that it ever held.
///
/// The bytes are in the spool if there is one. What that cannot take, as on a full file system,
/// follows them in memory.
#[derive(Debug, Default)]
pub(crate) struct Store {
    start: u64,
    spool: Option<Spool>,
    memory: VecDeque<u8>,
}

impl Store {
    /// A store that starts with what `spool` holds.
    pub(crate) fn spooled(spool: Spool) -> Self {
        Self {
            spool: Some(spool),
            ..Self::default()
        }
    }

    /// The position of the oldest byte.
    pub(crate) fn start(&self) -> u64 {
        self.start
    }

    /// The position of the next byte to come.
    pub(crate) fn end(&self) -> u64 {
        self.start + self.len() as u64
    }

    pub(crate) fn len(&self) -> usize {
        self.spooled_len() + self.memory.len()
    }

    fn spooled_len(&self) -> usize {
        self.spool.as_ref().map_or(0, Spool::len)
    }

    pub(crate) fn push(&mut self, bytes: &[u8]) {
        if let Some(spool) = self.spool.as_mut().filter(|_| self.memory.is_empty()) {
            match spool.push(bytes) {
                Ok(()) => return,
                Err(error) => tracing::warn!(
                    "a port's bytes wait in memory, where they cannot outlive the daemon, as its \
                     file cannot be written: {error}"
                ),
            }
        }
        self.memory.extend(bytes);
    }

    /// Appends up to `most` bytes to `bytes`, from `position` or else from the oldest. Returns the
    /// position of the first of them.
    pub(crate) fn read(&mut self, position: u64, most: usize, bytes: &mut Vec<u8>) -> u64 {
        let position = position.clamp(self.start, self.end());
        let (skipped, spooled) = ((position - self.start) as usize, self.spooled_len());
        let (from_spool, before) = (spooled.saturating_sub(skipped).min(most), bytes.len());
        bytes.resize(before + from_spool, 0);
        if let Some(spool) = &self.spool
            && let Err(error) = spool.read(skipped, &mut bytes[before..])
        {
            tracing::error!("lost {spooled} bytes of a port, whose file cannot be read: {error}");
            bytes.truncate(before);
            self.release(self.start + spooled as u64);
            return self.read(position, most, bytes);
        }
        let rest = self.memory.range(skipped.saturating_sub(spooled)..);
        bytes.extend(rest.take(most - from_spool));
        position
    }

    /// Forgets the bytes before `position`.
    pub(crate) fn release(&mut self, position: u64) {
        let count = (position.clamp(self.start, self.end()) - self.start) as usize;
        let from_spool = count.min(self.spooled_len());
        if let Some(spool) = self.spool.as_mut().filter(|_| from_spool != 0)
            && let Err(error) = spool.pop(from_spool)
        {
            tracing::warn!("cannot note in a port's file what has been delivered: {error}");
        }
        self.memory.drain(..count - from_spool);
        self.start += count as u64;
    }

    /// Forgets every byte, and `count` more that never came.
    pub(crate) fn skip(&mut self, count: usize) {
        self.release(self.end());
        self.start += count as u64;
    }

    /// Gives back the memory that a burst took beyond `usual`, once the burst has passed.
    pub(crate) fn shrink(&mut self, usual: usize) {
        if self.memory.is_empty() {
            self.memory.shrink_to(usual);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::fs::File;
    use std::os::unix::fs::MetadataExt;

    use super::*;

    fn on(file: &File) -> Store {
        Store::spooled(Spool::open(file.try_clone().unwrap()).unwrap())
    }

    fn contents(store: &mut Store) -> Vec<u8> {
        let mut bytes = Vec::new();
        store.read(0, usize::MAX, &mut bytes);
        bytes
    }

    #[test]
    fn a_file_that_is_never_empty_stays_small_and_a_successor_finds_the_rest() {
        let file = tempfile::tempfile().unwrap();
        let mut store = on(&file);
        for number in 0..=255 {
            store.push(&[number; 30_000]);
            store.release(store.end() - 5);
        }
        assert!(file.metadata().unwrap().blocks() * 512 < 256 << 10);
        assert_eq!(contents(&mut on(&file)), [255; 5]);
        store.release(u64::MAX);
        assert_eq!(file.metadata().unwrap().len(), 0);
    }

    #[test]
    fn bytes_that_the_file_refuses_follow_those_in_it() {
        let file = tempfile::NamedTempFile::new().unwrap();
        on(file.as_file()).push(b"first ");
        let mut store = on(&File::open(&file).unwrap());
        store.push(b"second");
        assert_eq!(contents(&mut store), b"first second");
        store.release(8);
        assert_eq!(contents(&mut store), b"cond");
    }

    #[test]
    fn a_file_that_was_cut_short_costs_its_bytes_and_makes_up_none() {
        let file = tempfile::tempfile().unwrap();
        let mut store = on(&file);
        store.push(b"gone");
        file.set_len(0).unwrap();
        assert_eq!(contents(&mut store), b"");
        store.push(b"next");
        assert_eq!((store.start(), contents(&mut store)), (4, b"next".into()));
    }
}
