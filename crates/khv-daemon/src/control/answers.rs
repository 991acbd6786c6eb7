//! What the control socket says and does.

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::time::Instant;

use khv_client::control::{self, Claim, Request};
use khv_client::{Error, ErrorKind, Result};
use khv_transport::{QueueStats, Stats};
use serde_json::{Value, json};

use super::settings::Settings;
use crate::log;

type Service = Box<dyn FnMut(Vec<OwnedFd>) -> Result<()>>;

pub(crate) struct Answers {
    pub(crate) device: Box<dyn FnMut() -> Value>,
    pub(crate) settings: Settings,
    pub(crate) services: BTreeMap<String, Service>,
    pub(crate) claims: Vec<Claim>,
    pub(crate) identity: String,
    queues: Stats,
    started: Instant,
}

impl Answers {
    pub(crate) fn new(identity: &str, queues: Stats) -> Self {
        Self {
            device: Box::new(|| json!({})),
            settings: Settings::new(),
            services: BTreeMap::new(),
            claims: Vec::new(),
            identity: identity.into(),
            queues,
            started: Instant::now(),
        }
    }

    pub(crate) fn answer(&mut self, request: Request, files: Vec<OwnedFd>) -> Result<Value> {
        match request {
            Request::Stats => {
                let mut stats = control::Stats::default();
                stats.daemon = log::program().into();
                stats.identity = self.identity.clone();
                stats.pid = std::process::id();
                stats.uptime_ms = self.started.elapsed().as_millis() as u64;
                stats.queues = self.queues.snapshot().iter().map(queue).collect();
                stats.device = (self.device)();
                stats.settings = self
                    .settings
                    .names()
                    .into_iter()
                    .map(String::from)
                    .collect();
                stats.claims = self.claims.clone();
                Ok(json!(stats))
            }
            Request::Set { name, value } => self.settings.set(&name, &value).map(|()| Value::Null),
            Request::Open { name } => match self.services.get_mut(&name) {
                Some(start) => start(files).map(|()| Value::Null),
                None => Err(Error::new(
                    ErrorKind::Unsupported,
                    format!("{} has no service {name:?}", log::program()),
                )),
            },
            other => Err(Error::invalid(format!("this daemon cannot do {other:?}"))),
        }
    }
}

fn queue(own: &QueueStats) -> control::QueueStats {
    let mut stats = control::QueueStats::default();
    (stats.queue, stats.requests) = (own.queue, own.requests);
    (stats.bytes_from_guest, stats.bytes_to_guest) = (own.bytes_from_guest, own.bytes_to_guest);
    (stats.kicks, stats.interrupts, stats.failures) = (own.kicks, own.interrupts, own.failures);
    let under = |percent| {
        own.latency
            .percentile(percent)
            .map(|time| time.as_nanos() as u64)
    };
    let latency = &mut stats.latency_ns;
    latency.samples = own.latency.samples();
    [
        latency.p50,
        latency.p90,
        latency.p99,
        latency.p99_9,
        latency.max,
    ] = [50.0, 90.0, 99.0, 99.9, 100.0].map(under);
    stats
}
