//! A mapping of a guest's memory, its log or its counters.

use std::fs::File;
use std::sync::atomic::{AtomicU64, Ordering};

use khv_client::{Context, Error, ErrorKind, Result};
use nix::libc::{MAP_SHARED, PROT_READ, PROT_WRITE};
use vm_memory::{FileOffset, MmapRegion, VolatileMemory, VolatileSlice};

/// Touching it raises SIGBUS once its guest is destroyed, so whoever does holds the guest's lock.
pub struct Memory(MmapRegion);

impl Memory {
    /// Maps `len` bytes of a guest's node, from `offset` on, for reading.
    pub fn read_only(node: &File, offset: u64, len: u64) -> Result<Self> {
        Self::map(node, offset, len, PROT_READ)
    }

    /// Maps the first `len` bytes of the memory of a guest that does not run.
    pub fn writable(node: &File, len: u64) -> Result<Self> {
        Self::writable_at(node, 0, len)
    }

    /// Maps `len` bytes of a guest's node, from `offset` on, for reading and writing.
    pub fn writable_at(node: &File, offset: u64, len: u64) -> Result<Self> {
        Self::map(node, offset, len, PROT_READ | PROT_WRITE)
    }

    fn map(node: &File, offset: u64, len: u64, access: i32) -> Result<Self> {
        let source = FileOffset::new(node.try_clone()?, offset);
        let region = MmapRegion::build(Some(source), len as usize, access, MAP_SHARED);
        region
            .map(Self)
            .map_err(|error| Error::wrap(ErrorKind::Other, error))
            .doing("map the guest")
    }

    /// The `len` bytes at `offset`, which must lie in the mapping.
    pub fn bytes(&self, offset: u64, len: u64) -> VolatileSlice<'_> {
        let slice = self.0.get_slice(offset as usize, len as usize);
        slice.expect("the range was checked against the mapping's size")
    }

    /// Fills the `len` bytes at `offset` with zeros.
    pub fn zero(&self, offset: u64, len: u64) {
        const ZEROS: [u8; 4096] = [0; _];
        for done in (0..len).step_by(ZEROS.len()) {
            self.bytes(offset + done, len - done).copy_from(&ZEROS);
        }
    }

    /// Stores a word that the firmware reads after the next request.
    pub fn set_word(&self, offset: usize, value: u64) {
        self.bytes(offset as u64, 8).copy_from(&[value]);
    }

    /// A counter that the firmware writes. Where order matters, the caller adds a fence.
    pub fn word(&self, offset: usize) -> u64 {
        let word = self.0.get_atomic_ref::<AtomicU64>(offset);
        word.expect("the offset is a field's")
            .load(Ordering::Relaxed)
    }
}
