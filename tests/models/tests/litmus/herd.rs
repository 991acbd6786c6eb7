//! herd7, from Debian unstable, as no release of Debian has it.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};
use xtask::apt::{self, Archive};
use xtask::command::Run;
use xtask::files;

/// It needs a newer C library than the host may have, so it runs with unstable's.
fn herd7() -> Result<Command> {
    let archive = Archive {
        suite: "sid",
        architecture: &apt::host_architecture()?,
    };
    let tree = archive.unpack(&["herdtools7", "libc6", "libgmp10"])?;
    let unpacked = files::walk(&tree)?;
    let folder_of = |name: &str| -> Result<PathBuf> {
        let file = unpacked.iter().find(|path| path.ends_with(name));
        let folder = file.and_then(|file| file.parent());
        Ok(tree.join(folder.with_context(|| format!("{} has no {name}", tree.display()))?))
    };
    let libraries = folder_of("libc.so.6")?;
    let is_loader = |path: &PathBuf| {
        (path.file_name()).is_some_and(|name| name.as_encoded_bytes().starts_with(b"ld-linux"))
    };
    let loader = files::list(&libraries)?.into_iter().find(is_loader);
    let mut herd = Command::new(loader.context("libc6 has no loader")?);
    herd.arg("--library-path").arg(libraries);
    herd.arg(tree.join("usr/bin/herd7"));
    herd.arg("-set-libdir").arg(folder_of("riscv.cat")?);
    herd.args(["-model", "riscv.cat"]);
    Ok(herd)
}

/// Whether RVWMO allows the outcome of each program. Each must have its index for a name.
pub fn allows(programs: &[String]) -> Result<Vec<bool>> {
    let (mut herd, dir) = (herd7()?, tempfile::tempdir()?);
    for (index, program) in programs.iter().enumerate() {
        let file = dir.path().join(format!("{index}.litmus"));
        fs::write(&file, program)?;
        herd.arg(file);
    }
    let report = herd.capture()?;
    let verdict = |(index, program)| {
        let start = format!("Observation {index} ");
        let line = report.lines().find_map(|line| line.strip_prefix(&start));
        // "Never 0 0" would mean that the program has no execution at all.
        let line = line.filter(|line| !line.ends_with(" 0 0"));
        let line = line.with_context(|| format!("herd7 has no verdict on\n{program}"))?;
        Ok(!line.starts_with("Never"))
    };
    programs.iter().enumerate().map(verdict).collect()
}
