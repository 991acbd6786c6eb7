//! The vsock daemon.

mod place;

use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use khv_client::paths;
use khv_daemon::{Daemon, Dialer, Result, Sandbox, json};
use khv_options::vsock::Options;
use khv_options::{Options as _, Resource};
use khv_vsock::{Config, Vsock};

/// How long host programs that read nothing may hold up a daemon that must go.
const LINGER: Duration = Duration::from_secs(5);

fn run(mut options: Options) -> Result<()> {
    let config = place::settle(&mut options)?;
    let mut device = Vsock::new(config.clone())?;
    options
        .resources()?
        .iter()
        .try_for_each(Resource::check_file)?;
    // The way to the host's ports and to the peers, and to no other socket.
    let peers = config
        .peer
        .iter()
        .flat_map(|(_, path)| Config::listeners(path));
    let dialer = Dialer::new(peers)?.and_numbered(&config.port_prefix())?;
    let sandbox = Sandbox::new().dial(&dialer);
    device.connect_with(move |socket, path| dialer.connect(socket, path));
    let [stream, seqpacket] = Config::listeners(&config.uds_path);
    device.accept_from(khv_daemon::listen(&stream)?)?;
    device.accept_from(khv_daemon::listen_seqpacket(&seqpacket)?)?;
    let daemon = Daemon::for_options(&options)?;
    if let Some((guest, _)) = daemon.guest() {
        match khv_daemon::listen_privately(&paths::privileged_vsock(guest)) {
            Ok(listener) => device.accept_privileged_from(listener)?,
            Err(error) => tracing::warn!("`khv exec` will not work: {}", error.message()),
        }
    }
    let device = Arc::new(device);

    let watched = device.clone();
    let served = daemon
        .sandbox(sandbox)
        .stats(move || {
            let stats = watched.stats();
            json!({
                "guest_cid": config.cid(),
                "uds_path": config.uds_path.to_string_lossy(),
                "connections": stats.connections,
                "departed": stats.departed,
                "buffered_bytes": stats.buffered_bytes,
                "attempts": stats.attempts,
                "refusals": stats.refusals,
                "bad_packets": stats.bad_packets,
            })
        })
        .serve(device.clone());
    while let left @ 1.. = device.wait_for_delivery(LINGER) {
        // With its guest gone, the daemon keeps nobody waiting by staying.
        if served.is_err() || khv_daemon::is_told_to_exit() {
            tracing::warn!("dropping {left} bytes that no host program has read in {LINGER:?}");
            break;
        }
    }
    served
}

fn main() -> ExitCode {
    khv_daemon::main("vsock", &[], run)
}
