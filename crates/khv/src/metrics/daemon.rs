//! What a daemon says of itself. A guest may have taken it over, so none of its words becomes the
//! name of a metric or of a label.

use khv_client::control::{QueueStats, Stats};
use serde_json::Value;

use super::devices;
use super::text::{Labels, Page, metric, summary};

/// The most queues, and the most figures of its device, that one daemon adds. None of KHV's has
/// half as many.
const MOST: usize = 1024;
/// The most characters of a label that comes from a daemon.
const LONGEST_LABEL: usize = 256;

/// Adds a daemon's metrics. It has no `stats` if it did not answer.
pub fn describe(page: &mut Page, labels: &Labels, stats: Option<&Stats>) {
    let up = metric("daemon_up", "Whether the daemon has answered");
    page.add(up, labels, u8::from(stats.is_some()));
    let Some(stats) = stats else { return };
    let info = labels.and("daemon", shortened(&stats.daemon));
    let info = info.and("identity", shortened(&stats.identity));
    page.add(
        metric("daemon_info", "Its program and its device"),
        &info,
        1,
    );
    let uptime = metric("daemon_uptime_seconds", "How long it has run");
    page.add(uptime, labels, stats.uptime_ms as f64 / 1e3);
    for queue in stats.queues.iter().take(MOST) {
        describe_queue(page, &labels.and("queue", queue.queue), queue);
    }

    let mut figures = Vec::new();
    flatten("", &stats.device, &mut figures);
    for (path, value) in figures {
        let (metric, labels) = devices::find(&stats.daemon, &path, labels).unwrap_or_else(|| {
            let help = "A figure of `khv stats` that has no metric of its own";
            (metric("device_figure", help), labels.and("figure", &path))
        });
        page.add(metric, &labels, value);
    }
}

fn describe_queue(page: &mut Page, labels: &Labels, queue: &QueueStats) {
    #[rustfmt::skip]
    let totals = [
        ("queue_requests_total", "Completed requests", queue.requests),
        ("queue_from_guest_bytes_total", "Bytes in the requests' readable buffers", queue.bytes_from_guest),
        ("queue_to_guest_bytes_total", "Bytes written to the requests' writable buffers", queue.bytes_to_guest),
        ("queue_kicks_total", "Notifications that woke the daemon", queue.kicks),
        ("queue_interrupts_total", "Interrupts that the daemon sent", queue.interrupts),
        ("queue_failures_total", "Times that the driver broke the ring", queue.failures),
    ];
    for (name, help, value) in totals {
        page.add(metric(name, help), labels, value);
    }
    let help = "The time from taking a request to completing it, since the daemon started";
    let time = &queue.latency_ns;
    for (quantile, nanos) in [
        ("0.5", time.p50),
        ("0.9", time.p90),
        ("0.99", time.p99),
        ("0.999", time.p99_9),
        ("1", time.max),
    ] {
        let (latency, labels) = (
            summary("queue_latency_seconds", help),
            labels.and("quantile", quantile),
        );
        nanos.inspect(|&nanos| page.add(latency, &labels, nanos as f64 / 1e9));
    }
}

/// Adds each number and truth in `value`, named by the path to it as in `khv stats`.
fn flatten(path: &str, value: &Value, figures: &mut Vec<(String, String)>) {
    let mut member = |name: &str, value| {
        let dot = if path.is_empty() { "" } else { "." };
        if figures.len() < MOST && path.len() + name.len() < LONGEST_LABEL {
            flatten(&format!("{path}{dot}{name}"), value, figures);
        }
    };
    let number = match value {
        Value::Object(members) => return members.iter().for_each(|(name, it)| member(name, it)),
        Value::Array(members) => {
            return (0..)
                .zip(members)
                .for_each(|(index, it): (u32, _)| member(&index.to_string(), it));
        }
        Value::Number(number) => number.to_string(),
        Value::Bool(truth) => u8::from(*truth).to_string(),
        Value::String(state) if path == "link" => u8::from(state == "up").to_string(),
        Value::String(_) | Value::Null => return,
    };
    figures.push((path.into(), number));
}

fn shortened(text: &str) -> &str {
    &text[..text.floor_char_boundary(LONGEST_LABEL)]
}
