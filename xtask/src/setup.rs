//! Installs what this machine lacks. When it lacks nothing, neither apt nor the network is used.

use std::collections::BTreeSet;
use std::io;
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::command::{Run, say, tool};
use crate::workspace::{self, Workspace};
use crate::{apt, cache, files};

/// Installs what does not come from Debian, and knows where else to get it.
const SCRIPT: &str = "xtask/setup.sh";

/// Installs the Debian packages that the workspace's packages name in `[package.metadata.khv]`.
pub fn install(workspace: &Workspace) -> Result<()> {
    install_packages(&workspace.needs("apt"), &workspace.needs("apt-backports"))
}

/// Installs those of `plain` that are missing, and those of `backports` that are missing or, on
/// Debian 12, older than its backports. Debian 13's own are new enough.
pub(crate) fn install_packages(plain: &[&str], backports: &[&str]) -> Result<()> {
    let bookworm = apt::host_suite()? == "bookworm";
    if missing(plain, false)?.is_empty() && missing(backports, bookworm)?.is_empty() {
        return Ok(());
    }
    let _lock = files::lock(&cache::dir()?.join("setup.lock"))?;
    let (plain, newer) = (missing(plain, false)?, missing(backports, bookworm)?);
    let names = Vec::from_iter(plain.union(&newer).copied()).join(" ");
    if names.is_empty() {
        return Ok(());
    }
    say(&format!("installing Debian packages: {names}"));
    let install = || -> Result<()> {
        let from_backports = bookworm && !newer.is_empty();
        if from_backports {
            enable_backports()?;
        }
        apt_get(&["update"])?.show()?;
        for (packages, backport) in [(&plain, false), (&newer, from_backports)] {
            if !packages.is_empty() {
                let mut install = apt_get(&["install", "--yes", "--no-install-recommends"])?;
                install.args(backport.then_some("--target-release=bookworm-backports"));
                install.args(packages).show()?;
            }
        }
        Ok(())
    };
    install()
        .with_context(|| format!("cannot install {names}; install them as root, and try again"))?;
    let left = missing(backports, bookworm)?;
    ensure!(
        left.is_empty(),
        "{left:?} have no backport; list them under `apt`, not `apt-backports`"
    );
    Ok(())
}

/// Installs the part of Rust that provides a Cargo subcommand, which a minimal toolchain lacks.
pub(crate) fn install_rust_component(component: &str, subcommand: &str) -> Result<()> {
    if workspace::cargo(&[subcommand, "--version"])
        .capture()
        .is_ok()
    {
        return Ok(());
    }
    script(&["component", component])?.show()
}

/// Gives the toolchain a target's standard library, or else the source to build that from.
pub(crate) fn install_rust_target(target: &str) -> Result<()> {
    let cache = cache::dir()?;
    let _lock = files::lock(&cache.join("setup.lock"))?;
    script(&["target", target])?.arg(cache).show()
}

/// Returns the path of cargo-deny, which is kept in the cache.
pub(crate) fn cargo_deny() -> Result<PathBuf> {
    // The script names the version.
    let inputs = cache::fingerprint(&workspace::path(SCRIPT))?;
    let entry = cache::entry("cargo-deny", inputs, |dir| {
        script(&["cargo-deny"])?.arg(dir.join("prefix")).show()
    })?;
    Ok(entry.join("prefix/bin/cargo-deny"))
}

/// The set-up script, with its output kept off our standard output.
fn script(args: &[&str]) -> Result<Command> {
    let mut script = Command::new(workspace::path(SCRIPT));
    script
        .args(args)
        .stdout(io::stderr().as_fd().try_clone_to_owned()?);
    Ok(script)
}

fn missing<'a>(packages: &[&'a str], as_backport: bool) -> Result<BTreeSet<&'a str>> {
    let mut missing = BTreeSet::from_iter(packages.iter().copied());
    if missing.is_empty() {
        return Ok(missing);
    }
    // It fails if it has never heard of one of them, and still lists the others.
    let listing = tool("dpkg-query")
        .args([
            "--show",
            "--showformat=${Package} ${db:Status-Status} ${Version}\n",
        ])
        .args(packages)
        .output()
        .context("cannot run dpkg-query; Debian 12 or 13 is needed")?;
    for line in String::from_utf8_lossy(&listing.stdout).lines() {
        if let Some((name, version)) = line.split_once(" installed ")
            && (!as_backport || version.contains("~bpo"))
        {
            missing.remove(name);
        }
    }
    Ok(missing)
}

fn enable_backports() -> Result<()> {
    const LIST: &str = "/etc/apt/sources.list.d/khv-backports.list";
    let format = [
        "indextargets",
        "--no-release-info",
        "--format",
        "$(RELEASE)",
    ];
    if tool("apt-get")
        .args(format)
        .capture()?
        .lines()
        .any(|suite| suite == "bookworm-backports")
    {
        return Ok(());
    }
    say(&format!(
        "adding bookworm-backports, which has QEMU 10, as {LIST}"
    ));
    let source = apt::source("bookworm-backports")?;
    as_root()?
        .args(["sh", "-c", r#"echo "deb $1" >"$2""#, "sh", &source, LIST])
        .show()
}

fn apt_get(args: &[&str]) -> Result<Command> {
    let mut command = as_root()?;
    command.args([
        "DEBIAN_FRONTEND=noninteractive",
        "apt-get",
        "-q",
        "-o",
        "DPkg::Lock::Timeout=300",
    ]);
    command.args(args);
    Ok(command)
}

/// `env`, run as root, with its output kept off our standard output.
fn as_root() -> Result<Command> {
    let root = nix::unistd::geteuid().is_root();
    let mut command = tool(if root { "env" } else { "sudo" });
    command
        .args((!root).then_some("env"))
        .stdout(io::stderr().as_fd().try_clone_to_owned()?);
    Ok(command)
}
