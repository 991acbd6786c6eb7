//! The package `khv-firmware`.

use std::path::{Path, PathBuf};

use anyhow::Result;

use super::Dist;
use super::deb::Deb;
use crate::command::{Run, tool};
use crate::workspace::{self, Workspace};
use crate::{cross, files, firmware, opensbi};

pub fn package(dist: &Dist, workspace: &Workspace, out: &Path) -> Result<PathBuf> {
    let source = match dist.opensbi.as_deref() {
        None => firmware::shipped_source()?,
        tree => firmware::source(tree)?,
    };
    let mut deb = Deb::new("khv-firmware", "all")?;
    let (major, minor) = opensbi::version(&source)?;
    deb.words.push(("@OPENSBI@", format!("{major}.{minor}")));

    let image = firmware::patched(workspace, &source, &[])?;
    for name in ["fw_dynamic.bin", "fw_dynamic.elf"] {
        let built = files::read(&image.with_file_name(name))?;
        files::write(&deb.path("usr/lib/khv").join(name), built)?;
    }
    files::copy(
        &source.join("COPYING.BSD"),
        &deb.path("usr/share/doc/khv-firmware/copyright.opensbi"),
    )?;
    files::copy(
        &cross::hypervisor(workspace)?,
        &deb.path("usr/lib/firmware/khv-hypervisor.bin"),
    )?;
    add_boards(&deb.path("usr/lib/khv/boards"))?;
    deb.pack(dist, out)
}

/// Compiles each `packaging/boards/*.dtso` into the folder `into`.
fn add_boards(into: &Path) -> Result<()> {
    let boards = workspace::path("packaging/boards");
    files::make_dir(into)?;
    for source in files::list(&boards)? {
        if source.extension().is_some_and(|end| end == "dtso") {
            let overlay = into.join(source.file_name().unwrap_or_default());
            tool("dtc")
                .args(["-q", "-I", "dts", "-O", "dtb", "-o"])
                .args([overlay.with_extension("dtbo"), source])
                .capture()?;
        }
    }
    Ok(())
}
