//! The kernel module's packages: its source for DKMS, and a build for one kernel.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::deb::Deb;
use super::{Dist, VERSION};
use crate::command::{Run, step, tool};
use crate::files;
use crate::firmware::{self, HEADER};
use crate::kernel::{self, Kernel};
use crate::workspace::{self, Workspace};

pub fn dkms(dist: &Dist, workspace: &Workspace, out: &Path) -> Result<PathBuf> {
    let deb = Deb::new("khv-dkms", "all")?;
    let source = deb.path(&format!("usr/src/khv-{VERSION}"));
    files::overlay(&workspace::path("kernel-module"), &source)?;
    let header = firmware::abi_header(workspace)?.join(HEADER);
    files::copy(&header, &source.join(HEADER))?;
    let configuration = deb.fill(&workspace::path("packaging/dkms/dkms.conf"))?;
    files::write(&source.join("dkms.conf"), configuration)?;
    deb.pack(dist, out)
}

pub fn prebuilt(dist: &Dist, workspace: &Workspace, out: &Path) -> Result<PathBuf> {
    let build = tempfile::tempdir()?;
    let module = match &dist.kernel_headers {
        Some(headers) => compile(workspace, headers, build.path())?,
        None => Kernel::riscv()?.khv_module(workspace)?,
    };
    let magic = tool("modinfo")
        .arg("--field=vermagic")
        .arg(&module)
        .capture()?;
    let release = magic.split(' ').next().context("khv.ko names no kernel")?;

    let mut deb = Deb::new("khv-modules", "riscv64")?;
    deb.name = format!("khv-modules-{}", release.to_lowercase().replace('_', "-"));
    deb.words.push(("@RELEASE@", release.into()));
    for name in ["khv.ko", kernel::GUEST_MODULE] {
        files::copy(
            &module.with_file_name(name),
            &deb.path(&format!("usr/lib/modules/{release}/extra/{name}")),
        )?;
    }
    deb.pack(dist, out)
}

/// Builds khv.ko into the folder `build`.
fn compile(workspace: &Workspace, headers: &Path, build: &Path) -> Result<PathBuf> {
    ensure!(
        headers.join("Module.symvers").exists(),
        "{} has no Module.symvers\n  give a kernel's headers, or the folder in which it was built",
        headers.display()
    );
    ensure!(
        headers.join("arch/riscv").exists(),
        "{} is not of a RISC-V kernel\n  give the headers of the board's own",
        headers.display()
    );
    let source = workspace::path("kernel-module");
    let header = firmware::abi_header(workspace)?.join(HEADER);
    step("building the module", || {
        kernel::compile_module(headers, &source, &header, build)
    })?;
    Ok(build.join("khv.ko"))
}
