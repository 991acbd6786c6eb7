//! What the control plane and the data path both use.

use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use khv_transport::Signal;

use crate::Statistics;
use crate::cluster::Cluster;
use crate::steering::Steering;

pub(crate) const F_MUST_TELL_HOST: u64 = 1 << 0;
pub(crate) const F_STATS_VQ: u64 = 1 << 1;
pub(crate) const F_DEFLATE_ON_OOM: u64 = 1 << 2;
pub(crate) const F_PAGE_REPORTING: u64 = 1 << 5;

#[derive(Debug)]
pub(crate) struct Shared {
    pub cluster: Option<Arc<Cluster>>,
    pub counters: Counters,
    pub features: u64,
    pub stats_interval: Option<Duration>,
    pub changed: Signal,
    pub steering: Mutex<Steering>,
    pub statistics: Mutex<Option<(Statistics, Instant)>>,
}

/// In bytes. See [`Status`](crate::Status).
#[derive(Debug, Default)]
pub(crate) struct Counters {
    pub inflated: AtomicU64,
    pub deflated: AtomicU64,
    pub reported: AtomicU64,
    pub ignored: AtomicU64,
    pub waiting: AtomicBool,
}

impl Shared {
    pub fn steering(&self) -> MutexGuard<'_, Steering> {
        self.steering.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn statistics(&self) -> MutexGuard<'_, Option<(Statistics, Instant)>> {
        (self.statistics.lock()).unwrap_or_else(PoisonError::into_inner)
    }

    /// The time between requests for statistics, if there are to be any.
    pub fn stats_interval(&self) -> Option<Duration> {
        let default = Duration::from_millis(if self.steering().auto { 200 } else { 2000 });
        Some(self.stats_interval.unwrap_or(default)).filter(|interval| !interval.is_zero())
    }
}
