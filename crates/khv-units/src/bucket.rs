//! Rate limiting for data paths.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

/// Time is kept in ticks shorter than a nanosecond, which is what ten bytes cost on a fast link.
const TICKS_PER_NANOSECOND: u64 = 16;
const TICKS_PER_SECOND: u128 = TICKS_PER_NANOSECOND as u128 * 1_000_000_000;
/// A caller that woke for each token would spend its time waking.
const SHORTEST_WAIT: u64 = TICKS_PER_NANOSECOND * 1_000_000;
/// A caller that sleeps on a debt still notices a raised limit.
const LONGEST_WAIT: u64 = 250 * SHORTEST_WAIT;

/// A token bucket that threads share without a lock, and whose limit can change at any time.
///
/// Work is admitted while there is a token, and may leave the bucket in debt. So a request larger
/// than the burst is never starved, and a cost may be charged once it is known. With no limit, each
/// call is one load.
///
/// ```
/// let bucket = khv_units::TokenBucket::new(1000);
/// assert!(bucket.take(5000).is_ok());
/// assert!(bucket.take(1).is_err());
/// bucket.set_rate(0);
/// assert!(bucket.take(1).is_ok());
/// ```
#[derive(Debug)]
pub struct TokenBucket {
    epoch: Instant,
    rate: AtomicU64,
    burst: AtomicU64,
    /// When the bucket will be full again. This one word is its whole state.
    full_at: AtomicU64,
}

impl Default for TokenBucket {
    fn default() -> Self {
        Self::new(0)
    }
}

impl TokenBucket {
    /// A full bucket that gains `rate` tokens a second. A rate of 0 is no limit.
    pub fn new(rate: u64) -> Self {
        Self {
            epoch: Instant::now(),
            rate: rate.into(),
            burst: 0.into(),
            full_at: 0.into(),
        }
    }

    /// Tokens a second, or 0 for no limit.
    #[inline]
    pub fn rate(&self) -> u64 {
        self.rate.load(Relaxed)
    }

    /// How many tokens a full bucket holds.
    pub fn burst(&self) -> u64 {
        match self.burst.load(Relaxed) {
            0 => self.rate().div_ceil(10),
            burst => burst,
        }
    }

    /// Changes the rate, and fills the bucket.
    pub fn set_rate(&self, rate: u64) {
        self.rate.store(rate, Relaxed);
        self.full_at.store(0, Relaxed);
    }

    /// Changes the burst. 0 gives the default, a tenth of a second's worth.
    pub fn set_burst(&self, burst: u64) {
        self.burst.store(burst, Relaxed);
    }

    /// Admits work and charges for it, or tells when to ask again.
    pub fn take(&self, tokens: u64) -> Result<(), Duration> {
        self.ready().map(|()| self.charge(tokens))
    }

    /// Whether work may start; if not, when to ask again (in 250 ms at most).
    ///
    /// To obey two buckets, ask both, then [`charge`](Self::charge) both.
    #[inline]
    pub fn ready(&self) -> Result<(), Duration> {
        match self.rate() {
            0 => Ok(()),
            rate => self.ready_at(rate, self.now()),
        }
    }

    /// Takes tokens, whether or not they are there.
    #[inline]
    pub fn charge(&self, tokens: u64) {
        match self.rate() {
            0 => {}
            rate => self.charge_at(rate, self.now(), tokens),
        }
    }

    fn now(&self) -> u64 {
        (self.epoch.elapsed().as_nanos() as u64).saturating_mul(TICKS_PER_NANOSECOND)
    }

    fn ready_at(&self, rate: u64, now: u64) -> Result<(), Duration> {
        let slack = cost(self.burst().saturating_sub(1), rate);
        match self
            .full_at
            .load(Relaxed)
            .saturating_sub(now.saturating_add(slack))
        {
            0 => Ok(()),
            wait => {
                // Sleeping for longer than the bucket takes to fill would lose tokens.
                let wait = wait.clamp(SHORTEST_WAIT.min(slack / 2), LONGEST_WAIT);
                Err(Duration::from_nanos(wait.div_ceil(TICKS_PER_NANOSECOND)))
            }
        }
    }

    fn charge_at(&self, rate: u64, now: u64, tokens: u64) {
        let cost = cost(tokens, rate);
        self.full_at.update(Relaxed, Relaxed, |full_at| {
            full_at.max(now).saturating_add(cost)
        });
    }
}

fn cost(tokens: u64, rate: u64) -> u64 {
    u64::try_from(u128::from(tokens) * TICKS_PER_SECOND / u128::from(rate)).unwrap_or(u64::MAX)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Tokens that a greedy caller gets in ten simulated seconds, and how often it sleeps.
    fn greedy(bucket: &TokenBucket, each: u64) -> (u64, u64) {
        let (mut now, mut tokens, mut sleeps) = (0, 0, 0);
        while now < 10 * TICKS_PER_SECOND as u64 {
            match bucket.ready_at(bucket.rate(), now) {
                Ok(()) => {
                    bucket.charge_at(bucket.rate(), now, each);
                    tokens += each;
                }
                Err(wait) => {
                    now += wait.as_nanos() as u64 * TICKS_PER_NANOSECOND;
                    sleeps += 1;
                }
            }
        }
        (tokens, sleeps)
    }

    #[test]
    fn a_greedy_caller_gets_the_rate_and_one_burst_without_spinning() {
        for (rate, each) in [
            (1, 1),
            (7, 1),
            (1000, 1),
            (50_000, 1),
            (1 << 30, 65_536),
            (100, 250),
        ] {
            let bucket = TokenBucket::new(rate);
            let (tokens, sleeps) = greedy(&bucket, each);
            let most = 10 * rate + bucket.burst() + each;
            assert!((10 * rate..=most).contains(&tokens), "{rate}: {tokens}");
            assert!(sleeps <= 10_001, "{rate}: {sleeps}");
        }
    }

    #[test]
    fn an_idle_bucket_saves_up_one_burst_only() {
        let bucket = TokenBucket::new(10);
        bucket.set_burst(3);
        let later = 3600 * TICKS_PER_SECOND as u64;
        for _ in 0..3 {
            assert_eq!(bucket.ready_at(10, later), Ok(()));
            bucket.charge_at(10, later, 1);
        }
        assert_eq!(bucket.ready_at(10, later), Err(Duration::from_millis(100)));
    }

    #[test]
    fn a_new_rate_forgives_any_debt() {
        let bucket = TokenBucket::new(1);
        bucket.charge(u64::MAX);
        assert_eq!(bucket.ready(), Err(Duration::from_millis(250)));
        bucket.set_rate(2);
        assert_eq!(bucket.ready(), Ok(()));
    }
}
