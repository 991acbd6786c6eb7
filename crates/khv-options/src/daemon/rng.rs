//! `khv-rng`'s command line.

use super::Flags;

/// Gives a guest random bytes, as a virtio entropy device
#[derive(clap::Parser, Clone, Debug)]
#[command(name = "khv-rng", version)]
#[non_exhaustive]
pub struct Options {
    /// Most bytes a second, such as 64K, or off
    #[arg(long, default_value = "1M", value_parser = khv_units::parse_byte_rate)]
    pub rate: u64,

    /// What every daemon takes.
    #[command(flatten)]
    pub daemon: Flags,
}

impl super::Options for Options {
    fn flags(&self) -> &Flags {
        &self.daemon
    }

    fn identity(&self) -> String {
        "rng".into()
    }
}
