//! Counters that a worker keeps without atomic read-modify-writes, and any thread can read.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

/// Four buckets for each power of two of nanoseconds, up to 18 minutes.
const BUCKETS: usize = 156;

/// A counter that one thread writes, with no atomic read-modify-write, and any thread can read.
#[derive(Debug, Default)]
pub struct Counter(AtomicU64);

impl Counter {
    /// Adds to it. Only one thread at a time may.
    #[inline]
    pub fn add(&self, amount: u64) {
        self.0.store(self.get().wrapping_add(amount), Relaxed);
    }

    /// Its value.
    #[inline]
    pub fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }
}

/// Aligned so that two workers never write to one cache line.
#[derive(Debug)]
#[repr(align(128))]
pub(crate) struct Counters {
    pub requests: Counter,
    pub bytes_from_guest: Counter,
    pub bytes_to_guest: Counter,
    pub kicks: Counter,
    pub interrupts: Counter,
    pub failures: Counter,
    latency: [Counter; BUCKETS],
}

impl Default for Counters {
    fn default() -> Self {
        Self {
            requests: Counter::default(),
            bytes_from_guest: Counter::default(),
            bytes_to_guest: Counter::default(),
            kicks: Counter::default(),
            interrupts: Counter::default(),
            failures: Counter::default(),
            latency: std::array::from_fn(|_| Counter::default()),
        }
    }
}

impl Counters {
    pub fn record_latency(&self, latency: Duration) {
        let nanos = (latency.as_nanos() as u64).max(4);
        let shift = nanos.ilog2() - 2;
        let bucket = 4 * shift as usize + (nanos >> shift) as usize - 4;
        self.latency[bucket.min(BUCKETS - 1)].add(1);
    }
}

/// The counters of one device. Clones share them, and they carry on across resets and frontends.
#[derive(Clone, Debug, Default)]
pub struct Stats(Arc<Mutex<BTreeMap<u16, Arc<Counters>>>>);

impl Stats {
    pub(crate) fn queue(&self, index: u16) -> Arc<Counters> {
        let mut queues = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        queues.entry(index).or_default().clone()
    }

    /// The figures so far, for each queue whose worker has ever run.
    pub fn snapshot(&self) -> Vec<QueueStats> {
        let queues = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let read = |(&queue, counters): (&u16, &Arc<Counters>)| QueueStats {
            queue,
            requests: counters.requests.get(),
            bytes_from_guest: counters.bytes_from_guest.get(),
            bytes_to_guest: counters.bytes_to_guest.get(),
            kicks: counters.kicks.get(),
            interrupts: counters.interrupts.get(),
            failures: counters.failures.get(),
            latency: Latency(counters.latency.iter().map(Counter::get).collect()),
        };
        queues.iter().map(read).collect()
    }
}

/// One queue's figures.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct QueueStats {
    /// The queue's number.
    pub queue: u16,
    /// Chains completed.
    pub requests: u64,
    /// Their readable bytes, headers included.
    pub bytes_from_guest: u64,
    /// The bytes written to them, headers included.
    pub bytes_to_guest: u64,
    /// Kicks that the worker noticed.
    pub kicks: u64,
    /// Interrupts sent.
    pub interrupts: u64,
    /// Times that the queue was failed.
    pub failures: u64,
    /// Time from pop to completion, of a sample of the chains.
    pub latency: Latency,
}

/// A histogram of durations.
#[derive(Clone, Debug, Default)]
pub struct Latency(Vec<u64>);

impl Latency {
    /// How many durations it holds.
    pub fn samples(&self) -> u64 {
        self.0.iter().sum()
    }

    /// The duration that `percent` of the samples stay under, at most a quarter too high.
    pub fn percentile(&self, percent: f64) -> Option<Duration> {
        let rank = ((self.samples() as f64 * percent / 100.0).ceil() as u64).max(1);
        let mut seen = 0;
        let bucket = self.0.iter().position(|count| {
            seen += count;
            seen >= rank
        })?;
        Some(Duration::from_nanos(
            (bucket as u64 % 4 + 5) << (bucket / 4),
        ))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_percentile_is_at_most_a_quarter_above_the_true_one() {
        let stats = Stats::default();
        let counters = stats.queue(0);
        assert_eq!(stats.snapshot()[0].latency.percentile(50.0), None);
        for micros in 1..=1000 {
            counters.record_latency(Duration::from_micros(micros));
        }
        let latency = &stats.snapshot()[0].latency;
        for percent in [1, 50, 99, 100] {
            let exact = Duration::from_micros(percent * 10);
            let given = latency.percentile(percent as f64).unwrap();
            assert!(exact <= given && given <= exact * 5 / 4, "{given:?}");
        }
    }
}
