//! `cargo xtask bench`: the benchmarks, each as a table and as JSON.

use std::path::PathBuf;

use anyhow::{Result, ensure};

use super::Checks;
use crate::board::Config;
use crate::command::{Run, say};
use crate::workspace::{self, Workspace, cargo};
use crate::{files, setup};

const OUT: &str = "KHV_BENCH_OUT";

/// Runs the benchmark called `name`, or all of them. `quick` shortens those that take hours.
pub fn main(name: Option<&str>, quick: bool) -> Result<()> {
    let workspace = Workspace::load()?;
    let mut benches = workspace.targets("bench");
    let known = Vec::from_iter(benches.iter().map(|bench| bench.name)).join(", ");
    benches.retain(|bench| name.is_none_or(|name| name == bench.name));
    ensure!(
        !benches.is_empty(),
        "there is no benchmark {:?}; pick one of: {known}",
        name.unwrap_or_default()
    );

    setup::install(&workspace)?;
    let peers = Vec::from_iter(benches.iter().flat_map(|bench| bench.needs("bench-apt")));
    setup::install_packages(&peers, &[])?;
    // Everything is built first, so that no compiler runs beside a benchmark.
    let mut build = cargo(&["bench", "--workspace", "--no-run"]);
    build
        .args(benches.iter().flat_map(|bench| ["--bench", bench.name]))
        .show()?;
    if benches
        .iter()
        .any(|bench| bench.manifest.starts_with(workspace::path("tests/board")))
    {
        Config::default().build()?;
    }

    let out = std::env::var_os(OUT).map_or_else(|| workspace.work("bench"), PathBuf::from);
    let out = std::path::absolute(out)?;
    files::make_dir(&out)?;
    let mut checks = Checks::default();
    for bench in &benches {
        let mut run = cargo(&["bench", "--quiet", "--workspace", "--bench", bench.name]);
        run.arg("--").args(quick.then_some("--quick"));
        checks.run(bench.name, || run.env(OUT, &out).show());
    }
    say(&format!("the figures are in {}, as JSON", out.display()));
    checks.finish()
}
