//! What to build, and for which machines.

use std::path::PathBuf;

/// The version of every part.
pub const VERSION: &str = env!("CARGO_PKG_VERSION");

/// What to build.
#[derive(Clone, Debug)]
pub struct Dist {
    /// The programs are built for each. Firmware, module and sample guest come with riscv64.
    pub architectures: Vec<Architecture>,
    /// An OpenSBI tree to use instead of Debian unstable's.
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

/// What the programs are built for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Architecture {
    /// A board.
    Riscv64,
    /// A host of QEMU.
    Amd64,
}

impl Architecture {
    /// Debian's name for it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Riscv64 => "riscv64",
            Self::Amd64 => "amd64",
        }
    }

    /// QEMU's name for it.
    pub(super) fn cpu(self) -> &'static str {
        match self {
            Self::Riscv64 => "riscv64",
            Self::Amd64 => "x86_64",
        }
    }

    pub(super) fn target(self) -> &'static str {
        match self {
            Self::Riscv64 => "riscv64gc-unknown-linux-gnu",
            Self::Amd64 => "x86_64-unknown-linux-gnu",
        }
    }
}
