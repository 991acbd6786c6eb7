//! A device's settings, and their limits.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};

use khv_units::Size;

use crate::packet::{Endpoint, HOST_CID, Kind};

const GUEST_CIDS: RangeInclusive<u32> = 3..=u32::MAX - 1;
const BUFFER_SIZES: RangeInclusive<u64> = 4 << 10..=16 << 20;
const CONNECTIONS: RangeInclusive<usize> = 1..=1 << 16;
/// A socket's path has 107 bytes at most, and a port's suffix needs 11.
const LONGEST_PATH: usize = 96;

/// How to make a [`Vsock`](crate::Vsock).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Config {
    /// The guest's address.
    pub guest_cid: u32,
    /// The guest reaches the host's port `N` at this path with `_N` appended.
    pub uds_path: PathBuf,
    /// The other guests that this one may talk to: the `uds_path` of each, by CID.
    pub peers: BTreeMap<u32, PathBuf>,
    /// The most connections at once.
    pub max_connections: usize,
    /// The credit that the guest gets on each connection, in bytes.
    pub buffer_size: u64,
}

/// Why a [`Config`] is refused.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ConfigError {
    /// A guest's CID is one of those that the specification reserves.
    #[error("CID {0} is reserved\n  give a guest one from 3 to 4294967294")]
    ReservedCid(u32),
    /// The guest is among its own peers.
    #[error("peer {0} has this guest's own CID\n  give each guest a CID of its own")]
    OwnCid(u32),
    /// A path is empty, or leaves no room for a port.
    #[error(
        "the path {0:?} has {len} bytes, and can have from 1 to {LONGEST_PATH}, to leave room for a port\n  \
         give a shorter or a relative one",
        len = .0.as_os_str().len()
    )]
    Path(PathBuf),
    /// The buffer size is out of range.
    #[error("a buffer size of {} is out of range\n  give from 4 KiB to 16 MiB", Size(*.0))]
    BufferSize(u64),
    /// The connection limit is out of range.
    #[error("a limit of {0} connections is out of range\n  give from 1 to 65536")]
    Connections(usize),
}

impl Config {
    /// The default of `max_connections`.
    pub const MAX_CONNECTIONS: usize = 2048;
    /// The default of `buffer_size`, which is as much as a Linux guest uses by default.
    pub const BUFFER_SIZE: u64 = 256 << 10;

    /// The default settings, with no peers.
    pub fn new(guest_cid: u32, uds_path: impl Into<PathBuf>) -> Self {
        Self {
            guest_cid,
            uds_path: uds_path.into(),
            peers: BTreeMap::new(),
            max_connections: Self::MAX_CONNECTIONS,
            buffer_size: Self::BUFFER_SIZE,
        }
    }

    /// Where host programs and peers expect the SEQPACKET listener. The other is at `uds_path`.
    pub fn seqpacket_path(&self) -> PathBuf {
        listener(&self.uds_path, Kind::Seqpacket)
    }

    /// What a port's number is appended to, to give the path at which the guest reaches it.
    pub fn port_prefix(&self) -> PathBuf {
        suffixed(&self.uds_path, "_")
    }

    /// The listeners of every peer's daemon.
    pub fn peer_paths(&self) -> impl Iterator<Item = PathBuf> {
        let both = |path| [Kind::Stream, Kind::Seqpacket].map(|kind| listener(path, kind));
        self.peers.values().map(PathBuf::as_path).flat_map(both)
    }

    pub(crate) fn check(&self) -> Result<(), ConfigError> {
        for (&cid, path) in [(&self.guest_cid, &self.uds_path)]
            .into_iter()
            .chain(&self.peers)
        {
            if !GUEST_CIDS.contains(&cid) {
                return Err(ConfigError::ReservedCid(cid));
            }
            if !(1..=LONGEST_PATH).contains(&path.as_os_str().len()) {
                return Err(ConfigError::Path(path.clone()));
            }
        }
        if self.peers.contains_key(&self.guest_cid) {
            Err(ConfigError::OwnCid(self.guest_cid))
        } else if !BUFFER_SIZES.contains(&self.buffer_size) {
            Err(ConfigError::BufferSize(self.buffer_size))
        } else if !CONNECTIONS.contains(&self.max_connections) {
            Err(ConfigError::Connections(self.max_connections))
        } else {
            Ok(())
        }
    }

    pub(crate) fn peer(&self, cid: u64) -> Option<&PathBuf> {
        self.peers.get(&cid.try_into().ok()?)
    }

    /// The Unix socket that leads to `far`, if the guest may go there.
    pub(crate) fn path_to(&self, far: Endpoint, kind: Kind) -> Option<PathBuf> {
        match far.cid {
            HOST_CID => Some(suffixed(&self.uds_path, &format!("_{}", far.port))),
            cid => Some(listener(self.peer(cid)?, kind)),
        }
    }
}

fn listener(uds_path: &Path, kind: Kind) -> PathBuf {
    match kind {
        Kind::Stream => uds_path.into(),
        Kind::Seqpacket => suffixed(uds_path, ".seqpacket"),
    }
}

fn suffixed(path: &Path, suffix: &str) -> PathBuf {
    let mut path = path.to_owned();
    path.as_mut_os_string().push(suffix);
    path
}
