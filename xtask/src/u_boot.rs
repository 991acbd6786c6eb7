//! Builds U-Boot, the boot loader of a guest that has no kernel (`docs/disk-boot.md`).

use std::path::PathBuf;

use anyhow::Result;

use crate::cache::{self, fingerprint};
use crate::command::{Run, tool};
use crate::firmware::{apply, make};
use crate::{apt, files, workspace};

/// The upstream version that Debian 13 has.
pub const VERSION: &str = "2025.01";
/// Our `patches`, and a `tree` of files that are added to U-Boot's.
pub const OURS: &str = "firmware/u-boot";

fn source() -> Result<PathBuf> {
    cache::entry("u-boot-source", VERSION, |dir| {
        apt::RISCV.open()?.unpack_source("u-boot", VERSION, dir)
    })
}

/// The flat file `u-boot.bin`. Beside it is `u-boot.elf`, which has its symbols.
pub fn image() -> Result<PathBuf> {
    let (source, ours) = (source()?, workspace::path(OURS));
    let inputs = (&source, fingerprint(&ours)?, include_str!("u_boot.rs"));
    let entry = cache::entry("u-boot", inputs, |dir| {
        let (tree, objects) = (dir.join("tree"), dir.join("objects"));
        // Links are enough, as `patch` replaces a file and does not write into it.
        let mut link = tool("cp");
        link.args(["--archive", "--link"]).args([&source, &tree]);
        link.capture()?;
        for patch in files::list(&ours.join("patches"))? {
            apply(&tree, &patch)?;
        }
        files::overlay(&ours.join("tree"), &tree)?;
        for target in ["khv_defconfig", "u-boot-nodtb.bin"] {
            make(&tree)
                .args(["CROSS_COMPILE=riscv64-linux-gnu-", "DTC=dtc", target])
                .arg(format!("O={}", objects.display()))
                .capture()?;
        }
        files::copy(&objects.join("u-boot-nodtb.bin"), &dir.join("u-boot.bin"))?;
        files::copy(&objects.join("u-boot"), &dir.join("u-boot.elf"))?;
        files::remove_dir(&objects)?;
        files::remove_dir(&tree)
    })?;
    Ok(entry.join("u-boot.bin"))
}
