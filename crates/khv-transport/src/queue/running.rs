//! The state of a started ring: popping, completing, and suppressing notifications.
//!
//! virtio-queue is not used here. It translates an address on every access, publishes each entry
//! apart, and cannot tell a broken chain from a short one.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU64, fence};
use std::time::Instant;

use super::chain::{Chain, Malformed};
use super::journal::{self, Journal};
use super::ring::{Layout, Ring};
use crate::Memory;
use crate::notifier::Notifier;
use crate::stats::Counters;

/// One pop in this many is timed. A prime, so as not to keep hitting one place in each batch.
const SAMPLE_EVERY: u8 = 17;

/// The order of the fields keeps `seen` from `next_available`. Side by side, they are loaded as one
/// word, which then waits for the last pop's narrower store.
#[derive(Debug)]
#[repr(C)]
pub(crate) struct Running {
    ring: Ring,
    journal: Journal,
    event_idx: bool,
    pub call: Option<Notifier>,
    pub error: Option<Notifier>,
    enabled: bool,
    /// It is disabled and has not been kicked since, so its memory is left alone. Linux's own
    /// frontend frees a ring as soon as it has disabled it.
    dozing: bool,
    pub failed: bool,
    /// The ring was in use before this start.
    pub resumed: bool,
    /// Tells this start of this queue from any other.
    run: u64,
    /// Counts changes of the memory table.
    table: u32,

    /// The available index as last read.
    seen: u16,
    /// Chains that were put back, or left by a predecessor. The journal has them in flight.
    replay: VecDeque<u16>,
    next_available: u16,
    /// The handler has asked for more than there was.
    starved: bool,
    /// The driver has been told to kick.
    armed: bool,

    published: u16,
    /// Heads in the used ring beyond `published`.
    completed: Vec<u16>,
    spare: Vec<Chain>,
    until_sample: u8,
}

impl Running {
    /// Takes up a ring where `journal` left it, or else at its used index.
    ///
    /// No position is taken from a frontend. One that has lost its backend can only guess, and a
    /// ring that was stopped in good order has nothing in flight.
    pub fn start(
        layout: Layout,
        memory: Memory,
        event_idx: bool,
        journal: Journal,
    ) -> Result<Self, String> {
        static RUNS: AtomicU64 = AtomicU64::new(0);

        let ring = Ring::new(layout, memory)?;
        if !journal.holds(layout.size) {
            let size = layout.size;
            return Err(format!(
                "its size, {size}, is too large for the in-flight area"
            ));
        }
        let used = ring.used_index();
        let recovered = journal.recover(&ring, used);
        let resumed = recovered.is_some() || used != 0;
        let replay = recovered.unwrap_or_else(|| {
            journal.begin(&ring, used);
            VecDeque::new()
        });
        let next_available = used.wrapping_add(replay.len() as u16);
        ring.set_kicks_wanted(true);
        Ok(Self {
            ring,
            journal,
            event_idx,
            call: None,
            error: None,
            enabled: true,
            dozing: false,
            failed: false,
            resumed,
            run: RUNS.fetch_add(1, Relaxed),
            table: 0,
            seen: next_available,
            next_available,
            replay,
            starved: false,
            armed: true,
            published: used,
            completed: Vec::new(),
            spare: Vec::new(),
            until_sample: 0,
        })
    }

    /// Leaves the ring asking for kicks, as whoever serves it next may expect.
    pub fn stop(self) {
        if self.dozing {
            return;
        }
        self.settle();
        self.ring.set_kicks_wanted(true);
        if self.event_idx {
            self.ring.set_available_event(self.published);
        }
    }

    #[inline]
    pub fn layout(&self) -> Layout {
        self.ring.layout
    }

    pub fn memory(&self) -> &Memory {
        &self.ring.memory
    }

    pub fn set_memory(&mut self, memory: Memory) -> Result<(), String> {
        self.ring = Ring::new(self.ring.layout, memory)?;
        self.table = self.table.wrapping_add(1);
        self.spare.clear();
        Ok(())
    }

    pub fn set_event_idx(&mut self, event_idx: bool) {
        if !self.dozing {
            self.ring.set_kicks_wanted(true);
        }
        (self.event_idx, self.armed) = (event_idx, true);
    }

    #[inline]
    pub fn is_enabled(&self) -> bool {
        self.enabled
    }

    pub fn set_enabled(&mut self, enabled: bool) {
        (self.enabled, self.dozing) = (enabled, self.dozing && !enabled);
        self.doze();
    }

    /// Has a disabled ring that is empty wait for a kick.
    #[inline]
    pub fn doze(&mut self) {
        if !self.enabled && !self.dozing && self.available() == 0 {
            self.arm();
            // Pairs with the driver's barrier between its index and its check whether to kick.
            fence(SeqCst);
            self.dozing = !self.has_news();
        }
    }

    pub fn kicked(&mut self) {
        self.dozing = false;
    }

    /// The used index.
    pub fn position(&self) -> u16 {
        self.published
    }

    /// Whether a start at the used index would pop exactly the chains that are still to be served.
    pub fn is_settled(&self) -> bool {
        let popped = 0..self.next_available.wrapping_sub(self.published);
        let heads = popped.map(|n| self.ring.available_head(self.published.wrapping_add(n)));
        heads.eq(self.replay.iter().copied())
    }

    /// Makes the ring [settled](Self::is_settled) if every chain in flight has been put back.
    ///
    /// One index is all that a migration tells its target, and no index describes a chain that
    /// later ones have overtaken. So its head is written again where the target starts to pop.
    /// These entries are ones that the driver has offered and cannot reuse until the used index
    /// has passed them, and a driver has no cause to read its own ring back.
    pub fn settle(&self) {
        let in_flight = self.next_available.wrapping_sub(self.published);
        let offered = self.ring.available_index().wrapping_sub(self.published);
        let is_as_we_left_it = self.ring.used_index() == self.published
            && (in_flight..=self.ring.layout.size).contains(&offered);
        if is_as_we_left_it && usize::from(in_flight) == self.replay.len() && !self.is_settled() {
            for (n, &head) in (0..in_flight).zip(&self.replay) {
                self.ring
                    .set_available_head(self.published.wrapping_add(n), head);
            }
        }
    }

    /// Changes whenever a chain is popped for good, or completed.
    #[inline]
    pub fn progress(&self) -> u32 {
        let popped = self.next_available.wrapping_sub(self.replay.len() as u16);
        u32::from(popped) << 16 | u32::from(self.published)
    }

    #[inline]
    pub fn available(&self) -> usize {
        if self.failed {
            return 0;
        }
        self.replay.len() + usize::from(self.seen.wrapping_sub(self.next_available))
    }

    #[inline]
    pub(super) fn prefetch(&self, count: usize) {
        let count = count.min(self.available().saturating_sub(self.replay.len()));
        let used = self.published.wrapping_add(self.completed.len() as u16);
        self.ring.prefetch(self.next_available, used, count as u16);
    }

    pub(super) fn fail(&mut self) {
        self.failed = true;
        if let Some(error) = &self.error {
            error.notify();
        }
    }

    #[inline]
    pub(super) fn refresh(&mut self) -> Result<(), Malformed> {
        if self.failed || self.dozing {
            return Ok(());
        }
        if self.armed && !self.event_idx {
            self.ring.set_kicks_wanted(false);
        }
        // With EVENT_IDX there is nothing to take back: the driver kicks once as it passes.
        self.armed = false;

        let (from, to) = (self.seen, self.ring.available_index());
        if self.ring.memory.is_lost() {
            return Err(Malformed::MemoryLost);
        }
        if to != from {
            if !self.can_advance_to(to) {
                return Err(Malformed::AvailableIndex { from, to });
            }
            (self.seen, self.starved) = (to, false);
        }
        Ok(())
    }

    #[inline]
    fn can_advance_to(&self, available: u16) -> bool {
        let outstanding = available.wrapping_sub(self.published);
        outstanding <= self.ring.layout.size
            && outstanding >= self.seen.wrapping_sub(self.published)
    }

    /// For a ring that is about to stop: if the driver has already taken its buffers back, as Linux
    /// does after a reset that its frontend did not pass on, there is nothing to serve or report.
    pub fn give_up_if_withdrawn(&mut self) {
        self.failed |= !self.dozing && !self.can_advance_to(self.ring.available_index());
    }

    #[inline]
    pub(super) fn pop(&mut self) -> Result<Option<Chain>, Malformed> {
        if self.available() == 0 {
            self.starved = true;
            return Ok(None);
        }
        let mut chain = self
            .spare
            .pop()
            .unwrap_or_else(|| Chain::empty(self.ring.memory.clone(), self.run, self.table));
        if let Some(head) = self.replay.pop_front() {
            chain.0.parse(&self.ring, head)?;
        } else {
            let head = self.ring.available_head(self.next_available);
            chain.0.parse(&self.ring, head)?;
            if self.journal.contains(head) {
                return Err(Malformed::InUse(head));
            }
            self.journal.set(head, true);
            self.next_available = self.next_available.wrapping_add(1);
        }
        chain.0.popped = (self.until_sample == 0).then(Instant::now);
        self.until_sample = self.until_sample.checked_sub(1).unwrap_or(SAMPLE_EVERY - 1);
        Ok(Some(chain))
    }

    #[inline]
    pub(super) fn unpop(&mut self, chain: Chain) {
        if chain.0.run != self.run {
            return;
        }
        self.replay.push_front(chain.head());
        self.recycle(chain);
    }

    #[inline(always)]
    pub(super) fn complete(&mut self, chain: Chain, written: u32, counters: &Counters) {
        if chain.0.run != self.run {
            return;
        }
        if self.ring.memory.is_logged() {
            chain.0.mark_dirty(&self.ring.memory);
        }
        let position = self.published.wrapping_add(self.completed.len() as u16);
        journal::step();
        self.ring.set_used(position, chain.head(), written);
        self.completed.push(chain.head());

        counters.bytes_from_guest.add(chain.reader().len() as u64);
        counters.bytes_to_guest.add(written.into());
        if let Some(popped) = chain.0.popped {
            counters.record_latency(popped.elapsed());
        }
        self.recycle(chain);
    }

    #[inline]
    fn recycle(&mut self, chain: Chain) {
        if chain.0.table == self.table {
            self.spare.push(chain);
        }
    }

    #[inline]
    pub(super) fn publish(&mut self, counters: &Counters) {
        let count = self.completed.len() as u16;
        if count == 0 {
            return;
        }
        counters.requests.add(count.into());
        let used = self.published.wrapping_add(count);
        journal::step();
        self.ring.set_used_index(used);
        self.journal.published(self.completed.drain(..), used);
        self.published = used;

        // Pairs with the driver's barrier between asking for interrupts and reading the used index.
        fence(SeqCst);
        let wanted = if self.event_idx {
            used.wrapping_sub(self.ring.used_event()).wrapping_sub(1) < count
        } else {
            self.ring.interrupts_wanted()
        };
        if wanted {
            self.interrupt(counters);
        }
    }

    pub fn interrupt(&self, counters: &Counters) {
        if let Some(call) = &self.call {
            counters.interrupts.add(1);
            call.notify();
        }
    }

    /// Whether the handler would want to hear of more buffers.
    #[inline]
    fn is_waiting(&self) -> bool {
        !self.failed && !self.dozing && (self.starved || self.available() == 0)
    }

    /// Whether buffers have arrived that the handler waits for.
    #[inline]
    pub fn has_news(&self) -> bool {
        self.is_waiting() && self.ring.available_index() != self.seen
    }

    /// Asks for a kick if the handler waits for buffers. A fence and [`Self::has_news`] must follow.
    pub fn arm(&mut self) {
        if self.is_waiting() {
            if self.event_idx {
                self.ring.set_available_event(self.seen);
            } else {
                self.ring.set_kicks_wanted(true);
            }
            self.armed = true;
        }
    }
}
