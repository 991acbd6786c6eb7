//! `khv-balloon`'s command line.

use khv_client::Result;

use super::Flags;
use crate::library::balloon::{Settings, check_auto};

/// Moves memory between a guest and its cluster or host, as a virtio balloon
#[derive(clap::Parser, Clone, Debug)]
#[command(name = "khv-balloon", version, long_about = None)]
#[non_exhaustive]
pub struct Options {
    /// How it behaves.
    #[command(flatten)]
    pub settings: Settings,

    /// For a vhost-user frontend: the size of its guest's memory, which any other size needs
    #[arg(long, value_name = "SIZE", value_parser = khv_units::parse_size, conflicts_with = "guest")]
    pub memory: Option<u64>,

    /// What every daemon takes.
    #[command(flatten)]
    pub daemon: Flags,
}

impl super::Options for Options {
    fn flags(&self) -> &Flags {
        &self.daemon
    }

    fn identity(&self) -> String {
        "balloon".into()
    }

    fn check(&self) -> Result<()> {
        check_auto(self.settings.auto, self.settings.stats_interval)
    }
}
