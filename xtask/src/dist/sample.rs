//! The package `khv-sample-guest`.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use super::Dist;
use super::deb::Deb;
use crate::command::{Run, tool};
use crate::kernel::Kernel;
use crate::workspace::Workspace;
use crate::{cross, files, sample};

/// dpkg writes every byte of an image, free or not.
const ROOTFS_SIZE: &str = "96M";

pub fn package(dist: &Dist, workspace: &Workspace, out: &Path) -> Result<PathBuf> {
    let programs = cross::programs(workspace)?;
    let disk = sample::disk(
        workspace,
        &Kernel::riscv()?,
        &sample::own_programs(&programs),
    )?;

    let deb = Deb::new("khv-sample-guest", "riscv64")?;
    let share = deb.path("usr/share/khv");
    files::make_dir(&share)?;
    for name in ["Image", "initrd.img", "rootfs.img"] {
        tool("debugfs")
            .args(["-R", &format!("dump {name} {name}")])
            .arg(&disk)
            .current_dir(&share)
            .capture()?;
        // debugfs succeeds whatever happens.
        ensure!(share.join(name).exists(), "the sample guest has no {name}");
    }
    tool("resize2fs")
        .args(["-f", "rootfs.img", ROOTFS_SIZE])
        .current_dir(&share)
        .capture()?;
    deb.pack(dist, out)
}
