//! `cargo xtask soak`: the long tests, which are `#[ignore]`d and named `soak_*`.

use anyhow::Result;

use crate::command::Run;
use crate::setup;
use crate::workspace::{Workspace, cargo};

/// Runs the soaks whose names go on with `name`, or all of them.
pub fn main(name: Option<&str>) -> Result<()> {
    setup::install(&Workspace::load()?)?;
    let filter = format!(
        "soak_{}",
        name.unwrap_or_default().trim_start_matches("soak_")
    );
    let selection = ["--ignored", &filter];
    super::ensure_some_test(&selection)?;
    cargo(&[
        "test",
        "--workspace",
        "--tests",
        "--no-fail-fast",
        "--",
        "--test-threads=1",
    ])
    .args(selection)
    .show()
}
