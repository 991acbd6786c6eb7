//! `khv-net tap`: what root does for a daemon that may not set a tap up itself.

use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use khv_client::{Context, Result};
use khv_net::{Mac, TapOptions, Wire};

/// Sets a tap up, and leaves it to one user
#[derive(clap::Parser)]
#[command(name = "khv-net", bin_name = "khv-net")]
pub enum Command {
    /// Set a tap up, and leave it to one user
    Tap(Tap),
}

#[derive(clap::Args)]
pub struct Tap {
    /// The tap, which is created if it is missing
    name: String,
    /// Put it into this bridge, unless that is empty
    #[arg(long, value_name = "NAME")]
    bridge: Option<String>,
    /// Its MTU
    #[arg(long, value_name = "BYTES")]
    mtu: Option<u16>,
    /// Leave it to the owner of this file [default: to root]
    #[arg(long, value_name = "PATH")]
    for_owner_of: Option<PathBuf>,
    /// Delete it instead
    #[arg(long, conflicts_with_all = ["bridge", "mtu", "for_owner_of"])]
    delete: bool,
}

impl Tap {
    pub fn run(self) -> Result<()> {
        // systemd picks a unit's user as it starts, and tells no command the number.
        let owner = match &self.for_owner_of {
            Some(path) => path.metadata().context(|| path.display())?.uid(),
            None => 0,
        };
        let machine = std::fs::read_to_string("/etc/machine-id").unwrap_or_default();
        let wire = Wire::tap(&TapOptions {
            name: Some(&self.name),
            bridge: self.bridge.as_deref().filter(|name| !name.is_empty()),
            mtu: self.mtu,
            address: Some(Mac::derive(&format!("{machine} {}", self.name)).for_host()),
            ..TapOptions::default()
        });
        match wire? {
            wire if self.delete => wire.delete(),
            // Who may open a macvtap is up to its device node.
            wire if wire.required_mac().is_some() => Ok(()),
            wire => wire.reserve_for(owner),
        }
    }
}
