//! `khv-vsock`'s command line.

use std::path::Path;

use khv_client::{GuestRef, Result};

use super::{Flags, Resource};
use crate::library::vsock::{Config, FIRST_CID};

/// Stands for the usual `uds_path` until the guest's number is known.
const USUAL_PATH: &str = "/run/khv/GUEST/vsock";

/// Gives a guest vsock, whose host side is Unix sockets, as in Firecracker
#[derive(clap::Parser, Clone, Debug)]
#[command(name = "khv-vsock", version, long_about = None)]
#[command(mut_arg("uds_path", |flag| {
    let help = format!("{} [default: {USUAL_PATH}]", flag.get_help().cloned().unwrap_or_default());
    (flag.help(help).required(false).required_unless_present("guest"))
        .default_value_if("guest", clap::builder::ArgPredicate::IsPresent, USUAL_PATH)
}))]
#[non_exhaustive]
pub struct Options {
    /// The device.
    #[command(flatten)]
    pub config: Config,

    /// What every daemon takes.
    #[command(flatten)]
    pub daemon: Flags,
}

impl Options {
    /// Whether its sockets are left to lie among the guest's others, in /run/khv.
    pub fn has_usual_path(&self) -> bool {
        self.daemon.guest.is_some() && self.config.uds_path == Path::new(USUAL_PATH)
    }

    /// The device's settings, with the guest's default address if it is given none.
    pub fn resolved(&self) -> Result<Config> {
        let mut config = self.config.clone();
        config.guest_cid = config
            .guest_cid
            .or(self.daemon.guest_ref()?.as_ref().map(default_cid));
        Ok(config)
    }
}

impl super::Options for Options {
    fn flags(&self) -> &Flags {
        &self.daemon
    }

    /// A guest can have one vsock device only, so it needs no further name.
    fn identity(&self) -> String {
        "vsock".into()
    }

    fn check(&self) -> Result<()> {
        self.resolved()?.check()
    }

    fn resources(&self) -> Result<Vec<Resource>> {
        let address = self
            .config
            .guest_cid
            .map(|cid| Resource::Address("guest_cid", cid.to_string()));
        let peers = self
            .config
            .peer
            .iter()
            .map(|(_, path)| Resource::Peer(path.clone()));
        Ok(Config::listeners(&self.config.uds_path)
            .map(Resource::Listener)
            .into_iter()
            .filter(|_| !self.has_usual_path())
            .chain(address)
            .chain(peers)
            .collect())
    }
}

/// The address of a guest that is given none.
pub fn default_cid(guest: &GuestRef) -> u32 {
    // Those of names lie above what people pick by hand, and below 2^31, which some tools need.
    const NAMED: std::ops::Range<u64> = 1 << 16..1 << 31;
    match guest {
        GuestRef::Number(number) => FIRST_CID + number - 1,
        GuestRef::Name(name) => {
            (NAMED.start + khv_units::hash(name.as_str().as_bytes()) % (NAMED.end - NAMED.start))
                as u32
        }
    }
}
