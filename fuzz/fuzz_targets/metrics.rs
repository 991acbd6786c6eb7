//! What a scraper and a daemon send to `khv metrics`. Neither can add a line of its own.

#![no_main]

use std::collections::BTreeSet;

use khv::metrics::{Labels, Page, describe, respond};
use khv_client::control::Stats;

libfuzzer_sys::fuzz_target!(|input: (&str, [&str; 2], &[u8], &[u8])| {
    let (label, [program, figure], device, request) = input;
    let mut stats: Stats = serde_json::from_slice(device).unwrap_or_default();
    let value = serde_json::from_slice(device).unwrap_or(serde_json::json!(1));
    (stats.daemon, stats.device) = (program.into(), serde_json::json!({ figure: value }));
    let mut page = Page::default();
    describe(
        &mut page,
        &Labels::default().and("socket", label),
        Some(&stats),
    );

    let (text, mut seen) = (page.to_string(), BTreeSet::new());
    for line in text.lines().filter(|line| !line.starts_with("# ")) {
        let (sample, value) = line.rsplit_once(' ').unwrap();
        assert!(sample.starts_with("khv_") && seen.insert(sample) && value.parse::<f64>().is_ok());
        assert!(!line.contains(char::is_control));
        // Outside its quotes, a sample has only the names that are ours.
        let plain = sample.replace("\\\\", "").replace("\\\"", "");
        let mut names = plain.split('"').step_by(2).skip(1);
        let ours = [
            "}",
            ",daemon=",
            ",identity=",
            ",queue=",
            ",quantile=",
            ",figure=",
            ",direction=",
        ];
        assert!(names.all(|name| ours.contains(&name)), "{line}");
    }

    let response = respond(request, || Ok(page));
    let (head, body) = response.split_once("\r\n\r\n").unwrap();
    assert!(request.starts_with(b"HEAD") || head.contains(&format!("Length: {}\r", body.len())));
});
