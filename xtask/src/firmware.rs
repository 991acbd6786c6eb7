//! Builds OpenSBI, with and without KHV, and the C header that KHV's C code shares.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::thread;

use anyhow::{Result, ensure};

use crate::cache::{self, fingerprint};
use crate::command::{Run, tool};
use crate::workspace::{self, Workspace};
use crate::{apt, cross, files, opensbi};

const IMAGE: &str = "fw_dynamic.bin";
/// The name of the generated header.
pub const HEADER: &str = "khv_abi.h";

/// A folder that holds [`HEADER`].
pub fn abi_header(workspace: &Workspace) -> Result<PathBuf> {
    let abi = workspace::path("crates/khv-abi");
    let inputs = (
        fingerprint(&abi)?,
        fingerprint(&workspace::path("xtask/header"))?,
    );
    cache::entry("abi-header", inputs, |dir| {
        let (mut generate, _held) =
            cross::cargo_sharing_dependencies(workspace, &["run", "--package=khv-abi-header"])?;
        generate.arg(&abi).arg(dir.join(HEADER)).capture().map(drop)
    })
}

/// `make`, with a job for each processor.
pub fn make(dir: &Path) -> Command {
    let jobs = thread::available_parallelism().map_or(1, usize::from);
    let mut make = tool("make");
    make.args(["--silent", &format!("--jobs={jobs}"), "-C"])
        .arg(dir);
    make
}

/// Applies a patch to a source tree.
pub fn apply(tree: &Path, patch: &Path) -> Result<()> {
    let mut command = tool("patch");
    command.args(["--batch", "--no-backup-if-mismatch", "-p1", "-d"]);
    command.arg(tree).arg("-i").arg(patch).capture().map(drop)
}

/// OpenSBI's source in the cache: a copy of `tree`, or else Debian 13's.
pub fn source(tree: Option<&Path>) -> Result<PathBuf> {
    const VERSION: &str = "1.6";
    if let Some(tree) = tree {
        return opensbi::snapshot(tree);
    }
    cache::entry("opensbi-source", VERSION, |dir| {
        apt::RISCV.open()?.unpack_source("opensbi", VERSION, dir)
    })
}

/// The source of the firmware that is shipped: the newest in Debian unstable that KHV has patches for.
pub fn shipped_source() -> Result<PathBuf> {
    cache::entry("opensbi-source", ("unstable", opensbi::RELEASES), |dir| {
        let fits = |version: &str| {
            opensbi::RELEASES.iter().any(|(major, minor)| {
                version
                    .strip_prefix(&format!("{major}.{minor}"))
                    .is_some_and(|it| it.starts_with(['.', '-']))
            })
        };
        apt::UNSTABLE
            .open()?
            .unpack_newest_source("opensbi", fits, dir)
    })
}

fn compile(tree: &Path, objects: &Path, into: &Path) -> Result<()> {
    files::make_dir(objects)?;
    make(tree)
        .args([
            "PLATFORM=generic",
            "CROSS_COMPILE=riscv64-linux-gnu-",
            "FW_JUMP=n",
            "FW_PAYLOAD=n",
        ])
        .arg(format!("O={}", objects.display()))
        // Or it would take its version from whatever repository the tree lies in.
        .arg("OPENSBI_VERSION_GIT=")
        .capture()?;
    for name in [IMAGE, "fw_dynamic.elf"] {
        files::copy(
            &objects.join("platform/generic/firmware").join(name),
            &into.join(name),
        )?;
    }
    Ok(())
}

/// OpenSBI as released.
pub fn stock() -> Result<PathBuf> {
    let source = source(None)?;
    let entry = cache::entry("stock-firmware", &source, |dir| {
        compile(&source, tempfile::tempdir()?.path(), dir)
    })?;
    Ok(entry.join(IMAGE))
}

/// An OpenSBI from [`source`], with KHV's patches and files. Each of a test's `edits` then names a
/// file, some text in it, and what replaces that.
pub fn patched(workspace: &Workspace, source: &Path, edits: &[[&str; 3]]) -> Result<PathBuf> {
    let (patches, ours) = (
        workspace::path("firmware/patches"),
        workspace::path("firmware/khv"),
    );
    let header = abi_header(workspace)?.join(HEADER);
    let inputs = (
        &source,
        fingerprint(&header)?,
        fingerprint(&patches)?,
        fingerprint(&ours)?,
        edits,
    );
    let entry = cache::entry("firmware", inputs, |dir| {
        let fresh = tempfile::tempdir()?;
        let fresh = fresh.path();
        files::overlay(source, fresh)?;
        for patch in opensbi::patches(opensbi::version(source)?)? {
            apply(fresh, &patch)?;
        }
        files::overlay(&ours, &fresh.join("lib/sbi/khv"))?;
        files::copy(&header, &fresh.join("lib/sbi/khv").join(HEADER))?;
        for [file, old, new] in edits {
            let text = String::from_utf8(files::read(&fresh.join(file))?)?;
            ensure!(text.contains(old), "{file} does not have {old:?}");
            files::write(&fresh.join(file), text.replacen(old, new, 1))?;
        }

        // The last build is kept, so that an edit recompiles only what it touches.
        let (major, minor) = opensbi::version(source)?;
        let work = workspace.work(&format!("firmware-{major}.{minor}"));
        let tree = work.join("opensbi");
        if files::walk(&tree).ok() != Some(files::walk(fresh)?) {
            files::remove_dir(&work)?;
        }
        files::overlay(fresh, &tree)?;
        compile(&tree, &work.join("build"), dir)
    })?;
    Ok(entry.join(IMAGE))
}
