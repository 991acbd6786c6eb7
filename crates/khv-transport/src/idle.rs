//! Whether a worker that has run out of work polls or sleeps.

use std::time::Duration;

/// How a worker waits for work.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Poll {
    /// Sleep at once.
    Off,
    /// Poll for up to this long before sleeping, as long as that tends to find work.
    Adaptive(Duration),
    /// Never sleep while a queue runs. This takes a whole CPU for each worker.
    Always,
}

impl Default for Poll {
    fn default() -> Self {
        Self::Adaptive(Duration::from_micros(100))
    }
}

/// At worst, one wait in this many is polled in vain.
const LONGEST_BACKOFF: u32 = 128;

/// Backs off from polling that finds nothing.
///
/// It judges by results, not by how soon work follows a sleep. When the work comes from a thread
/// that needs this very CPU, as in a root with one hart, it follows every sleep promptly, and
/// polling only delays it.
#[derive(Debug)]
pub(crate) struct Idle {
    poll: Poll,
    backoff: u32,
    skip: u32,
}

impl Idle {
    pub fn new(poll: Poll) -> Self {
        Self {
            poll,
            backoff: 0,
            skip: 0,
        }
    }

    /// How long to poll this time, if at all.
    pub fn window(&mut self) -> Option<Duration> {
        match self.poll {
            Poll::Off => None,
            Poll::Always => Some(Duration::MAX),
            Poll::Adaptive(window) if self.skip == 0 => Some(window),
            Poll::Adaptive(_) => {
                self.skip -= 1;
                None
            }
        }
    }

    pub fn found_work(&mut self) {
        self.backoff /= 2;
    }

    pub fn found_nothing(&mut self) {
        self.skip = self.backoff;
        self.backoff = (self.backoff * 2 + 1).min(LONGEST_BACKOFF - 1);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn polling_in_vain_becomes_rare_and_one_success_brings_it_back() {
        let mut idle = Idle::new(Poll::default());
        let mut polled = 0;
        for _ in 0..10_000 {
            if idle.window().is_some() {
                polled += 1;
                idle.found_nothing();
            }
        }
        assert!(polled < 100, "{polled}");

        while idle.window().is_none() {}
        idle.found_work();
        assert!(idle.window().is_some());
    }
}
