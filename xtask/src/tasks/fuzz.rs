//! `cargo xtask fuzz`: libFuzzer on the parsers in `fuzz/`, and on the firmware's logic.

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use lexopt::{Arg, Parser, ValueExt};

use super::Checks;
use crate::command::{Run, step, tool};
use crate::workspace::{self, Workspace, cargo};
use crate::{cache, files, firmware, setup};

const CARGO_FUZZ: &str = "cargo-fuzz@0.13.2";
const RUST_TARGETS: &str = "fuzz/fuzz_targets";
const FIRMWARE_TARGETS: &str = "firmware/tests/fuzz";

/// Runs the target that is named, or each in turn.
pub fn main(mut args: Parser) -> Result<()> {
    let (mut name, mut seconds) = (None, 600);
    while let Some(arg) = args.next()? {
        match arg {
            Arg::Long("seconds") => {
                let text = args.value()?.string()?;
                let number = text.parse::<u32>().ok().filter(|&seconds| seconds != 0);
                seconds = number
                    .with_context(|| format!("--seconds takes a number from 1, not {text:?}"))?;
            }
            Arg::Value(word) if name.is_none() => name = Some(word.string()?),
            other => return Err(other.unexpected().into()),
        }
    }
    let in_c = names(FIRMWARE_TARGETS, "c")?;
    let mut targets = [names(RUST_TARGETS, "rs")?, in_c.clone()].concat();
    if let Some(name) = name {
        ensure!(
            targets.contains(&name),
            "there is no fuzz target {name:?}; there are {}",
            targets.join(", ")
        );
        targets = vec![name];
    }

    let workspace = Workspace::load()?;
    setup::install(&workspace)?;
    let mut checks = Checks::default();
    for name in &targets {
        checks.run(name, || {
            let program = match in_c.contains(name) {
                true => build_firmware(&workspace, name)?,
                false => build_rust(&workspace, name)?,
            };
            run(&workspace, name, program, seconds)
        });
    }
    checks.finish()
}

/// Checks the targets' code, and builds no fuzzer.
pub(super) fn lint(workspace: &Workspace) -> Result<()> {
    cargo(&["fmt", "--check"])
        .current_dir(workspace::path("fuzz"))
        .show()?;
    cargo(&["clippy", "--no-default-features", "--", "--deny=warnings"])
        .current_dir(workspace::path("fuzz"))
        .env("CARGO_TARGET_DIR", workspace.work("fuzz/lint"))
        .env("RUSTFLAGS", "--cfg fuzzing")
        .show()?;
    make(workspace)?.arg("lint-fuzzers").show()
}

fn names(dir: &str, extension: &str) -> Result<Vec<String>> {
    let sources = files::list(&workspace::path(dir))?;
    let sources = sources
        .iter()
        .filter(|path| path.extension().is_some_and(|end| end == extension));
    Ok(sources
        .filter_map(|path| Some(path.file_stem()?.to_str()?.into()))
        .collect())
}

fn make(workspace: &Workspace) -> Result<Command> {
    let mut make = firmware::make(&workspace::path("firmware/tests"));
    make.args([
        format!("O={}", workspace.work("fuzz/firmware").display()),
        format!("ABI={}", firmware::abi_header(workspace)?.display()),
    ]);
    Ok(make)
}

fn build_firmware(workspace: &Workspace, name: &str) -> Result<PathBuf> {
    setup::install_packages(&["clang", "libclang-rt-dev"], &[])?;
    let program = workspace.work(&format!("fuzz/firmware/fuzz-{name}"));
    // `make` cannot tell that an older header has come back.
    make(workspace)?.arg("--always-make").arg(&program).show()?;
    Ok(program)
}

fn build_rust(workspace: &Workspace, name: &str) -> Result<PathBuf> {
    setup::install_packages(&["g++"], &[])?;
    let installed = cache::entry("cargo-fuzz", CARGO_FUZZ, |dir| {
        let mut install = cargo(&["install", "--locked", "--debug", CARGO_FUZZ, "--root"]);
        install.arg(dir).capture().map(drop)
    })?;
    let host = tool("rustc").args(["--print", "host-tuple"]).capture()?;
    let objects = workspace.work("fuzz/rust");
    let mut build = Command::new(installed.join("bin/cargo-fuzz"));
    build
        .args(["build", name, "--codegen-units=8", "--target", host.trim()])
        .current_dir(workspace::path(""))
        .env("CARGO_TARGET_DIR", &objects)
        // The sanitizers are not stable yet.
        .env("RUSTC_BOOTSTRAP", "1");
    step(&format!("building {name}"), || build.capture())?;
    Ok(objects.join(host.trim()).join("release").join(name))
}

/// The corpus is kept, so that a run goes on from the last.
fn run(workspace: &Workspace, name: &str, program: PathBuf, seconds: u32) -> Result<()> {
    let dir = workspace.work(&format!("fuzz/runs/{name}"));
    files::make_dir(&dir.join("corpus"))?;
    // libFuzzer exits without dropping what a target made. In memory, a flush costs nothing.
    let scratch = tempfile::tempdir_in("/dev/shm").context("cannot make a folder in /dev/shm")?;
    Command::new(&program)
        .args(["corpus", "-timeout=60", "-print_final_stats=1"])
        .arg(format!("-max_total_time={seconds}"))
        .current_dir(&dir)
        .env("TMPDIR", scratch.path())
        .show()
        .with_context(|| {
            format!(
                "the input is saved in {}; to run it again, give it to {}",
                dir.display(),
                program.display()
            )
        })
}
