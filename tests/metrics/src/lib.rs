//! Prometheus's own judgement of a page of metrics.

use std::io::{Seek, Write};
use std::process::Command;

use xtask::apt::Archive;

/// Debian 12's packages run on Debian 13 too.
const ARCHIVE: Archive = Archive {
    suite: "bookworm",
    architecture: "amd64",
};

/// Panics unless `promtool check metrics` passes `page`.
#[track_caller]
pub fn assert_promtool_passes(page: &str) {
    // It is only unpacked, since installing it would start a server.
    let tree = ARCHIVE.unpack(&["prometheus"]).expect("promtool");
    let mut input = tempfile::tempfile().expect("a temporary file");
    let written = input
        .write_all(page.as_bytes())
        .and_then(|()| input.rewind());
    written.expect("room for the page");
    let mut promtool = Command::new(tree.join("usr/bin/promtool"));
    let output = promtool.args(["check", "metrics"]).stdin(input).output();
    let output = output.expect("promtool runs");
    let complaints = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{complaints}\n{page}");
}
