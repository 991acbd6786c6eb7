//! The size that a guest should have, from its own statistics. Counts are of pages.
//!
//! The daemons of a cluster never talk to each other. Each sees how much of the cluster is promised
//! to nobody, and holds what its guest can do without only while enough is. A guest that grows
//! takes from that spare memory, and the others make it up.

use std::time::{Duration, Instant};

use crate::PAGE;

/// How long memory must have been idle before it goes back to a cluster that is not short.
const PATIENCE: Duration = Duration::from_secs(2);
/// No smaller change is worth an interrupt.
const STEP: u64 = (1 << 20) / PAGE;

/// A guest and its cluster at one moment.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Observation {
    /// What the guest has.
    pub size: u64,
    /// Of that, what it does not use.
    pub free: u64,
    /// The same, with the caches that it can drop.
    pub available: u64,
    /// What it was last told to have.
    pub target: u64,
    /// What it could have: its allowance, and all that is promised to nobody.
    pub room: u64,
}

#[derive(Debug)]
pub(crate) struct Policy {
    minimum: u64,
    maximum: u64,
    headroom: u64,
    idle_since: Option<Instant>,
}

impl Policy {
    pub fn new(minimum: u64, maximum: u64, headroom: Option<u64>) -> Self {
        let headroom = headroom.unwrap_or((maximum / 16).max(16 * STEP));
        Self {
            minimum,
            maximum,
            headroom: headroom.max(STEP).min(maximum),
            idle_since: None,
        }
    }

    /// Enough for a distribution's kernel to get as far as its balloon driver. Linux's table of
    /// pages takes a sixty-fourth of the maximum.
    pub fn at_boot(&self) -> u64 {
        self.bounded(128 * STEP + self.maximum / 64)
    }

    /// The target for a guest that ran out of memory, and helped itself to `size`.
    pub fn after_oom(&mut self, size: u64) -> u64 {
        self.idle_since = None;
        self.bounded(size + self.headroom)
    }

    /// A new target, if it is worth telling the guest.
    pub fn decide(&mut self, seen: Observation, now: Instant) -> Option<u64> {
        let wanted = self.wanted(seen);
        let spare = seen.room.saturating_sub(seen.target);
        let margin = (self.headroom / 4).max(STEP);
        if wanted >= seen.target {
            self.idle_since = None;
            let gain = wanted - seen.target;
            let pressed = seen.available < margin || wanted == self.maximum;
            return (gain >= margin || (gain != 0 && pressed)).then_some(wanted);
        }
        let excess = seen.target - wanted;
        let urgent_from = match spare {
            _ if spare < self.headroom / 2 => STEP,
            _ if spare < 2 * self.headroom => margin,
            _ => u64::MAX,
        };
        let idle = excess >= 2 * margin;
        self.idle_since = idle.then(|| self.idle_since.unwrap_or(now));
        let waited = self.idle_since.is_some_and(|since| now - since >= PATIENCE);
        (waited || excess >= urgent_from).then_some(wanted)
    }

    fn wanted(&self, seen: Observation) -> u64 {
        let headroom = self.headroom;
        let used = seen.size.saturating_sub(seen.available);
        let cached = seen.size.saturating_sub(seen.free).max(used);
        let leaving = |spare| seen.room.saturating_sub(spare);
        // Caches go first when the cluster is short, and then most of the headroom.
        let wanted = (cached + headroom)
            .min(leaving(2 * headroom).max(used + headroom))
            .min(leaving(headroom / 2).max(used + headroom / 4));
        self.bounded(wanted.min(seen.room))
    }

    fn bounded(&self, pages: u64) -> u64 {
        pages.clamp(self.minimum, self.maximum)
    }
}

#[cfg(test)]
mod tests;
