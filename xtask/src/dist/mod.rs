//! What users install: Debian packages and tarballs (`docs/install.md`).

mod deb;
mod firmware;
mod module;
mod programs;
mod sample;

use std::path::{Path, PathBuf};

use anyhow::Result;

pub use self::programs::Architecture;
use crate::workspace::Workspace;
use crate::{files, setup};

/// The version of every part.
pub const VERSION: &str = env!("CARGO_PKG_VERSION");

/// What to build.
#[derive(Clone, Debug)]
pub struct Dist {
    /// The programs are built for each. Firmware, module and sample guest come with riscv64.
    pub architectures: Vec<Architecture>,
    /// An OpenSBI tree to use instead of Debian 13's.
    pub opensbi: Option<PathBuf>,
    /// The headers of a kernel to build the module for, instead of Debian 13's.
    pub kernel_headers: Option<PathBuf>,
    /// The packages' Debian revision, which must grow for an upgrade within one version.
    pub revision: u32,
    /// Pack the emulated board's riscv64 programs, and compress lightly.
    pub quick: bool,
}

impl Default for Dist {
    fn default() -> Self {
        Self {
            architectures: vec![Architecture::Riscv64, Architecture::Amd64],
            opensbi: None,
            kernel_headers: None,
            revision: 1,
            quick: false,
        }
    }
}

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
        Ok(made)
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
