//! What the control socket says and does.

use std::time::Instant;

use anyhow::Result;
use khv_transport::{QueueStats, Stats};
use serde_json::{Value, json};

use super::server::Request;
use super::settings::Settings;
use crate::log;

pub(crate) struct Answers {
    pub(crate) device: Box<dyn FnMut() -> Value>,
    pub(crate) settings: Settings,
    identity: String,
    queues: Stats,
    started: Instant,
}

impl Answers {
    pub(crate) fn new(identity: &str, queues: Stats) -> Self {
        Self {
            device: Box::new(|| json!({})),
            settings: Settings::new(),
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
                "settings": self.settings.names(),
            })),
            Request::Set { name, value } => self.settings.set(&name, &value).map(|()| Value::Null),
        }
    }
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
