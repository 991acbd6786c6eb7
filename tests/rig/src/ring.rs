//! The driver's side of a split virtqueue (virtio 1.2, 2.7), on a little-endian host.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::fence;
use std::time::{Duration, Instant};

use vm_memory::ByteValued;
use vmm_sys_util::eventfd::{EFD_CLOEXEC, EFD_NONBLOCK, EventFd};

use crate::wait::readable;
use crate::{DEADLINE, Memory, feature};

const NO_INTERRUPT: u16 = 1;
const NO_NOTIFY: u16 = 1;

/// One piece of a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Buffer {
    /// Its guest-physical address, which is not checked.
    pub address: u64,
    /// Its length in bytes.
    pub len: u32,
    /// Whether the device writes it.
    pub writable: bool,
}

impl Buffer {
    /// A buffer that the device reads.
    pub fn readable(address: u64, len: u32) -> Self {
        Self {
            address,
            len,
            writable: false,
        }
    }

    /// A buffer that the device writes.
    pub fn writable(address: u64, len: u32) -> Self {
        Self {
            address,
            len,
            writable: true,
        }
    }

    /// Cuts the buffer at each of the ascending `offsets`, for another layout of the same bytes.
    pub fn split(self, offsets: &[u32]) -> Vec<Self> {
        let starts = [0].iter().chain(offsets);
        let ends = offsets.iter().chain([&self.len]);
        let piece = |(&start, &end): (&u32, &u32)| Self {
            address: self.address + u64::from(start),
            len: end - start,
            ..self
        };
        starts.zip(ends).map(piece).collect()
    }

    #[inline]
    fn descriptor(&self, next: Option<u16>) -> Descriptor {
        let write = if self.writable { Descriptor::WRITE } else { 0 };
        Descriptor {
            address: self.address,
            len: self.len,
            flags: write | next.map_or(0, |_| Descriptor::NEXT),
            next: next.unwrap_or(0),
        }
    }
}

/// `struct virtq_desc`, for building malformed rings.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
#[allow(missing_docs)]
pub struct Descriptor {
    pub address: u64,
    pub len: u32,
    pub flags: u16,
    pub next: u16,
}

// SAFETY: integers only, with no padding.
unsafe impl ByteValued for Descriptor {}

#[allow(missing_docs)]
impl Descriptor {
    pub const NEXT: u16 = 1;
    pub const WRITE: u16 = 2;
    pub const INDIRECT: u16 = 4;
}

/// A completed request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Used {
    /// What [`Ring::add`] returned: below the ring's size, so it can index a table of requests.
    pub head: u16,
    /// How many bytes the device says that it wrote.
    pub len: u32,
}

/// Where a ring's three parts are in guest memory.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct Layout {
    pub size: u16,
    pub descriptors: u64,
    pub available: u64,
    pub used: u64,
}

/// What the driver knows of a descriptor, kept where the device cannot change it.
#[derive(Clone, Copy, Default)]
struct Slot {
    next: u16,
    /// The length of the outstanding chain that starts here, or 0.
    chain: u16,
    table: u64,
    table_capacity: usize,
}

/// A split ring. It needs no socket: hand [`Ring::layout`] and the eventfds to any device.
///
/// Adding and completing requests allocates nothing. A device that completes a request twice, or
/// one that was never made, causes a panic.
pub struct Ring {
    /// The driver signals this when it has added requests.
    pub kick_fd: EventFd,
    /// The device signals this when it has completed requests.
    pub call_fd: EventFd,
    /// The device signals this when the ring has failed.
    pub error_fd: EventFd,
    /// How many times the driver has kicked.
    pub kicks: u64,
    memory: Memory,
    layout: Layout,
    event_idx: bool,
    slots: Vec<Slot>,
    free: Vec<u16>,
    next_available: u16,
    kicked_at: u16,
    next_used: u16,
    known_used: u16,
    outstanding: usize,
}

impl Ring {
    /// An empty ring of `size` entries, which uses EVENT_IDX if that is among `features`.
    pub fn new(memory: &Memory, size: u16, features: u64) -> Self {
        assert!(size.is_power_of_two(), "ring size {size}");
        let entries = usize::from(size);
        let eventfd = || EventFd::new(EFD_NONBLOCK | EFD_CLOEXEC).expect("eventfd");
        Self {
            kick_fd: eventfd(),
            call_fd: eventfd(),
            error_fd: eventfd(),
            kicks: 0,
            memory: memory.clone(),
            layout: Layout {
                size,
                descriptors: memory.alloc(16 * entries),
                available: memory.alloc(6 + 2 * entries),
                used: memory.alloc(6 + 8 * entries),
            },
            event_idx: features & feature::EVENT_IDX != 0,
            slots: vec![Slot::default(); entries],
            free: (0..size).rev().collect(),
            next_available: 0,
            kicked_at: 0,
            next_used: 0,
            known_used: 0,
            outstanding: 0,
        }
    }

    /// Empties a stopped ring, with both indices at `index`: 0 as after a reboot, or near the wrap.
    pub fn reset(&mut self, index: u16) {
        let Layout {
            size,
            available,
            used,
            ..
        } = self.layout;
        self.memory.fill(available, 6 + 2 * usize::from(size), 0);
        self.memory.fill(used, 6 + 8 * usize::from(size), 0);
        for field in [
            available + 2,
            used + 2,
            self.used_event_at(),
            self.available_event_at(),
        ] {
            self.memory.store(field, index);
        }
        self.slots.iter_mut().for_each(|slot| slot.chain = 0);
        self.free = (0..size).rev().collect();
        (self.next_available, self.kicked_at) = (index, index);
        (self.next_used, self.known_used) = (index, index);
        self.outstanding = 0;
    }

    /// Where the ring is.
    pub fn layout(&self) -> Layout {
        self.layout
    }

    /// How many descriptors are free.
    pub fn free(&self) -> usize {
        self.free.len()
    }

    /// How many requests have been added and not yet popped.
    pub fn outstanding(&self) -> usize {
        self.outstanding
    }

    /// Adds a chain and returns its head. The device sees it after [`Ring::kick`].
    #[inline]
    #[track_caller]
    pub fn add(&mut self, buffers: &[Buffer]) -> u16 {
        assert!(buffers.len() <= self.free.len(), "the ring is full");
        let head = self.free.pop().expect("the ring is full");
        let (last, others) = buffers.split_last().expect("a chain needs a buffer");
        let mut index = head;
        for buffer in others {
            let next = self.free.pop().expect("counted above");
            self.slots[usize::from(index)].next = next;
            self.set_descriptor(index, buffer.descriptor(Some(next)));
            index = next;
        }
        self.set_descriptor(index, last.descriptor(None));
        self.track(head, buffers.len() as u16)
    }

    /// Like [`Ring::add`], through an indirect table.
    #[track_caller]
    pub fn add_indirect(&mut self, buffers: &[Buffer]) -> u16 {
        let head = self.free.pop().expect("the ring is full");
        let slot = &mut self.slots[usize::from(head)];
        if slot.table_capacity < buffers.len() {
            slot.table_capacity = buffers.len().next_power_of_two();
            slot.table = self.memory.alloc(16 * slot.table_capacity);
        }
        let address = slot.table;
        for (i, buffer) in buffers.iter().enumerate() {
            let next = (i + 1 < buffers.len()).then(|| i as u16 + 1);
            self.memory
                .store(address + 16 * i as u64, buffer.descriptor(next));
        }
        let len = 16 * buffers.len() as u32;
        self.set_descriptor(
            head,
            Descriptor {
                address,
                len,
                flags: Descriptor::INDIRECT,
                next: 0,
            },
        );
        self.track(head, 1)
    }

    #[inline]
    fn track(&mut self, head: u16, chain: u16) -> u16 {
        self.slots[usize::from(head)].chain = chain;
        self.outstanding += 1;
        self.offer(head);
        head
    }

    /// Shows the device what was added, without notifying it.
    #[inline]
    pub fn publish(&mut self) {
        self.set_available_index(self.next_available);
    }

    /// Publishes, and notifies the device unless it has asked not to be. True if it notified.
    #[inline]
    pub fn kick(&mut self) -> bool {
        self.publish();
        // Pairs with the device's barrier between enabling kicks and looking at the index again.
        fence(SeqCst);
        let (old, new) = (self.kicked_at, self.next_available);
        self.kicked_at = new;
        let wanted = if self.event_idx {
            let event = self.memory.atomic(self.available_event_at()).load(Relaxed);
            new.wrapping_sub(event).wrapping_sub(1) < new.wrapping_sub(old)
        } else {
            self.memory.atomic(self.layout.used).load(Relaxed) & NO_NOTIFY == 0
        };
        if wanted {
            self.notify();
        }
        wanted
    }

    /// Whether the device has asked to be notified of the next buffer, as it does before it sleeps.
    pub fn wants_kick(&self) -> bool {
        match self.event_idx {
            true => self.memory.atomic(self.available_event_at()).load(Relaxed) == self.kicked_at,
            false => self.memory.atomic(self.layout.used).load(Relaxed) & NO_NOTIFY == 0,
        }
    }

    /// Notifies the device whether it wants that or not. Publishes nothing.
    pub fn notify(&mut self) {
        self.kicks += 1;
        self.kick_fd.write(1).expect("kick");
    }

    /// Takes the next completion, if there is one.
    #[inline]
    #[track_caller]
    pub fn pop(&mut self) -> Option<Used> {
        if self.next_used == self.known_used {
            self.known_used = self.used_index();
            if self.next_used == self.known_used {
                return None;
            }
        }
        let entry = u64::from(self.next_used & (self.layout.size - 1));
        let [id, len] = self
            .memory
            .load::<[u32; 2]>(self.layout.used + 4 + 8 * entry);
        self.next_used = self.next_used.wrapping_add(1);
        let slot = self.slots.get_mut(id as usize);
        let chain = slot.map_or(0, |slot| std::mem::take(&mut slot.chain));
        assert!(
            chain > 0,
            "the device completed {id}, which is not outstanding"
        );
        let mut index = id as u16;
        for _ in 0..chain {
            self.free.push(index);
            index = self.slots[usize::from(index)].next;
        }
        self.outstanding -= 1;
        Some(Used {
            head: id as u16,
            len,
        })
    }

    /// Sleeps until the next completion; `None` if no interrupt announces one within `timeout`.
    #[track_caller]
    pub fn wait_timeout(&mut self, timeout: Duration) -> Option<Used> {
        loop {
            if let Some(used) = self.pop() {
                return Some(used);
            }
            // No last look after the time-out: that would hide a lost interrupt.
            if !self.enable_interrupts() && !self.wait_interrupt(timeout) {
                return None;
            }
        }
    }

    /// Sleeps until the next completion. Panics after [`DEADLINE`].
    #[track_caller]
    pub fn wait(&mut self) -> Used {
        self.wait_timeout(DEADLINE)
            .expect("no completion was announced before the deadline")
    }

    /// Spins until the next completion, with interrupts off. Panics after [`DEADLINE`].
    #[track_caller]
    pub fn spin(&mut self) -> Used {
        if let Some(used) = self.pop() {
            return used;
        }
        self.disable_interrupts();
        let mut since = None;
        loop {
            for _ in 0..1 << 16 {
                if let Some(used) = self.pop() {
                    return used;
                }
                std::hint::spin_loop();
            }
            let waited = since.get_or_insert_with(Instant::now).elapsed();
            assert!(waited < DEADLINE, "no completion before the deadline");
        }
    }

    /// Makes one request on an idle ring, waits for it, and returns the length written.
    #[track_caller]
    pub fn request(&mut self, buffers: &[Buffer]) -> u32 {
        let head = self.add(buffers);
        self.kick();
        let used = self.wait();
        assert_eq!(used.head, head, "another request completed first");
        used.len
    }

    /// Asks for an interrupt at the next completion. True if one is already there: do not sleep.
    pub fn enable_interrupts(&mut self) -> bool {
        self.set_interrupts(self.next_used, 0);
        // Pairs with the device's barrier between publishing and reading what the driver wants.
        fence(SeqCst);
        self.used_index() != self.next_used
    }

    /// Asks for no interrupts. With EVENT_IDX, one still comes when the index has gone round.
    pub fn disable_interrupts(&mut self) {
        self.set_interrupts(self.next_used.wrapping_sub(1), NO_INTERRUPT);
    }

    fn set_interrupts(&mut self, event: u16, flags: u16) {
        if self.event_idx {
            self.set_used_event(event);
        } else {
            self.memory
                .atomic(self.layout.available)
                .store(flags, Relaxed);
        }
    }

    /// Sleeps until an interrupt and clears it; false if `timeout` passes first.
    pub fn wait_interrupt(&self, timeout: Duration) -> bool {
        readable(&self.call_fd, timeout) && self.call_fd.read().is_ok()
    }

    /// Sleeps until the device reports the ring as failed; false if `timeout` passes first.
    pub fn wait_error(&self, timeout: Duration) -> bool {
        readable(&self.error_fd, timeout) && self.error_fd.read().is_ok()
    }
}

/// Raw access, with no checks and no bookkeeping.
impl Ring {
    /// Overwrites a descriptor, even one of a chain just added.
    #[inline]
    pub fn set_descriptor(&mut self, index: u16, descriptor: Descriptor) {
        self.memory
            .store(self.layout.descriptors + 16 * u64::from(index), descriptor);
    }

    /// Appends any `head` to the available ring. Watch [`Ring::used_index`] for the outcome.
    #[inline]
    pub fn offer(&mut self, head: u16) {
        let entry = u64::from(self.next_available & (self.layout.size - 1));
        self.memory
            .store(self.layout.available + 4 + 2 * entry, head);
        self.next_available = self.next_available.wrapping_add(1);
    }

    /// `avail.idx`, as published.
    pub fn available_index(&self) -> u16 {
        self.memory.atomic(self.layout.available + 2).load(Relaxed)
    }

    /// Sets `avail.idx`. Follow it with [`Ring::notify`]: a kick would put it right again.
    #[inline]
    pub fn set_available_index(&mut self, index: u16) {
        self.memory
            .atomic(self.layout.available + 2)
            .store(index, Release);
    }

    /// `used.idx`.
    #[inline]
    pub fn used_index(&self) -> u16 {
        self.memory.atomic(self.layout.used + 2).load(Acquire)
    }

    /// Sets `used_event`: the driver wants an interrupt when that entry is used.
    pub fn set_used_event(&mut self, index: u16) {
        self.memory
            .atomic(self.used_event_at())
            .store(index, Relaxed);
    }

    fn used_event_at(&self) -> u64 {
        self.layout.available + 4 + 2 * u64::from(self.layout.size)
    }

    fn available_event_at(&self) -> u64 {
        self.layout.used + 4 + 8 * u64::from(self.layout.size)
    }
}
