//! Which Unix socket leads to which address.

use std::path::PathBuf;

use khv_client::paths::suffixed;
use khv_options::library::vsock::Config;

use crate::packet::{Endpoint, HOST_CID, Kind};

/// The `uds_path` of the peer with this CID.
pub(crate) fn peer(config: &Config, cid: u64) -> Option<&PathBuf> {
    let found = config.peer.iter().find(|(its, _)| u64::from(*its) == cid);
    found.map(|(_, path)| path)
}

/// The Unix socket that leads to `far`, if the guest may go there.
pub(crate) fn path_to(config: &Config, far: Endpoint, kind: Kind) -> Option<PathBuf> {
    if far.cid == HOST_CID {
        return Some(suffixed(&config.port_prefix(), &far.port.to_string()));
    }
    let [stream, seqpacket] = Config::listeners(peer(config, far.cid)?);
    Some(if kind == Kind::Stream {
        stream
    } else {
        seqpacket
    })
}
