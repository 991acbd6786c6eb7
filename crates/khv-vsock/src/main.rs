//! The vsock daemon.

use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use khv_daemon::{Daemon, Dialer, Flags, Result, Sandbox, anyhow, bail, json};
use khv_vsock::{Config, Vsock};

/// How long host programs that read nothing may hold up a daemon that must go.
const LINGER: Duration = Duration::from_secs(5);

/// Gives a guest vsock, whose host side is Unix sockets, as in Firecracker.
#[derive(clap::Parser)]
#[command(name = "khv-vsock", version)]
struct Arguments {
    /// Host programs connect here and send "CONNECT <port>"; the guest connects to PATH_<port>
    #[arg(long, value_name = "PATH")]
    uds_path: PathBuf,

    /// The guest's vsock address [default: the number of --guest plus 2, or 3]
    #[arg(long, value_name = "CID")]
    guest_cid: Option<u32>,

    /// Allow connections to and from the guest with this CID and --uds-path, if it names this one too
    #[arg(long, value_name = "CID=PATH", value_parser = parse_peer)]
    peer: Vec<(u32, PathBuf)>,

    /// The most connections at once
    #[arg(long, value_name = "N", default_value_t = Config::MAX_CONNECTIONS)]
    max_connections: usize,

    /// How much the guest may send ahead on each connection [default: 256K]
    #[arg(long, value_name = "SIZE", value_parser = khv_units::parse_size)]
    buffer_size: Option<u64>,

    #[command(flatten)]
    daemon: Flags,
}

fn parse_peer(text: &str) -> Result<(u32, PathBuf)> {
    text.split_once('=')
        .and_then(|(cid, path)| Some((cid.trim().parse().ok()?, path.into())))
        .ok_or_else(|| anyhow!("give a CID and that guest's --uds-path, as in 4=/run/vsock/db"))
}

fn configure(arguments: &Arguments) -> Result<Config> {
    let default_cid = arguments.daemon.guest()?.unwrap_or(1) + 2;
    let mut config = Config::new(
        arguments.guest_cid.unwrap_or(default_cid),
        &arguments.uds_path,
    );
    config.max_connections = arguments.max_connections;
    config.buffer_size = arguments.buffer_size.unwrap_or(Config::BUFFER_SIZE);
    for (cid, path) in &arguments.peer {
        if config.peers.insert(*cid, path.clone()).is_some() {
            bail!("peer {cid} is given twice\n  give each guest a CID of its own");
        }
    }
    Ok(config)
}

/// The way to the host's ports and to the peers, and to no other socket.
fn dialer(config: &Config) -> Result<Dialer> {
    for path in config.peers.values().chain([&config.uds_path]) {
        let folder = path.parent().filter(|folder| *folder != Path::new(""));
        let folder = folder.unwrap_or(Path::new("."));
        if !folder.is_dir() {
            bail!("there is no folder {folder:?} for the socket {path:?}\n  make it first");
        }
    }
    Dialer::new(config.peer_paths())?.and_numbered(&config.port_prefix())
}

fn run(arguments: Arguments) -> Result<()> {
    let config = configure(&arguments)?;
    let mut device = Vsock::new(config.clone())?;
    let dialer = dialer(&config)?;
    let sandbox = Sandbox::new().dial(&dialer);
    device.connect_with(move |socket, path| dialer.connect(socket, path));
    device.accept_from(khv_daemon::listen(&config.uds_path)?)?;
    device.accept_from(khv_daemon::listen_seqpacket(&config.seqpacket_path())?)?;
    let device = Arc::new(device);

    let watched = device.clone();
    // A guest can have one vsock device only, so it needs no further name.
    let served = Daemon::new(arguments.daemon, "vsock")?
        .sandbox(sandbox)
        .stats(move || {
            let stats = watched.stats();
            json!({
                "guest_cid": config.guest_cid,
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
