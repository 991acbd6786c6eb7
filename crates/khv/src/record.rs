//! What the module keeps of a guest for the tools.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::cpu::Cpus;
use crate::image::Loaded;
use crate::passthrough::Owned;
use crate::{Context, Name, Result};

/// What a guest boots.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Boot {
    /// A RISC-V Image or ELF file, compressed or not.
    pub kernel: PathBuf,
    /// The kernel has no header: it is copied to the start of memory, and entered there.
    pub flat: bool,
    /// An initial RAM disk.
    pub initrd: Option<PathBuf>,
    /// The user's part of the kernel's command line.
    pub append: String,
}

impl Boot {
    /// A kernel alone.
    pub fn new(kernel: impl Into<PathBuf>) -> Self {
        Self {
            kernel: kernel.into(),
            flat: false,
            initrd: None,
            append: String::new(),
        }
    }

    /// The same files, named so that a command in any other folder finds them. Links stay links,
    /// so that a restart follows one that has been pointed at a newer kernel.
    pub(crate) fn absolute(&self) -> Result<Self> {
        let absolute =
            |path: &PathBuf| std::path::absolute(path).context(|| format!("the path {path:?}"));
        Ok(Self {
            kernel: absolute(&self.kernel)?,
            initrd: self.initrd.as_ref().map(absolute).transpose()?,
            ..self.clone()
        })
    }
}

/// What `khv run` does when its guest reboots or crashes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Policy {
    /// Load the images again, and start the guest.
    Restart,
    /// Stay down: destroy the guest.
    Stop,
    /// Stay down, and keep the guest's memory and log for `khv dump` and `khv logs`.
    Keep,
}

/// The tools' note on a guest.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Record {
    /// Its name.
    pub name: Option<Name>,
    /// What it boots, by absolute paths.
    pub boot: Boot,
    /// What follows a reboot.
    pub on_reboot: Policy,
    /// What follows a crash.
    pub on_crash: Policy,
    /// The root's devices that it owns.
    pub owned: Vec<Owned>,
    /// Kept here so that a start need not read the root's device tree.
    pub(crate) cpus: Cpus,
    /// The process that created the guest. Its daemons are younger.
    pub(crate) creator: u32,
    /// What `create` put in memory. It is stale once the guest has run.
    pub(crate) loaded: Option<Loaded>,
}
