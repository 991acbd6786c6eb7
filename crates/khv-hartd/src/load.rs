//! How loaded the system is, from `/proc/stat` and `/proc/pressure/cpu`.

use std::time::Duration;

/// `/proc/stat` counts in these on RISC-V, whatever the kernel's own tick.
const TICK: Duration = Duration::from_millis(10);

/// The load between two readings.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Load {
    /// The time between them.
    pub elapsed: Duration,
    /// CPUs online.
    pub harts: u32,
    /// How many CPUs' worth of that time was not idle.
    pub busy: f64,
    /// The share of the time, from 0 to 1, in which a task waited for a CPU.
    pub pressure: f64,
}

/// The kernel's running totals.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reading {
    /// The number of each online CPU, and its idle ticks.
    idle: Vec<(u32, u64)>,
    stalled: Duration,
}

impl Reading {
    /// Takes the totals from the text of the two files.
    pub fn parse(stat: &str, pressure: &str) -> Option<Self> {
        let idle = stat.lines().filter_map(|line| {
            let mut fields = line.strip_prefix("cpu")?.split(' ');
            // The line of all CPUs has no number, and counts offline ones too.
            let cpu = fields.next()?.parse().ok()?;
            let idle_and_iowait = fields
                .skip(3)
                .take(2)
                .map(|ticks| ticks.parse::<u64>().ok());
            Some((cpu, idle_and_iowait.sum::<Option<u64>>()?))
        });
        let some = pressure.lines().find(|line| line.starts_with("some "))?;
        let stalled = Duration::from_micros(some.split_once("total=")?.1.trim().parse().ok()?);
        Some(Self {
            idle: idle.collect(),
            stalled,
        })
    }

    /// The load since `earlier`, unless a CPU has come or gone in between.
    pub fn since(&self, earlier: &Self, elapsed: Duration) -> Option<Load> {
        if !self
            .idle
            .iter()
            .map(|cpu| cpu.0)
            .eq(earlier.idle.iter().map(|cpu| cpu.0))
        {
            return None;
        }
        let share = |seconds: f64| (seconds / elapsed.as_secs_f64()).min(1.0);
        // iowait can go backwards.
        let ticks = self
            .idle
            .iter()
            .zip(&earlier.idle)
            .map(|(now, then)| now.1.saturating_sub(then.1));
        Some(Load {
            elapsed,
            harts: self.idle.len() as u32,
            busy: ticks
                .map(|idle| 1.0 - share(idle as f64 * TICK.as_secs_f64()))
                .sum(),
            pressure: share(self.stalled.saturating_sub(earlier.stalled).as_secs_f64()),
        })
    }
}
