//! Builds a small kernel from Debian's source, for what the stock one was not configured to do.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::command::{Run, tool};
use crate::workspace::Workspace;
use crate::{apt, cache, files, firmware, setup};

const SOURCE: &str = "linux-source-6.12";
/// Installed only here, as nothing but soaks needs them.
const TOOLS: [&str; 3] = ["bc", "bison", "flex"];
/// What a module's build takes from the kernel's.
const FOR_MODULES: [&str; 6] = [
    ".config",
    "Makefile",
    "Module.symvers",
    "arch/riscv/include",
    "include",
    "scripts",
];

/// A kernel with the options in `fragment` and no others, laid out as Debian's packages are.
pub fn build(workspace: &Workspace, fragment: &str) -> Result<PathBuf> {
    let source = source()?;
    let options = Vec::from_iter(fragment.lines().filter(|line| line.starts_with("CONFIG_")));
    cache::entry("linux", (&source, &options), |tree| {
        setup::install_packages(&TOOLS, &[])?;
        // The last build is kept, so that a changed option recompiles only what it touches.
        let objects = workspace.work("linux");
        configure(&source, &objects, &options)?;
        make(&source, &objects)
            .args(["Image", "modules"])
            .capture()?;
        install(&objects, tree)
    })
}

fn source() -> Result<PathBuf> {
    cache::entry("linux-source", SOURCE, |dir| {
        let package = tempfile::tempdir()?;
        apt::RISCV.open()?.unpack(&[SOURCE], package.path())?;
        apt::untar(
            &package.path().join(format!("usr/src/{SOURCE}.tar.xz")),
            dir,
        )
    })
}

fn make(source: &Path, objects: &Path) -> Command {
    let mut make = firmware::make(source);
    make.args(["ARCH=riscv", "CROSS_COMPILE=riscv64-linux-gnu-"])
        .arg(format!("O={}", objects.display()));
    make
}

fn configure(source: &Path, objects: &Path, options: &[&str]) -> Result<()> {
    let wanted = objects.join("wanted.config");
    files::write(&wanted, options.join("\n") + "\n")?;
    make(source, objects)
        .env("KCONFIG_ALLCONFIG", wanted)
        .arg("allnoconfig")
        .capture()?;
    // Kconfig drops in silence an option whose dependencies are not met.
    let config = String::from_utf8(files::read(&objects.join(".config"))?)?;
    let mut dropped = options.to_vec();
    dropped.retain(|option| !config.lines().any(|line| line == *option));
    ensure!(
        dropped.is_empty(),
        "the kernel's configuration lacks {dropped:?}; add the options that they depend on"
    );
    Ok(())
}

fn install(objects: &Path, tree: &Path) -> Result<()> {
    let release = String::from_utf8(files::read(&objects.join("include/config/kernel.release"))?)?;
    let release = release.lines().next().context("the kernel has no name")?;
    files::copy(
        &objects.join("arch/riscv/boot/Image"),
        &tree.join(format!("boot/vmlinux-{release}")),
    )?;
    let modules = tree.join("lib/modules").join(release);
    for list in ["modules.builtin", "modules.builtin.modinfo"] {
        files::copy(&objects.join(list), &modules.join(list))?;
    }
    files::write(&modules.join("modules.order"), "")?;
    let headers = tree.join(format!("usr/src/linux-headers-{release}"));
    files::make_dir(&headers)?;
    tool("cp")
        .args(["--archive", "--parents"])
        .args(FOR_MODULES)
        .arg(&headers)
        .current_dir(objects)
        .capture()?;
    // Kbuild's own names the folder that it was built in.
    let makefile = String::from_utf8(files::read(&headers.join("Makefile"))?)?;
    let includes = makefile.lines().filter(|line| line.starts_with("include "));
    files::write(&headers.join("Makefile"), String::from_iter(includes))
}
