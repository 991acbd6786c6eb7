//! `cargo xtask test`: the lints and every test, or just the tests that a filter picks.

use anyhow::Result;

use super::{Checks, lint};
use crate::board::Config;
use crate::command::Run;
use crate::workspace::{self, Workspace, cargo};
use crate::{files, firmware, setup};

const FIRMWARE: &str = "firmware";

/// `filter` is `firmware`, a test file's name, or a part of a test's name.
pub fn main(filter: Option<&str>) -> Result<()> {
    let workspace = Workspace::load()?;
    setup::install(&workspace)?;
    // Always the whole workspace: fewer packages would give the dependencies other features, and
    // build them again. Cargo runs one test file at a time, so one board runs at a time.
    let mut tests = cargo(&["test", "--workspace", "--no-fail-fast"]);
    match filter {
        Some(FIRMWARE) => firmware_tests(&workspace),
        Some(file)
            if workspace
                .targets("test")
                .iter()
                .any(|test| test.name == file) =>
        {
            tests.args(["--test", file]).show()
        }
        Some(part) => {
            super::ensure_some_test(&[part])?;
            tests.args(["--", part]).show()
        }
        None => {
            let mut checks = Checks::default();
            lint::lint(&workspace, &mut checks);
            checks.run("the firmware's logic", || firmware_tests(&workspace));
            if checks.run("building for the board", || Config::default().build()) {
                checks.run("tests", || tests.show());
            }
            checks.finish()
        }
    }
}

fn firmware_tests(workspace: &Workspace) -> Result<()> {
    let (objects, abi) = (
        workspace.work("firmware-tests"),
        firmware::abi_header(workspace)?,
    );
    // `make` cannot tell that an older header has come back, and the build takes a moment.
    files::remove_dir(&objects)?;
    files::make_dir(&objects)?;
    firmware::make(&workspace::path("firmware/tests"))
        .args([
            format!("O={}", objects.display()),
            format!("ABI={}", abi.display()),
        ])
        .show()
}
