//! `cargo xtask lint`: every check that runs nothing of KHV.

use std::process::Command;

use anyhow::Result;

use super::Checks;
use crate::command::{Run, tool};
use crate::workspace::{self, Workspace, cargo};
use crate::{cross, files, layers, setup};

/// Runs all the lints, and fails if any does.
pub fn main() -> Result<()> {
    let workspace = Workspace::load()?;
    setup::install(&workspace)?;
    let mut checks = Checks::default();
    lint(&workspace, &mut checks);
    checks.finish()
}

pub(super) fn lint(workspace: &Workspace, checks: &mut Checks) {
    const DENY_WARNINGS: [&str; 3] = ["--", "--deny", "warnings"];

    checks.run("rustfmt", || {
        setup::install_rust_component("rustfmt", "fmt")?;
        cargo(&["fmt", "--all", "--check"]).show()?;
        cargo(&["fmt", "--all", "--check"])
            .current_dir(workspace::path("tests/guests"))
            .show()
    });
    checks.run("clang-format", super::c_style::check);
    checks.run("the C kit's warnings", super::c_style::build_kit);
    checks.run("shellcheck", shellcheck);
    checks.run("mypy", || {
        tool("mypy")
            .args(["--strict", "--cache-dir=/dev/null"])
            .arg(workspace::path("docs/plots/draw.py"))
            .show()
    });
    checks.run("clippy", || {
        setup::install_rust_component("clippy", "clippy")?;
        cargo(&[
            "clippy",
            "--locked",
            "--workspace",
            "--all-targets",
            "--keep-going",
        ])
        .args(DENY_WARNINGS)
        .show()?;
        cross::hypervisor_cargo(workspace, "clippy")?
            .args(DENY_WARNINGS)
            .show()?;
        cross::test_guests_cargo(workspace, "clippy")?
            .args(DENY_WARNINGS)
            .show()
    });
    checks.run("each feature of khv-transport", layers::transport_features);
    checks.run("each crate alone", || layers::crates_alone(workspace));
    checks.run("cycles between modules", layers::module_cycles);
    checks.run("what each crate links", || layers::dependencies(workspace));
    checks.run("licences and duplicate crates", cargo_deny);
    checks.run("the fuzz targets' code", || super::fuzz::lint(workspace));
    checks.run("rustdoc", || {
        let mut doc = cargo(&["doc", "--workspace", "--lib", "--no-deps", "--keep-going"]);
        doc.env("RUSTDOCFLAGS", "--deny warnings").show()
    });
}

/// Applies `deny.toml`. Advisories are left out, as their database would need the network each time.
fn cargo_deny() -> Result<()> {
    Command::new(setup::cargo_deny()?)
        .args(["--locked", "check", "--hide-inclusion-graph"])
        .args(["--deny=warnings", "licenses", "bans", "sources"])
        .current_dir(workspace::path(""))
        .show()
}

/// Checks every file that is named like a shell script or starts like one.
fn shellcheck() -> Result<()> {
    let mut git = tool("git");
    git.args([
        "ls-files",
        "-z",
        "--cached",
        "--others",
        "--exclude-standard",
    ]);
    let names = git.current_dir(workspace::path("")).capture()?;
    let scripts = names.split_terminator('\0').filter(|name| {
        files::read(&workspace::path(name)).is_ok_and(|text| {
            let first = text.split(|byte| *byte == b'\n').next().unwrap_or_default();
            name.ends_with(".sh")
                || (first.starts_with(b"#!/") && first.windows(2).any(|pair| pair == b"sh"))
        })
    });
    tool("shellcheck")
        .args(scripts)
        .current_dir(workspace::path(""))
        .show()
}
