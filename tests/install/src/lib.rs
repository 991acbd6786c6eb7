//! What the tests of installing KHV share.

use std::path::Path;

use xtask::command::{Run, tool};
use xtask::workspace;

/// The commands under one heading of `docs/getting-started.md`, as one script.
pub fn getting_started(heading: &str) -> String {
    let page = std::fs::read_to_string(workspace::path("docs/getting-started.md")).unwrap();
    let mut sections = page.split("\n## ");
    let section = sections.find(|section| section.starts_with(heading));
    let blocks = section.expect("the heading").split("```sh\n").skip(1);
    let script = String::from_iter(blocks.filter_map(|block| block.split("```").next()));
    assert!(!script.is_empty(), "{heading} has no commands");
    script
}

/// Runs a script in a folder under `sh -e`, asserts that it succeeds, and returns its output.
#[track_caller]
pub fn sh(folder: &Path, script: &str) -> String {
    let mut shell = tool("sh");
    let outcome = shell.args(["-ec", script]).current_dir(folder).capture();
    outcome.unwrap_or_else(|error| panic!("{error:#}"))
}

/// The exposure that `systemd-analyze security` gives a unit, from the last line of its report.
#[track_caller]
pub fn exposure(report: &str) -> f64 {
    let (_, verdict) = report.split_once("Overall exposure level").expect(report);
    let mut words = verdict.split_whitespace();
    words.find_map(|word| word.parse().ok()).expect(report)
}
