//! How late the ticks come.

use core::fmt;

/// Counts from the first tick on. Times are in nanoseconds, from a tick's alarm to its work.
#[derive(Default)]
pub struct Jitter {
    pub ticks: u64,
    missed: u64,
    least: Option<u64>,
    total: u64,
    worst: u64,
}

impl Jitter {
    pub fn record(&mut self, late: u64, missed: u64) {
        self.ticks += 1;
        self.missed += missed;
        self.least = Some(self.least.unwrap_or(late).min(late));
        self.total += late;
        self.worst = self.worst.max(late);
    }

    /// An object of JSON.
    pub fn report(&self, speed: f32) -> impl fmt::Display {
        fmt::from_fn(move |f| {
            write!(
                f,
                r#"{{"ticks":{},"missed":{},"min_ns":{},"mean_ns":{},"max_ns":{},"rpm":{}}}"#,
                self.ticks,
                self.missed,
                self.least.unwrap_or(0),
                self.total / self.ticks.max(1),
                self.worst,
                (speed + 0.5) as i32
            )
        })
    }
}
