//! Builds U-Boot, the boot loader of a guest that has no kernel (`docs/disk-boot.md`).

use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::cache::{self, fingerprint};
use crate::command::{Run, tool};
use crate::firmware::{apply, make};
use crate::{apt, files, workspace};

/// The upstream version that Debian 13 has.
const VERSION: &str = "2025.01";
/// Our `patches`, and a `tree` of files that are added to U-Boot's.
const OURS: &str = "firmware/u-boot";

fn source() -> Result<PathBuf> {
    cache::entry("u-boot-source", VERSION, |dir| {
        apt::RISCV.open()?.unpack_source("u-boot", VERSION, dir)
    })
}

/// Puts into a folder what U-Boot's licence asks to go with the binary: the licence, and our part
/// of the source.
pub fn add_source_notice(into: &Path) -> Result<()> {
    files::overlay(&workspace::path(OURS), into)?;
    files::copy(&source()?.join("Licenses/README"), &into.join("copyright"))?;
    let origin = format!(
        "u-boot.bin is built from Debian's source package u-boot {VERSION}, with the patches and\n\
         the files in this folder, as khv_defconfig.\n"
    );
    files::write(&into.join("README"), origin)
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
