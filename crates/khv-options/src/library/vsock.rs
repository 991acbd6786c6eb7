//! A vsock device's settings, and their limits.

use std::path::{Path, PathBuf};

use khv_client::paths::{check_socket, suffixed};
use khv_client::{Error, Result};
use khv_units::Size;

/// The first CID that the specification leaves to guests.
pub const FIRST_CID: u32 = 3;

/// How a vsock device is made. Start from [`Config::new`].
#[derive(Clone, Debug)]
#[cfg_attr(feature = "clap", derive(clap::Args))]
#[non_exhaustive]
pub struct Config {
    /// Host programs connect to this socket, and the guest's connections to port N go to PATH_N
    #[cfg_attr(feature = "clap", arg(long, value_name = "PATH"))]
    pub uds_path: PathBuf,

    /// The guest's vsock address [default: from its name, or else its number plus 2, or else 3]
    #[cfg_attr(feature = "clap", arg(long, value_name = "CID"))]
    pub guest_cid: Option<u32>,

    /// Allow connections to and from the guest with this CID and socket, if it names this one too
    #[cfg_attr(feature = "clap", arg(long, value_name = "CID=PATH", value_parser = parse_peer))]
    pub peer: Vec<(u32, PathBuf)>,

    /// The most connections at once, up to 65536
    #[cfg_attr(feature = "clap", arg(long, value_name = "N", default_value_t = Self::MAX_CONNECTIONS))]
    pub max_connections: usize,

    /// How much the guest may send ahead on each connection, from 4K to 16M
    #[cfg_attr(
        feature = "clap",
        arg(long, value_name = "SIZE", default_value = "256K")
    )]
    #[cfg_attr(feature = "clap", arg(value_parser = khv_units::parse_size))]
    pub buffer_size: u64,
}

#[cfg(feature = "clap")]
fn parse_peer(text: &str) -> Result<(u32, PathBuf)> {
    let peer = text.split_once('=');
    peer.and_then(|(cid, path)| Some((cid.trim().parse().ok()?, path.into())))
        .ok_or_else(|| {
            Error::invalid(format!("{text:?} is no peer"))
                .remedy("give a CID and that guest's --uds-path, as in 4=/run/vsock/db")
        })
}

impl Config {
    /// The default of `max_connections`.
    pub const MAX_CONNECTIONS: usize = 2048;
    /// The default of `buffer_size`, which is as much as a Linux guest uses by default.
    pub const BUFFER_SIZE: u64 = 256 << 10;

    /// The default settings, with no peers.
    pub fn new(guest_cid: u32, uds_path: impl Into<PathBuf>) -> Self {
        Self {
            uds_path: uds_path.into(),
            guest_cid: Some(guest_cid),
            peer: Vec::new(),
            max_connections: Self::MAX_CONNECTIONS,
            buffer_size: Self::BUFFER_SIZE,
        }
    }

    /// The guest's address.
    #[inline]
    pub fn cid(&self) -> u32 {
        self.guest_cid.unwrap_or(FIRST_CID)
    }

    /// The stream listener and the SEQPACKET listener of the daemon that has this `uds_path`.
    pub fn listeners(uds_path: &Path) -> [PathBuf; 2] {
        [uds_path.into(), suffixed(uds_path, ".seqpacket")]
    }

    /// What a port's number is appended to, to give the path at which the guest reaches it.
    pub fn port_prefix(&self) -> PathBuf {
        suffixed(&self.uds_path, "_")
    }

    /// Refuses a value that is out of range, or that contradicts another.
    pub fn check(&self) -> Result<()> {
        let refuse = |problem: String, remedy: &str| Err(Error::invalid(problem).remedy(remedy));
        let own = (self.cid(), self.uds_path.clone());
        let all: Vec<_> = [&own].into_iter().chain(&self.peer).collect();
        for (index, (cid, path)) in all.iter().enumerate() {
            if !(FIRST_CID..u32::MAX).contains(cid) {
                return refuse(
                    format!("CID {cid} is reserved"),
                    "give a guest one from 3 to 4294967294",
                );
            }
            if let Some(other) = all[..index].iter().position(|(other, _)| other == cid) {
                let how = if other == 0 {
                    "has this guest's own CID"
                } else {
                    "is given twice"
                };
                return refuse(
                    format!("peer {cid} {how}"),
                    "give each guest a CID of its own",
                );
            }
            check_socket(path, "_4294967295".len())?;
        }
        let (size, limit) = (self.buffer_size, self.max_connections);
        if !(4 << 10..=16 << 20).contains(&size) {
            refuse(
                format!("a buffer size of {} is out of range", Size(size)),
                "give from 4 KiB to 16 MiB",
            )
        } else if !(1..=1 << 16).contains(&limit) {
            refuse(
                format!("a limit of {limit} connections is out of range"),
                "give from 1 to 65536",
            )
        } else {
            Ok(())
        }
    }
}
