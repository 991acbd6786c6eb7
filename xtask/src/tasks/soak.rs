//! `cargo xtask soak`: the long tests, which are `#[ignore]`d and named `soak_*`.

use anyhow::{Result, ensure};

use super::Checks;
use crate::setup;
use crate::suite::{Program, Tally};
use crate::workspace::Workspace;

/// Runs the soaks whose names go on with `name`, or all of them.
pub fn main(name: Option<&str>) -> Result<()> {
    setup::install(&Workspace::load()?)?;
    let filter = format!(
        "soak_{}",
        name.unwrap_or_default().trim_start_matches("soak_")
    );
    let (mut checks, tally, mut found) = (Checks::default(), Tally::default(), false);
    for program in Program::build_all()? {
        let mut soaks = program.tests(true)?;
        soaks.retain(|soak| soak.contains(&filter));
        if !soaks.is_empty() {
            found = true;
            let mut command = program.timed(&soaks);
            command.arg("--test-threads=1");
            checks.run(&program.name, || tally.run(&program.name, command));
        }
    }
    ensure!(found, "no test matches `{filter}`");
    tally.summarize(0);
    checks.finish()
}
