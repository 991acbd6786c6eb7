//! `khv-pci`'s command line.

use super::Flags;

/// Puts a PCI function that a guest owns on that guest's PCI bus. `khv` starts it by itself
#[derive(clap::Parser, Clone, Debug)]
#[command(name = "khv-pci", version)]
#[non_exhaustive]
pub struct Options {
    /// The function's address in the root, such as 0000:00:08.0
    #[arg(long, value_name = "ADDRESS")]
    pub function: String,

    /// What every daemon takes.
    #[command(flatten)]
    pub daemon: Flags,
}

/// What the slot of the function at this address is known by.
pub fn identity(address: &str) -> String {
    format!("pci:{address}")
}

impl super::Options for Options {
    fn flags(&self) -> &Flags {
        &self.daemon
    }

    fn identity(&self) -> String {
        identity(&self.function)
    }
}
