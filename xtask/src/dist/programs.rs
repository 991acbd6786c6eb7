//! The package `khv`, and the same files as a tarball for `/usr/local`.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use super::deb::{self, Deb};
use super::{Architecture, Dist, VERSION};
use crate::command::{Run, step, tool};
use crate::workspace::{self, Target, Workspace};
use crate::{apt, cross, files, setup, u_boot};

/// Each folder of the checkout that is shipped, and its place below the prefix.
const FOLDERS: [(&str, &str); 7] = [
    ("c-kit", "share/khv/c-kit"),
    ("packaging/systemd", "lib/systemd/system"),
    ("packaging/sysusers", "lib/sysusers.d"),
    ("packaging/udev", "lib/udev/rules.d"),
    ("packaging/vhost-user", DESCRIPTORS),
    ("packaging/examples", "share/doc/khv/examples"),
    ("docs", "share/doc/khv"),
];
const DESCRIPTORS: &str = "share/qemu/vhost-user";

impl Architecture {
    /// Runs a program of this architecture on this machine.
    fn command(self, program: &Path) -> Result<Command> {
        if apt::host_architecture()? == self.name() {
            return Ok(Command::new(program));
        }
        setup::install_packages(&[], &["qemu-user"])?;
        let mut qemu = tool(&format!("qemu-{}", self.cpu()));
        qemu.arg(program);
        Ok(qemu)
    }
}

pub fn package(
    dist: &Dist,
    workspace: &Workspace,
    architecture: Architecture,
    out: &Path,
) -> Result<[PathBuf; 2]> {
    let deb = Deb::new("khv", architecture.name())?;
    let usr = deb.path("usr");
    let mut programs = build(dist, workspace, architecture)?;
    // `khv attach` and `khv-attach` have one name for their man pages. The daemon's is written last.
    programs.sort_by_key(|program| !program.ends_with("khv"));
    for program in programs {
        let name = program.file_name().unwrap_or_default();
        files::copy(&program, &usr.join("bin").join(name))?;
        architecture
            .command(&program)?
            .arg("--write-manuals")
            .arg(usr.join("share"))
            .capture()?;
    }
    let pages = files::list(&usr.join("share/man/man1"))?;
    tool("gzip").arg("-9n").args(pages).capture()?;
    for (from, to) in FOLDERS {
        files::overlay(&workspace::path(from), &usr.join(to))?;
    }
    if architecture == Architecture::Riscv64 {
        files::copy(&u_boot::image()?, &usr.join("lib/khv/u-boot.bin"))?;
        let guests = cross::test_guests(workspace)?;
        let selftest = guests.iter().find(|it| it.ends_with("selftest"));
        files::copy(
            selftest.context("there is no guest for khv selftest")?,
            &usr.join("lib/khv/selftest"),
        )?;
        u_boot::add_source_notice(&usr.join("share/doc/khv/u-boot"))?;
    }
    let changelog = usr.join("share/doc/khv/CHANGELOG.md");
    files::copy(&workspace::path("CHANGELOG.md"), &changelog)?;
    // Each template has its own copy, as a drop-in.
    fs::remove_file(usr.join("lib/systemd/system/confine.conf"))?;

    let tarball = tarball(&usr, architecture, out)?;
    let zsh = usr.join("share/zsh");
    fs::rename(zsh.join("site-functions"), zsh.join("vendor-completions"))?;
    for folder in ["etc/khv", "var/lib/khv"] {
        files::make_dir(&deb.path(folder))?;
    }
    Ok([deb.pack(dist, out)?, tarball])
}

/// Builds every program of `crates/`, statically.
pub fn build(
    dist: &Dist,
    workspace: &Workspace,
    architecture: Architecture,
) -> Result<Vec<PathBuf>> {
    let mut binaries = workspace.targets("bin");
    binaries.retain(|binary| binary.manifest.starts_with(workspace::path("crates")));
    if dist.quick && architecture == Architecture::Riscv64 {
        let mut programs = cross::programs(workspace)?;
        programs.retain(|path| binaries.iter().any(|binary| path.ends_with(binary.name)));
        return Ok(programs);
    }

    let target = architecture.target();
    let (mut cargo, _held) = cross::cargo_sharing_dependencies(workspace, &["build", "--release"])?;
    cargo.args(["--locked", "--bins"]);
    cargo.args((binaries.iter()).map(|binary| format!("--package={}", binary.package)));
    for setting in [
        "profile.release.strip=true".into(),
        format!("target.{target}.rustflags=['-C', 'target-feature=+crt-static']"),
    ] {
        cargo.args(["--config", &setting]);
    }
    cross::aim(&mut cargo, target, "std,panic_abort")?;
    let what = format!("building the release for {}", architecture.name());
    step(&what, || cargo.capture())?;
    let built = workspace.work("cargo").join(target).join("release");
    let path = |binary: &Target| built.join(binary.name);
    Ok(binaries.iter().map(path).collect())
}

fn tarball(usr: &Path, architecture: Architecture, out: &Path) -> Result<PathBuf> {
    let name = format!("khv-{VERSION}-{}", architecture.name());
    let scratch = tempfile::tempdir()?;
    let prefix = scratch.path().join(&name);
    files::overlay(usr, &prefix)?;
    deb::add_licences(&prefix.join("share/doc/khv"))?;
    for descriptor in files::list(&prefix.join(DESCRIPTORS))? {
        let text = String::from_utf8(files::read(&descriptor)?)?;
        files::write(&descriptor, text.replace("/usr/bin/", "/usr/local/bin/"))?;
    }
    deb::settle_modes(&prefix)?;

    let tarball = out.join(format!("{name}.tar.gz"));
    tool("tar")
        .args([
            "--owner=0",
            "--group=0",
            "--sort=name",
            "--force-local",
            "-czf",
        ])
        .arg(&tarball)
        .arg("-C")
        .arg(scratch.path())
        .arg(name)
        .capture()?;
    Ok(tarball)
}
