//! A split virtqueue (virtio 1.2, section 2.7) that has its buffers from the start.
//!
//! Descriptor N is always buffer N. So nothing is allocated while it runs, and of all that the daemon
//! can write, only a buffer's number and length are read. Both are checked.

use core::ptr;
use core::sync::atomic::AtomicU16;
use core::sync::atomic::Ordering::{Acquire, Release};

use virtio_drivers::transport::Transport;
use virtio_drivers::{BufferDirection, Hal, PAGE_SIZE};

use super::error::{OpenError, SendError};
use crate::virtio::dma::Dma;
use crate::virtio::slot::Slot;

pub const BUFFERS: usize = u32::BITS as usize;
pub const BUFFER_SIZE: usize = 512;

/// Offsets in its memory, which starts with the descriptors.
const AVAILABLE: usize = 16 * BUFFERS;
const USED: usize = 2048;
const DATA: usize = PAGE_SIZE;
const PAGES: usize = 1 + BUFFERS * BUFFER_SIZE / PAGE_SIZE;

const DESCRIPTOR_WRITE: u32 = 2;
const AVAILABLE_NO_INTERRUPT: u16 = 1;

#[derive(Debug)]
pub struct Ring {
    queue: u16,
    memory: usize,
    /// A bit for each buffer that the device has.
    lent: u32,
    offered: u16,
    notified: u16,
    taken: u16,
}

impl Ring {
    pub fn new(queue: u16) -> Result<Self, OpenError> {
        let (memory @ 1.., _) = Dma::dma_alloc(PAGES, BufferDirection::Both) else {
            return Err(OpenError::NoMemory);
        };
        let ring = Self {
            queue,
            memory: memory as usize,
            lent: 0,
            offered: 0,
            notified: 0,
            taken: 0,
        };
        ring.write(AVAILABLE, AVAILABLE_NO_INTERRUPT);
        Ok(ring)
    }

    /// Gives it to a device that is being set up, which must be reset before the ring is dropped.
    pub fn attach(&self, slot: &mut Slot) -> Result<(), OpenError> {
        if (slot.max_queue_size(self.queue) as usize) < BUFFERS {
            return Err(OpenError::Refused);
        }
        let [descriptors, available, used] =
            [0, AVAILABLE, USED].map(|at| (self.memory + at) as u64);
        slot.queue_set(self.queue, BUFFERS as u32, descriptors, available, used);
        Ok(())
    }

    /// How many buffers the device does not have.
    pub fn room(&self) -> usize {
        self.lent.count_zeros() as usize
    }

    /// Hands the device a buffer that holds these two parts. There must be room.
    pub fn send(&mut self, header: &[u8], payload: &[u8]) {
        let (buffer, length) = (self.vacant(), header.len() + payload.len());
        assert!(length <= BUFFER_SIZE);
        let to = self.address(buffer) as *mut u8;
        // SAFETY: both fit in the buffer, to which there is no reference.
        unsafe {
            ptr::copy_nonoverlapping(header.as_ptr(), to, header.len());
            ptr::copy_nonoverlapping(payload.as_ptr(), to.add(header.len()), payload.len());
        }
        self.offer(buffer, length, 0);
    }

    /// Takes back the buffers that the device has read.
    pub fn reclaim(&mut self) -> Result<(), SendError> {
        // Each turn takes a bit out of `lent`, so there are at most `BUFFERS`.
        while self.take()?.is_some() {}
        Ok(())
    }

    /// Hands the device every buffer that it does not have, to write to.
    pub fn fill(&mut self) {
        while self.room() != 0 {
            self.offer(self.vacant(), BUFFER_SIZE, DESCRIPTOR_WRITE);
        }
    }

    /// Copies the start of the next buffer that the device has written, and says how much that was.
    pub fn receive(&mut self, start: &mut [u8]) -> Result<Option<usize>, SendError> {
        let Some((buffer, written)) = self.take()? else {
            return Ok(None);
        };
        let length = written.min(BUFFER_SIZE).min(start.len());
        for (at, byte) in start[..length].iter_mut().enumerate() {
            *byte = self.read(DATA + buffer * BUFFER_SIZE + at);
        }
        self.fill();
        Ok(Some(length))
    }

    /// Tells the device of new buffers, if there are any.
    pub fn notify(&mut self, slot: &mut Slot) {
        if core::mem::replace(&mut self.notified, self.offered) != self.offered {
            slot.notify(self.queue);
        }
    }

    fn vacant(&self) -> usize {
        assert!(self.room() != 0);
        self.lent.trailing_ones() as usize
    }

    fn address(&self, buffer: usize) -> usize {
        self.memory + DATA + buffer * BUFFER_SIZE
    }

    fn offer(&mut self, buffer: usize, length: usize, flags: u32) {
        self.lent |= 1 << buffer;
        self.write(16 * buffer, self.address(buffer));
        self.write(16 * buffer + 8, [length as u32, flags]);
        let position = usize::from(self.offered) % BUFFERS;
        self.write(AVAILABLE + 4 + 2 * position, buffer as u16);
        self.offered = self.offered.wrapping_add(1);
        // Pairs with the daemon's acquire of this index.
        self.index(AVAILABLE).store(self.offered, Release);
    }

    fn take(&mut self) -> Result<Option<(usize, usize)>, SendError> {
        // Pairs with the daemon's release of this index.
        if self.index(USED).load(Acquire) == self.taken {
            return Ok(None);
        }
        let position = usize::from(self.taken) % BUFFERS;
        let [buffer, written] = self.read::<[u32; 2]>(USED + 4 + 8 * position);
        let bit = 1u32.checked_shl(buffer).unwrap_or(0);
        if self.lent & bit == 0 {
            return Err(SendError::Broken);
        }
        self.lent &= !bit;
        self.taken = self.taken.wrapping_add(1);
        Ok(Some((buffer as usize, written as usize)))
    }

    fn index(&self, ring: usize) -> &AtomicU16 {
        // SAFETY: it is aligned, and in the ring's memory.
        unsafe { AtomicU16::from_ptr((self.memory + ring + 2) as *mut u16) }
    }

    fn read<T: zerocopy::FromBytes>(&self, at: usize) -> T {
        // SAFETY: every caller's offset is aligned and in the ring's memory, and any bytes will do.
        unsafe { ((self.memory + at) as *const T).read_volatile() }
    }

    fn write<T>(&self, at: usize, value: T) {
        // SAFETY: every caller's offset is aligned and in the ring's memory.
        unsafe { ((self.memory + at) as *mut T).write_volatile(value) }
    }
}

impl Drop for Ring {
    fn drop(&mut self) {
        // SAFETY: they are the pages that `new` took, and `Dma` does not use the pointer.
        unsafe { Dma::dma_dealloc(self.memory as u64, ptr::NonNull::dangling(), PAGES) };
    }
}

/// The device's side, for tests.
#[cfg(test)]
impl Ring {
    pub fn complete(&self, buffer: u32, written: u32, contents: &[u8]) {
        for (at, &byte) in contents.iter().enumerate() {
            self.write(DATA + buffer as usize % BUFFERS * BUFFER_SIZE + at, byte);
        }
        let index: u16 = self.read(USED + 2);
        let position = usize::from(index) % BUFFERS;
        self.write(USED + 4 + 8 * position, [buffer, written]);
        self.write(USED + 2, index.wrapping_add(1));
    }
}
