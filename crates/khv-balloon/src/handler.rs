//! The data path: inflating, deflating, statistics and free-page reports. Nothing here waits.

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use khv_transport::{Activation, Chain, Handler, Queue, Wake};

use crate::shared::{F_PAGE_REPORTING, F_STATS_VQ, Shared};
use crate::{PAGE, Statistics, punch, runs};

const INFLATE: usize = 0;
const DEFLATE: usize = 1;
const STATS: usize = 2;

/// How soon the pages that a guest gives up are there for the others.
const RELEASE_AFTER: Duration = Duration::from_millis(50);
/// How often a deflation that the cluster cannot back is tried again, and when that is logged.
const RETRY_AFTER: Duration = Duration::from_millis(20);
const WARN_AFTER: Duration = Duration::from_secs(5);

/// Where the statistics queue's one buffer is.
enum Report {
    /// The guest has it, since a time when it had this many pages.
    Asked(u64),
    /// Not seen yet. A predecessor may have left it in the queue long ago, so it goes back unread.
    Stale,
    /// We have read it and left it in the queue. Completing it asks for the next.
    Read { due: Option<Instant> },
}

pub(crate) struct Mover {
    shared: Arc<Shared>,
    features: u64,
    report: Report,
    release_at: Option<Instant>,
    warn_at: Option<Instant>,
}

impl Mover {
    pub fn new(shared: Arc<Shared>, activation: &Activation) -> Self {
        Self {
            features: activation.features,
            report: Report::Stale,
            release_at: Some(Instant::now()),
            warn_at: None,
            shared,
        }
    }

    fn inflate(&mut self, queue: &mut Queue) -> io::Result<()> {
        let Some((chain, runs)) = pop_runs(queue) else {
            return Ok(());
        };
        let outside = match (&self.shared.cluster, queue.memory()) {
            (Some(cluster), _) => {
                (self.release_at).get_or_insert_with(|| Instant::now() + RELEASE_AFTER);
                cluster.give_up(&runs)?
            }
            (None, Some(memory)) => runs
                .iter()
                .map(|run| punch::pages(memory, run.clone()))
                .sum(),
            (None, None) => 0,
        };
        let counters = &self.shared.counters;
        counters.ignored.fetch_add(outside * PAGE, Relaxed);
        counters
            .inflated
            .fetch_add(bytes(&runs) - outside * PAGE, Relaxed);
        queue.complete(chain, 0);
        Ok(())
    }

    /// The guest uses the pages as soon as it has the answer, so that waits until all have frames.
    fn deflate(&mut self, queue: &mut Queue, wake: &mut Wake) -> io::Result<()> {
        let Some((chain, runs)) = pop_runs(queue) else {
            return Ok(());
        };
        let (cluster, counters) = (self.shared.cluster.as_ref(), &self.shared.counters);
        let backed = cluster.map_or(Ok(true), |cluster| cluster.take_back(&runs))?;
        let was_waiting = counters.waiting.swap(!backed, Relaxed);
        if backed {
            counters.deflated.fetch_add(bytes(&runs), Relaxed);
            queue.complete(chain, 0);
            return Ok(());
        }
        let now = Instant::now();
        if !was_waiting {
            self.warn_at = Some(now + WARN_AFTER);
        }
        if self.warn_at.take_if(|at| now >= *at).is_some() {
            tracing::warn!(
                "the guest is waiting for memory, and its cluster has none left; shrink or destroy \
                 another guest"
            );
        }
        queue.unpop(chain);
        wake.at(now + RETRY_AFTER);
        Ok(())
    }

    fn exchange_statistics(&mut self, queue: &mut Queue, wake: &mut Wake) -> io::Result<()> {
        let now = Instant::now();
        if let Report::Asked(size) = self.report {
            let Some(chain) = queue.pop() else {
                return Ok(());
            };
            let statistics = Statistics::read(chain.reader());
            queue.unpop(chain);
            *self.shared.statistics() = Some((statistics, now));
            let moving = self.shared.steering().follow(&statistics, size)?;
            // A guest whose needs have just changed is likely to go on.
            let haste = if moving { 4 } else { 1 };
            let interval = self.shared.stats_interval();
            let due = interval.and_then(|interval| now.checked_add(interval / haste));
            self.report = Report::Read { due };
        }
        match self.report {
            Report::Read { due: None } => {}
            Report::Read { due: Some(due) } if now < due => wake.at(due),
            _ => {
                if let Some(chain) = queue.pop() {
                    self.report = Report::Asked(self.shared.steering().size());
                    queue.complete(chain, 0);
                }
            }
        }
        Ok(())
    }

    fn free_reported(&self, queue: &mut Queue) {
        if let Some(report) = queue.pop() {
            punch::reported(&report);
            let bytes = report.writer().len() as u64;
            self.shared.counters.reported.fetch_add(bytes, Relaxed);
            queue.complete(report, 0);
        }
    }

    fn release(&mut self, wake: &mut Wake) -> io::Result<()> {
        if self.release_at.is_some_and(|at| Instant::now() >= at) {
            let pinned = self.shared.steering().release(0)?;
            self.release_at = pinned.then(|| Instant::now() + RELEASE_AFTER);
        }
        self.release_at.into_iter().for_each(|at| wake.at(at));
        Ok(())
    }
}

impl Handler for Mover {
    /// Takes one request from each queue, so that no queue holds up the others or a reset.
    fn process(&mut self, queues: &mut [Queue], wake: &mut Wake) -> io::Result<()> {
        self.inflate(&mut queues[INFLATE])?;
        self.deflate(&mut queues[DEFLATE], wake)?;
        for (index, queue) in queues.iter_mut().enumerate().skip(STATS) {
            if index == STATS && self.features & F_STATS_VQ != 0 {
                self.exchange_statistics(queue, wake)?;
            } else if self.features & F_PAGE_REPORTING != 0 {
                // The specification has reports in queue 4, and Linux in the first unused one.
                self.free_reported(queue);
            }
        }
        self.release(wake)
    }
}

fn pop_runs(queue: &mut Queue) -> Option<(Chain, Vec<Range<u64>>)> {
    let chain = queue.pop()?;
    let runs = runs::read(chain.reader()).map_err(|error| queue.fail(error));
    Some((chain, runs.ok()?))
}

fn bytes(runs: &[Range<u64>]) -> u64 {
    runs.iter().map(|run| (run.end - run.start) * PAGE).sum()
}
