//! What the control socket says and does.

use std::collections::BTreeMap;
use std::time::Instant;

use anyhow::{Result, anyhow};
use clap::ValueEnum;
use khv_transport::{QueueStats, Stats};
use serde_json::{Value, json};

use super::server::Request;
use crate::log::{self, LogLevel};

pub(crate) type Setter = Box<dyn FnMut(&str) -> Result<()>>;

pub(crate) struct Answers {
    pub(crate) device: Box<dyn FnMut() -> Value>,
    pub(crate) settings: BTreeMap<String, Setter>,
    identity: String,
    queues: Stats,
    started: Instant,
}

impl Answers {
    pub(crate) fn new(identity: &str, queues: Stats) -> Self {
        Self {
            device: Box::new(|| json!({})),
            settings: BTreeMap::from([("log-level".into(), Box::new(set_log_level) as Setter)]),
            identity: identity.into(),
            queues,
            started: Instant::now(),
        }
    }

    pub(crate) fn answer(&mut self, request: Request) -> Result<Value> {
        match request {
            Request::Stats => Ok(json!({
                "daemon": log::program(),
                "identity": self.identity,
                "pid": std::process::id(),
                "uptime_ms": self.started.elapsed().as_millis() as u64,
                "queues": self.queues.snapshot().iter().map(queue).collect::<Vec<_>>(),
                "device": (self.device)(),
                "settings": self.settings.keys().collect::<Vec<_>>(),
            })),
            Request::Set { name, value } => {
                let Some(set) = self.settings.get_mut(&name) else {
                    let known: Vec<_> = self.settings.keys().map(String::as_str).collect();
                    return Err(anyhow!(
                        "there is no setting {name:?}; there are {}",
                        known.join(", ")
                    ));
                };
                set(&value).map_err(|cause| cause.context(format!("cannot set {name}")))?;
                tracing::debug!("{name} is now {value:?}");
                Ok(Value::Null)
            }
        }
    }
}

fn set_log_level(text: &str) -> Result<()> {
    LogLevel::from_str(text, true)
        .map(log::set_level)
        .map_err(|_| {
            anyhow!("{text:?} is not a level; give off, error, warn, info, debug or trace")
        })
}

fn queue(stats: &QueueStats) -> Value {
    let under = |percent| {
        stats
            .latency
            .percentile(percent)
            .map(|time| time.as_nanos() as u64)
    };
    json!({
        "queue": stats.queue,
        "requests": stats.requests,
        "bytes_from_guest": stats.bytes_from_guest,
        "bytes_to_guest": stats.bytes_to_guest,
        "kicks": stats.kicks,
        "interrupts": stats.interrupts,
        "failures": stats.failures,
        "latency_ns": {
            "samples": stats.latency.samples(),
            "p50": under(50.0),
            "p90": under(90.0),
            "p99": under(99.0),
            "p99.9": under(99.9),
            "max": under(100.0),
        },
    })
}
