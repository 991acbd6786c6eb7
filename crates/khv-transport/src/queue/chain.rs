//! From a chain of descriptors to two checked byte streams.

use std::ops::Range;
use std::time::Instant;

use nix::libc::iovec;

use virtio_bindings::virtio_ring;

use super::ring::Ring;
use super::span::MAX_SEGMENTS;
use super::{Reader, Writer};
use crate::Memory;

const F_NEXT: u16 = virtio_ring::VRING_DESC_F_NEXT as u16;
const F_WRITE: u16 = virtio_ring::VRING_DESC_F_WRITE as u16;
const F_INDIRECT: u16 = virtio_ring::VRING_DESC_F_INDIRECT as u16;

/// What makes a ring unusable.
#[derive(Debug, thiserror::Error)]
pub(super) enum Malformed {
    #[error("the available index jumped from {from} to {to}")]
    AvailableIndex { from: u16, to: u16 },
    #[error("descriptor {0} was made available while it is in use")]
    InUse(u16),
    #[error("descriptor {index} is outside a table of {size}")]
    Index { index: u16, size: u32 },
    #[error("a chain loops, or has more than {MAX_SEGMENTS} buffers")]
    TooLong,
    #[error("a chain holds 4 GiB or more")]
    TooLarge,
    #[error("the {len} bytes at {address:#x} are outside guest memory")]
    Outside { address: u64, len: u32 },
    #[error("a readable buffer follows a writable one")]
    Order,
    #[error("an indirect table is nested, is chained on, or has a bad length ({0} bytes)")]
    Indirect(u32),
    #[error("the guest's memory is gone")]
    MemoryLost,
}

/// One request: the bytes that the device may read, then those that it may write.
///
/// How the driver cut them into descriptors does not show. The chain keeps its memory mapped. Give
/// it back with [`Queue::complete`](super::Queue::complete) or [`unpop`](super::Queue::unpop).
#[derive(Debug)]
#[must_use = "the driver waits until the chain is completed"]
pub struct Chain(pub(super) Box<Parsed>);

/// Queues reuse these, so that a warm queue allocates nothing.
#[derive(Debug)]
pub(super) struct Parsed {
    pub head: u16,
    /// The start of its queue that the chain belongs to.
    pub run: u64,
    /// Which version of the queue's memory table `memory` is.
    pub table: u32,
    pub popped: Option<Instant>,
    segments: Vec<iovec>,
    first_writable: usize,
    readable_len: usize,
    writable_len: usize,
    selected: Vec<iovec>,
    memory: Memory,
}

// SAFETY: the pointers lead into guest memory, which `memory` keeps mapped for any thread.
unsafe impl Send for Parsed {}

impl Chain {
    pub(super) fn empty(memory: Memory, run: u64, table: u32) -> Self {
        Self(Box::new(Parsed {
            head: 0,
            run,
            table,
            popped: None,
            segments: Vec::new(),
            first_writable: 0,
            readable_len: 0,
            writable_len: 0,
            selected: Vec::new(),
            memory,
        }))
    }

    /// The first descriptor's index: below the ring's size, and unique among the chains in flight.
    #[inline]
    pub fn head(&self) -> u16 {
        self.0.head
    }

    /// The readable bytes, from their start.
    #[inline]
    pub fn reader(&self) -> Reader<'_> {
        let chain = &*self.0;
        let segments = &chain.segments[..chain.first_writable];
        Reader::new(segments, chain.readable_len, &chain.memory)
    }

    /// The writable bytes, from their start.
    #[inline]
    pub fn writer(&self) -> Writer<'_> {
        let chain = &*self.0;
        Writer::new(&chain.segments[chain.first_writable..], chain.writable_len)
    }

    /// What exists of a range of the readable bytes, as an array for asynchronous I/O.
    ///
    /// The array stays where it is, even if the chain is moved, until the chain is given back or
    /// this or [`writable_iovecs`](Self::writable_iovecs) is called again.
    #[inline]
    pub fn readable_iovecs(&mut self, range: Range<usize>) -> &[iovec] {
        let mut selected = std::mem::take(&mut self.0.selected);
        selected.clear();
        selected.extend(self.reader().skip(range.start).limit(range.len()).iovecs());
        self.0.selected = selected;
        &self.0.selected
    }

    /// As [`readable_iovecs`](Self::readable_iovecs), for the writable bytes.
    #[inline]
    pub fn writable_iovecs(&mut self, range: Range<usize>) -> &[iovec] {
        let mut selected = std::mem::take(&mut self.0.selected);
        selected.clear();
        selected.extend(self.writer().skip(range.start).limit(range.len()).iovecs());
        self.0.selected = selected;
        &self.0.selected
    }
}

struct Descriptor {
    address: u64,
    len: u32,
    flags: u16,
    next: u16,
}

impl Descriptor {
    /// Volatile, so that what was checked is not fetched again after the guest has changed it.
    ///
    /// # Safety
    ///
    /// 16 bytes at `source` must be mapped.
    #[inline]
    unsafe fn read(source: *const u8) -> Self {
        let words = source.cast::<u64>();
        // SAFETY: the caller vouches for the bytes. Only an indirect table can be misaligned.
        let [address, rest] = unsafe {
            if words.is_aligned() {
                [words.read_volatile(), words.add(1).read_volatile()].map(u64::from_le)
            } else {
                let bytes = source.cast::<[[u8; 8]; 2]>().read_volatile();
                bytes.map(u64::from_le_bytes)
            }
        };
        Self {
            address,
            len: rest as u32,
            flags: (rest >> 32) as u16,
            next: (rest >> 48) as u16,
        }
    }

    fn outside(&self) -> Malformed {
        Malformed::Outside {
            address: self.address,
            len: self.len,
        }
    }
}

impl Parsed {
    /// Reads each descriptor of the chain at `head` exactly once.
    #[inline(always)]
    pub fn parse(&mut self, ring: &Ring, head: u16) -> Result<(), Malformed> {
        self.head = head;
        self.segments.clear();
        (self.first_writable, self.readable_len, self.writable_len) = (0, 0, 0);
        let (mut table, mut size) = (ring.descriptors, u32::from(ring.layout.size));
        let (mut index, mut indirect, mut writing) = (head, false, false);

        // One more than the buffers, for the descriptor that names an indirect table.
        for _ in 0..=MAX_SEGMENTS {
            if u32::from(index) >= size {
                return Err(Malformed::Index { index, size });
            }
            // SAFETY: the table has `size` entries, all inside the ring's memory.
            let descriptor = unsafe { Descriptor::read(table.add(16 * usize::from(index))) };
            let Descriptor { len, flags, .. } = descriptor;

            if flags & F_INDIRECT != 0 {
                if indirect || flags & F_NEXT != 0 || len == 0 || len % 16 != 0 {
                    return Err(Malformed::Indirect(len));
                }
                let host = ring.memory.host_address(descriptor.address, len.into());
                table = host.ok_or_else(|| descriptor.outside())?;
                (size, index, indirect) = (len / 16, 0, true);
                continue;
            }

            self.append(&descriptor)?;
            if flags & F_WRITE != 0 {
                writing = true;
                self.writable_len += len as usize;
            } else if writing {
                return Err(Malformed::Order);
            } else {
                self.first_writable = self.segments.len();
                self.readable_len += len as usize;
            }
            if flags & F_NEXT == 0 {
                let total = u32::try_from(self.readable_len + self.writable_len);
                return total.map(drop).map_err(|_| Malformed::TooLarge);
            }
            index = descriptor.next;
        }
        Err(Malformed::TooLong)
    }

    /// A buffer that runs on into the next region becomes several segments.
    #[inline(always)]
    fn append(&mut self, descriptor: &Descriptor) -> Result<(), Malformed> {
        let (mut address, mut left) = (descriptor.address, u64::from(descriptor.len));
        while left != 0 {
            let found = self.memory.find(address);
            let (host, room) = found.ok_or_else(|| descriptor.outside())?;
            if self.segments.len() == MAX_SEGMENTS {
                return Err(Malformed::TooLong);
            }
            let len = left.min(room);
            self.segments.push(iovec {
                iov_base: host.cast(),
                iov_len: len as usize,
            });
            (address, left) = (address.wrapping_add(len), left - len);
        }
        Ok(())
    }

    /// Logs every writable byte: which of them the device or the kernel wrote is not known.
    #[cold]
    pub fn mark_dirty(&self, memory: &Memory) {
        for segment in &self.segments[self.first_writable..] {
            memory.mark_dirty(segment.iov_base.cast(), segment.iov_len);
        }
    }
}
