//! What users install: Debian packages and tarballs (`docs/install.md`).

mod deb;
mod firmware;
mod guest;
mod module;
mod options;
mod programs;
mod sample;

use std::path::{Path, PathBuf};

use anyhow::Result;

pub use self::options::{Architecture, Dist, VERSION};
use crate::workspace::Workspace;
use crate::{files, setup};

impl Dist {
    /// Builds it all into the folder `out`, and returns the new files.
    pub fn build(&self, out: &Path) -> Result<Vec<PathBuf>> {
        let workspace = prepare(out)?;
        let mut made = Vec::new();
        if self.architectures.contains(&Architecture::Riscv64) {
            let _lock = files::lock(&workspace.work("build.lock"))?;
            // First, as what a user gives is likelier to be wrong than our own.
            made.push(firmware::package(self, &workspace, out)?);
            made.push(module::prebuilt(self, &workspace, out)?);
            made.push(module::dkms(self, &workspace, out)?);
            made.push(sample::package(self, &workspace, out)?);
        }
        made.extend(self.build_programs(out)?);
        if self.architectures.contains(&Architecture::Riscv64) {
            made.push(self.build_guest_tools(out)?);
        }
        Ok(made)
    }

    /// Builds only the package `khv-guest-tools`.
    pub fn build_guest_tools(&self, out: &Path) -> Result<PathBuf> {
        let programs = programs::build(self, &prepare(out)?, Architecture::Riscv64)?;
        guest::package(self, &programs, out)
    }

    /// Builds only the package `khv` and the tarball, for each architecture.
    pub fn build_programs(&self, out: &Path) -> Result<Vec<PathBuf>> {
        let workspace = prepare(out)?;
        let mut made = Vec::new();
        for &architecture in &self.architectures {
            made.extend(programs::package(self, &workspace, architecture, out)?);
        }
        Ok(made)
    }
}

fn prepare(out: &Path) -> Result<Workspace> {
    let workspace = Workspace::load()?;
    setup::install(&workspace)?;
    files::make_dir(out).map(|()| workspace)
}
