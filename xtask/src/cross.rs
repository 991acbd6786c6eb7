//! Builds the Rust programs that run on the board.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;

use anyhow::{Context, Result, ensure};

use crate::cache::{self, fingerprint};
use crate::command::{Run, step, tool};
use crate::workspace::{self, Target, Workspace};
use crate::{files, setup};

const LINUX: &str = "riscv64gc-unknown-linux-gnu";
const BARE: &str = "riscv64gc-unknown-none-elf";
/// The packages outside `crates/` that have programs for the board.
const EXTRAS: [&str; 4] = ["khv-board-agent", "khv-dice", "khv-recorder", "khv-work"];

/// Builds every binary of `crates/*` and of `EXTRAS`, statically, and returns their paths.
///
/// Each is an entry of the cache, so what one checkout has built no other builds again.
pub fn programs(workspace: &Workspace) -> Result<Vec<PathBuf>> {
    static BUILT: OnceLock<Vec<PathBuf>> = OnceLock::new();
    once(&BUILT, || build_programs(workspace))
}

/// Builds once for all the boards of one run, which then test the same programs.
fn once<T: Clone>(built: &OnceLock<T>, build: impl FnOnce() -> Result<T>) -> Result<T> {
    if let Some(built) = built.get() {
        return Ok(built.clone());
    }
    let fresh = build()?;
    Ok(built.get_or_init(|| fresh).clone())
}

/// Like [`programs`], but from the sources as they are at this moment.
pub fn build_programs(workspace: &Workspace) -> Result<Vec<PathBuf>> {
    let crates = workspace::path("crates");
    let mut binaries = workspace.targets("bin");
    binaries
        .retain(|binary| binary.manifest.starts_with(&crates) || EXTRAS.contains(&binary.package));
    let lock_file = String::from_utf8(files::read(&workspace::path("Cargo.lock"))?)?;
    let common = (
        rustc(&["--version"])?,
        fingerprint(&workspace::path("Cargo.toml"))?,
        fingerprint(&workspace::path(".cargo"))?,
        Vec::from_iter(
            lock_file
                .lines()
                .filter(|line| line.starts_with("checksum")),
        ),
    );
    let inputs = |binary: &Target| -> Result<_> {
        let sources = workspace.sources(binary.package);
        let sources: Result<Vec<_>> = sources.iter().map(|path| fingerprint(path)).collect();
        Ok((&common, sources?))
    };
    let before = binaries.iter().map(inputs).collect::<Result<Vec<_>>>()?;

    let mut missing = Vec::new();
    for (binary, before) in binaries.iter().zip(&before) {
        if !cache::path(binary.name, before)?.exists() {
            missing.push(binary.name);
        }
    }
    if !missing.is_empty() {
        let (mut cargo, _held) =
            cargo_sharing_dependencies(workspace, &["build", "--profile=board"])?;
        // Naming every package gives the dependencies the same features, whatever is missing.
        cargo.args(
            binaries
                .iter()
                .map(|binary| format!("--package={}", binary.package)),
        );
        cargo.args(missing.iter().map(|name| format!("--bin={name}")));
        aim(&mut cargo, LINUX, "std,panic_abort")?;
        step("building the tools for riscv64", || cargo.capture())?;
    }

    let out = workspace.work("cargo").join(LINUX).join("board");
    let keep = |(binary, before): (&Target, _)| {
        let entry = cache::entry(binary.name, &before, |dir| {
            let current = missing.contains(&binary.name) && inputs(binary)? == before;
            ensure!(
                current,
                "its sources or the cache changed meanwhile; try again"
            );
            files::copy(&out.join(binary.name), &dir.join(binary.name))
        })?;
        Ok(entry.join(binary.name))
    };
    binaries.iter().zip(before).map(keep).collect()
}

/// Builds the hypervisor's image, under the name that the module asks for, and returns its path.
pub fn hypervisor(workspace: &Workspace) -> Result<PathBuf> {
    static BUILT: OnceLock<PathBuf> = OnceLock::new();
    once(&BUILT, || build_hypervisor(workspace))
}

fn build_hypervisor(workspace: &Workspace) -> Result<PathBuf> {
    step("building the hypervisor", || {
        hypervisor_cargo(workspace, "build")?.capture()
    })?;
    let built = workspace.work("hypervisor").join(BARE).join("release");
    let image = built.join("khv-hypervisor.bin");
    files::write(&image, files::read(&built.join("khv-hypervisor"))?)?;
    Ok(image)
}

/// A Cargo subcommand on the hypervisor's image.
pub fn hypervisor_cargo(workspace: &Workspace, subcommand: &str) -> Result<Command> {
    let mut cargo = workspace::cargo(&[subcommand, "--release", "--package=khv-hypervisor"]);
    cargo.arg("--features=image");
    cargo.env("CARGO_TARGET_DIR", workspace.work("hypervisor"));
    aim(&mut cargo, BARE, "core")?;
    Ok(cargo)
}

/// Builds `tests/guests`, and returns the paths of its ELF files and of the example's flat image.
pub fn test_guests(workspace: &Workspace) -> Result<Vec<PathBuf>> {
    static BUILT: OnceLock<Vec<PathBuf>> = OnceLock::new();
    once(&BUILT, || build_test_guests(workspace))
}

fn build_test_guests(workspace: &Workspace) -> Result<Vec<PathBuf>> {
    let mut cargo = test_guests_cargo(workspace, "build")?;
    cargo.arg("--message-format=json-render-diagnostics");
    let messages = step("building the test guests", || cargo.capture())?;
    let messages = messages
        .lines()
        .filter_map(|line| serde_json::from_str(line).ok());
    let mut built: Vec<PathBuf> = messages
        .filter_map(|message: serde_json::Value| Some(message["executable"].as_str()?.into()))
        .collect();
    let example = built.iter().find(|path| path.ends_with("control-loop"));
    let example = example.context("the test guests lack control-loop")?;
    let flat = example.with_extension("bin");
    tool("riscv64-linux-gnu-objcopy")
        .args(["-O", "binary"])
        .args([example, &flat])
        .capture()?;
    built.push(flat);
    Ok(built)
}

/// A Cargo subcommand in the test guests' workspace.
pub fn test_guests_cargo(workspace: &Workspace, subcommand: &str) -> Result<Command> {
    let mut cargo = workspace::cargo(&[subcommand, "--release"]);
    cargo.current_dir(workspace::path("tests/guests"));
    cargo.env("CARGO_TARGET_DIR", workspace.work("guests"));
    aim(&mut cargo, BARE, "core")?;
    Ok(cargo)
}

/// Cargo, building in the cache, so that all checkouts share the compiled dependencies.
/// Keep the file until it has ended.
pub fn cargo_sharing_dependencies(workspace: &Workspace, args: &[&str]) -> Result<(Command, File)> {
    // Cargo would also take two checkouts' own crates for the same. It tells them apart by the
    // path of their compiler wrapper, so each checkout gets one that does nothing.
    let wrapper = workspace.work("wrapper/env");
    if !wrapper.exists() {
        files::symlink("/usr/bin/env", &wrapper)?;
    }
    let builds = cache::dir()?.join("cargo");
    let held = cache::hold_builds(&builds)?;
    let mut cargo = workspace::cargo(args);
    cargo.env("RUSTC_WORKSPACE_WRAPPER", wrapper);
    cargo.env("CARGO_BUILD_BUILD_DIR", builds);
    cargo.env("CARGO_TARGET_DIR", workspace.work("cargo"));
    // These would replace the flags in .cargo/config.toml, which link statically.
    cargo
        .env_remove("RUSTFLAGS")
        .env_remove("CARGO_ENCODED_RUSTFLAGS");
    Ok((cargo, held))
}

/// Points `cargo` at a target, whose standard library is installed or else built from `crates`.
pub fn aim(cargo: &mut Command, target: &str, crates: &str) -> Result<()> {
    cargo.args(["--target", target]);
    let rustlib = Path::new(rustc(&["--print", "sysroot"])?.trim()).join("lib/rustlib");
    let installed = || rustlib.join(target).exists();
    if !installed() {
        setup::install_rust_target(target)?;
    }
    if !installed() {
        cargo.env("RUSTC_BOOTSTRAP", "1");
        cargo.arg(format!("-Zbuild-std={crates}"));
    }
    Ok(())
}

/// What the checkout's compiler prints.
pub fn rustc(args: &[&str]) -> Result<String> {
    tool("rustc")
        .args(args)
        .current_dir(workspace::path(""))
        .capture()
}
