//! One run's figures, and how they are taken.

use std::time::{Duration, Instant};

use crate::{Footprint, Process};

/// The outcome of one run.
#[derive(Clone, Copy, Debug, Default)]
pub struct Sample {
    /// The figure, in the case's unit.
    pub value: f64,
    /// The daemon's CPU time for each request, in seconds.
    pub cpu_per_request: Option<f64>,
    /// The daemon's memory at the end.
    pub memory: Option<Footprint>,
}

impl Sample {
    /// A figure with no daemon behind it.
    pub fn new(value: f64) -> Self {
        Self {
            value,
            ..Self::default()
        }
    }

    /// The same run with its figure multiplied, say from requests to bytes a second.
    pub fn scaled(self, factor: f64) -> Self {
        Self {
            value: self.value * factor,
            ..self
        }
    }
}

/// Measures a daemon from the end of its warm-up.
pub struct Meter<'a> {
    daemon: &'a Process,
    cpu: Duration,
    start: Instant,
}

impl<'a> Meter<'a> {
    /// Starts the clocks.
    pub fn start(daemon: &'a Process) -> Self {
        Self {
            daemon,
            cpu: daemon.cpu_time(),
            start: Instant::now(),
        }
    }

    /// The time since the start.
    pub fn elapsed(&self) -> Duration {
        self.start.elapsed()
    }

    /// Stops the clocks. The sample's figure is requests a second.
    pub fn finish(self, requests: u64) -> Sample {
        let (elapsed, cpu) = (self.elapsed(), self.daemon.cpu_time() - self.cpu);
        Sample {
            value: requests as f64 / elapsed.as_secs_f64(),
            cpu_per_request: (requests > 0).then(|| cpu.as_secs_f64() / requests as f64),
            memory: Some(self.daemon.memory()),
        }
    }
}

/// The median of `values`, which must not be empty.
pub fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    let mut values: Vec<f64> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    (values[(values.len() - 1) / 2] + values[values.len() / 2]) / 2.0
}
