//! Real boards: their device trees from Debian's kernels, and the firmware's plan for their PMP.

use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::apt::BACKPORTS;
use crate::command::{Run, tool};
use crate::kernel::Kernel;
use crate::workspace::{self, Workspace};
use crate::{cache, files, firmware};

/// A board's tree, such as `starfive/jh7110-milkv-mars.dtb`, from the stock kernel or a newer one.
pub fn debian_tree(name: &str) -> Result<PathBuf> {
    let find = |tree: &Path| -> Result<_> {
        let paths = files::walk(tree)?;
        Ok((paths.iter().find(|path| path.ends_with(name))).map(|path| tree.join(path)))
    };
    if let Some(found) = find(&Kernel::riscv()?.trees())? {
        return Ok(found);
    }
    let newer = cache::entry("board-trees", BACKPORTS, |tree| {
        let apt = BACKPORTS.open()?;
        let mut names = apt.named("linux-base-")?;
        names.retain(|name| name.contains("+deb") && name.ends_with("-riscv64"));
        // A mirror can list a kernel before it has the files.
        let unpacked = (names.iter().rev()).any(|name| apt.unpack(&[name], tree).is_ok());
        (unpacked.then_some(())).with_context(|| format!("cannot download any of {names:?}"))
    })?;
    find(&newer)?.with_context(|| format!("no kernel of Debian's has {name}"))
}

/// `tree` with one of `packaging/boards` applied.
pub fn overlaid(tree: &Path, overlay: &str) -> Result<Vec<u8>> {
    let dir = tempfile::tempdir()?;
    let source = workspace::path(&format!("packaging/boards/{overlay}.dtso"));
    let mut dtc = tool("dtc");
    dtc.current_dir(&dir).args(["-q", "-o", "khv.dtbo"]);
    dtc.arg(source).capture()?;
    let mut apply = tool("fdtoverlay");
    apply.current_dir(&dir).arg("-i").arg(tree);
    apply.args(["-o", "out.dtb", "khv.dtbo"]).capture()?;
    files::read(&dir.path().join("out.dtb"))
}

/// The PMP entries of the root and of a sealed guest on a chip, and the ranges that are guarded.
/// `firmware/tests/plan` names the kinds of `ranges`.
pub fn plan(chip: &str, ranges: &[(&str, Range<u64>)]) -> Result<([u64; 2], Vec<Range<u64>>)> {
    let dir = tempfile::tempdir()?;
    let planner = dir.path().join("plan");
    let mut cc = tool("cc");
    cc.current_dir(workspace::path("firmware/khv"));
    cc.args(["-Wall", "-Wextra", "-Werror", "-I.", "-I"]);
    cc.arg(firmware::abi_header(&Workspace::load()?)?);
    // Only the planning is linked, so it needs no machine.
    cc.args(["-ffunction-sections", "-Wl,--gc-sections"]);
    cc.args([
        "../tests/plan/main.c",
        "channel.c",
        "devices.c",
        "guest.c",
        "partition.c",
        "seal.c",
        "socs.c",
        "-o",
    ]);
    cc.arg(&planner).capture()?;

    let mut plan = std::process::Command::new(planner);
    plan.arg(chip);
    for (kind, range) in ranges {
        plan.arg(kind);
        plan.args([range.start, range.end - range.start].map(|it| it.to_string()));
    }
    let numbers: Vec<u64> = plan
        .capture()?
        .split_whitespace()
        .map(str::parse)
        .collect::<Result<_, _>>()?;
    let (counts, guarded) = numbers.as_chunks().0.split_first().context("no counts")?;
    Ok((
        *counts,
        guarded
            .iter()
            .map(|&[base, size]| base..base + size)
            .collect(),
    ))
}
