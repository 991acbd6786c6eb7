//! How late the ticks come.

use core::fmt::{self, Write};

use crate::vsock::PAYLOAD;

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

    /// A line of JSON.
    pub fn report(&self, speed: f32) -> Line {
        let mut line = Line([0; PAYLOAD], 0);
        let _ = writeln!(
            line,
            r#"{{"ticks":{},"missed":{},"min_ns":{},"mean_ns":{},"max_ns":{},"rpm":{}}}"#,
            self.ticks,
            self.missed,
            self.least.unwrap_or(0),
            self.total / self.ticks.max(1),
            self.worst,
            (speed + 0.5) as i32
        );
        line
    }
}

pub struct Line([u8; PAYLOAD], usize);

impl Line {
    pub fn as_str(&self) -> &str {
        str::from_utf8(&self.0[..self.1]).unwrap_or_default()
    }
}

impl Write for Line {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        let room = self.0.get_mut(self.1..self.1 + text.len());
        room.ok_or(fmt::Error)?.copy_from_slice(text.as_bytes());
        self.1 += text.len();
        Ok(())
    }
}
